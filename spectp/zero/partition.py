"""How a parameter is shared out over the data ranks, and how many small pieces travel as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from spectp.comm.axis import Axis
from spectp.comm.pieces import join, resized, take
from spectp.comm.process_group import ProcessGroup
from spectp.comm.transport import Call
from spectp.errors import ShardError, expect
from spectp.quantized.parameter import QuantizedParameter
from spectp.spec.cut import Cut, Run
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import DP
from spectp.tensor.placement import group_of_tensors, placement, stored_layout

T = TypeVar("T")
_ROWS_A_RANK = 16  # with fewer, the remainder would unbalance the ranks


class Share(NamedTuple):
    """A parameter's `layout` with the data axis added, and the `cut` of its tensor shard."""

    layout: Layout
    dim: int
    cut: Cut


def data_group(parameters: Iterable[Tensor], pg: ProcessGroup | None) -> ProcessGroup:
    """The group given, else the model's, else every rank on the data axis."""
    expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
    own = group_of_tensors(parameters)
    if own is not None and pg is not None and own.mesh.tp != pg.mesh.tp:
        raise ShardError(f"the model is on {own}, not on {pg}: use one group for both")
    if own is not None and (pg is None or own.mesh != pg.mesh):
        return own  # it may be the same ranks as a grid
    return pg or ProcessGroup(tp_degree=1)


def splittable(parameters: Iterable[Any]) -> Iterator[Tensor]:
    """What ZeRO-3 shares out: of a quantised weight, the parts that grow with it."""
    for parameter in parameters:
        if isinstance(parameter, QuantizedParameter):
            dims = parameter._place.format.dims
            yield from (part for name, part in parameter._parts().items() if name in dims)
        else:
            yield parameter


def share_of(parameter: Tensor, pg: ProcessGroup) -> Share | None:
    """None for a parameter that cannot be split, such as a scalar."""
    parts, shape = pg.mesh.dp, parameter.shape
    if not shape or not shape.numel():
        return None
    layout = stored_layout(placement(parameter)[1], pg).without(DP)
    fair = (d for d, size in enumerate(shape) if size % parts == 0 or size >= _ROWS_A_RANK * parts)
    dim = next(fair, shape.index(max(shape)))
    outer = next((s.cut for s in layout.splits if s.dim == dim), Cut.even(shape[dim], 1))
    runs: list[Run] = []
    seen = [0] * outer.parts
    for owner, length in outer.all_runs:
        dealt = Cut.even(outer.sizes[owner], parts)  # a tensor rank's indices, in one piece each
        runs += dealt.window(seen[owner], seen[owner] + length).all_runs
        seen[owner] += length
    split = Split(DP, dim, Cut.from_runs(parts, runs))
    return Share(layout.plus(split), dim, layout.local_cut(split, pg.mesh, pg.rank()))


def buckets(items: Iterable[T], tensor_of: Callable[[T], Tensor], limit: int) -> Iterator[list[T]]:
    """Groups of one dtype and device, of at most `limit` elements unless one item is larger."""
    filling: dict[object, tuple[list[T], int]] = {}
    for item in items:
        tensor = tensor_of(item)
        if tensor.numel() >= limit:
            yield [item]
            continue
        bucket, size = filling.pop((tensor.dtype, tensor.device), ([], 0))
        if size + tensor.numel() > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(item)
        filling[tensor.dtype, tensor.device] = bucket, size + tensor.numel()
    yield from (bucket for bucket, _ in filling.values())


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflat(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes])
    return [piece.view(tuple(shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def start_gather(
    pieces: Sequence[Tensor], shares: Sequence[Share], axis: Axis, detail: str
) -> Callable[[], list[Tensor]]:
    """One all-gather for all of `pieces`. Call the result to get the joined tensors."""
    if len(pieces) == 1:
        finish_one = axis.start_all_gather(pieces[0], shares[0].dim, shares[0].cut, detail)
        return lambda: [finish_one()]
    shapes = [
        [
            resized(piece.shape, dim, cut.sizes[rank])
            for piece, (_, dim, cut) in zip(pieces, shares, strict=True)
        ]
        for rank in range(axis.size)
    ]
    sizes = [sum(torch.Size(shape).numel() for shape in row) for row in shapes]
    finish_flat = axis.start_all_gather(_flat(pieces), 0, Cut.from_segments([sizes]), detail)

    def finish() -> list[Tensor]:
        by_rank = map(_unflat, finish_flat().split(sizes), shapes)
        by_tensor = zip(zip(*by_rank, strict=True), shares, strict=True)
        return [join(parts, share.dim, share.cut) for parts, share in by_tensor]

    return finish


def scatter_means(wholes: Sequence[Tensor], shares: Sequence[Share], axis: Axis) -> list[Tensor]:
    """This rank's piece of the mean over the ranks of each of `wholes`, in one collective."""
    pieces = [
        [take(whole, dim, cut, rank) for whole, (_, dim, cut) in zip(wholes, shares, strict=True)]
        for rank in range(axis.size)
    ]
    call = Call("reduce_scatter", (sum(w.numel() for w in wholes),), wholes[0].dtype, "gradients")
    sent = [row[0] if len(row) == 1 else _flat(row) for row in pieces]
    mean = _mean(lambda parts: axis.reduce_pieces(parts, call), sent, axis.size)
    if len(wholes) == 1:
        return [mean]
    return [piece.clone() for piece in _unflat(mean, [piece.shape for piece in pieces[axis.rank]])]


def average_in_place(wholes: Sequence[Tensor], axis: Axis) -> None:
    flat = wholes[0] if len(wholes) == 1 else _flat(wholes)
    mean = _mean(lambda parts: axis.all_reduce(parts[0], overwrite=True), [flat], axis.size)
    for whole, piece in zip(wholes, _unflat(mean.view(-1), [w.shape for w in wholes]), strict=True):
        whole.copy_(piece)


def _mean(total: Callable[[list[Tensor]], Tensor], parts: list[Tensor], count: int) -> Tensor:
    if parts[0].dtype == torch.float16:  # the sum could overflow where the mean does not
        return total([part / count for part in parts])
    return total(parts).div_(count)
