"""How a parameter is shared out over the data ranks, and how many small pieces travel as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectp.comm.axis import Axis
from spectp.comm.buckets import flattened
from spectp.comm.pieces import join, resized, split_into, take
from spectp.comm.process_group import ProcessGroup
from spectp.comm.transport import Call
from spectp.errors import ShardError, expect
from spectp.quantized.parameter import QuantizedParameter
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout
from spectp.spec.mesh import DP
from spectp.tensor.placement import group_of_tensors, placement, stored_layout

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
    if own is not None and pg is not None and not own.mesh.has_replicas_like(pg.mesh):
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
    layout = stored_layout(placement(parameter)[1], pg).unsharded
    fair = (d for d, size in enumerate(shape) if size % parts == 0 or size >= _ROWS_A_RANK * parts)
    dim = next(fair, shape.index(max(shape)))
    shared = layout.split_evenly(DP, dim, shape[dim], parts)
    split: Any = shared.zero_split
    return Share(shared, dim, layout.local_cut(split, pg.mesh, pg.rank()))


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
    finish_flat = axis.start_all_gather(flattened(pieces), 0, Cut.from_segments([sizes]), detail)

    def finish() -> list[Tensor]:
        by_rank = map(split_into, finish_flat().split(sizes), shapes)
        by_tensor = zip(zip(*by_rank, strict=True), shares, strict=True)
        return [join(parts, share.dim, share.cut) for parts, share in by_tensor]

    return finish


def start_scattering(
    wholes: Sequence[Tensor], shares: Sequence[Share], axis: Axis
) -> Callable[[], list[Tensor]]:
    """One collective. Call the result to get this rank's piece of the mean of each of `wholes`."""
    pieces = [
        [take(whole, dim, cut, rank) for whole, (_, dim, cut) in zip(wholes, shares, strict=True)]
        for rank in range(axis.size)
    ]
    call = Call("reduce_scatter", (sum(w.numel() for w in wholes),), wholes[0].dtype, "gradients")
    before, after = _divisors(wholes[0], axis)
    sent, shapes = [row[0] for row in pieces], [piece.shape for piece in pieces[axis.rank]]
    if len(wholes) > 1 or before > 1:
        flat = _divided(flattened([piece for row in pieces for piece in row]), before)
        sent = list(flat.split([sum(piece.numel() for piece in row) for row in pieces]))
    total, wait = axis.start_reduce_pieces(sent, call)

    def finish() -> list[Tensor]:
        wait()
        means = split_into(_divided(total, after).view(-1), shapes)
        return [mean.clone() for mean in means] if len(means) > 1 else [total.view(shapes[0])]

    return finish


def start_averaging(wholes: Sequence[Tensor], axis: Axis) -> Callable[[], list[Tensor]]:
    """One collective. Call the result to have `wholes` overwritten with their means."""
    # Nothing may write to a gradient later, when its pass may have failed.
    is_in_place = len(wholes) == 1 and not axis.transport(wholes[0]).asynchronous
    before, after = _divisors(wholes[0], axis)
    flat = wholes[0] if is_in_place and wholes[0].is_contiguous() else flattened(wholes)
    wait = axis.start_all_reduce(_divided(flat, before))

    def finish() -> list[Tensor]:
        wait()
        totals = split_into(flat.view(-1), [whole.shape for whole in wholes])
        return [torch.div(t, after, out=whole) for t, whole in zip(totals, wholes, strict=True)]

    return finish


def _divisors(like: Tensor, axis: Axis) -> tuple[int, int]:
    """Before and after summing. In float16, the sum could overflow where the mean does not."""
    return (axis.size, 1) if like.dtype == torch.float16 else (1, axis.size)


def _divided(tensor: Tensor, count: int) -> Tensor:
    return tensor.div_(count) if count > 1 else tensor
