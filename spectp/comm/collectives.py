"""Collectives on plain tensors, as the rest of spectp uses them: one table, with their adjoints.

A tensor that all ranks hold counts once, and so does its gradient.

While torch.compile traces, nothing travels: the graph gets the op `spectp::sum`, or
`spectp::collective` for the other kinds. The arguments are the same in every process, bar the
shard's shape. Both ops are marked as effects, so that no rank's compiler drops, repeats or reorders
them; with uneven shards, each would differently.
A GPU's graph without gradients gets torch's own ops where they fit, so no Python runs in it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.axis import Axis
from spectp.comm.ordering import passes
from spectp.comm.pieces import join, resized, take
from spectp.comm.process_group import GROUPS, ProcessGroup
from spectp.comm.torch_transport import backend_adds
from spectp.comm.transport import Call
from spectp.spec.cut import Cut


class Along(NamedTuple):
    """Where a collective acts. Only `all_to_all` has a second dim and cut, the ones it leads to."""

    pg: ProcessGroup
    axis: str
    dim: int = 0
    cut: Cut = Cut(1, ())
    new_dim: int = 0
    new_cut: Cut = Cut(1, ())
    root: int = 0  # the rank that a broadcast comes from, or that a reduce goes to

    @property
    def rank(self) -> int:
        return self.pg.coordinate(self.axis)


def _reduce(axis: Axis, x: Tensor, at: Along) -> Tensor:
    pieces = [x if rank == at.root else x.new_empty(0) for rank in range(axis.size)]
    return axis.reduce_pieces(pieces, Call("reduce_scatter", x.shape, x.dtype, "one block"))


# What travels, and the shape of its result.
_TRANSFERS: dict[str, Callable[[Axis, Tensor, Along], Tensor]] = {
    "sum": lambda axis, x, at: axis.all_reduce(x),
    "max": lambda axis, x, at: axis.all_reduce(x, "max"),
    "min": lambda axis, x, at: axis.all_reduce(x, "min"),
    "all_gather": lambda axis, x, at: axis.all_gather(x, at.dim, at.cut),
    "reduce_scatter": lambda axis, x, at: axis.reduce_scatter(x, at.dim, at.cut),
    "all_to_all": lambda axis, x, at: axis.all_to_all(x, at.dim, at.cut, at.new_dim, at.new_cut),
    "broadcast": lambda axis, x, at: axis.broadcast_(x.clone(), at.root),
    "reduce": _reduce,
}
_SHAPES: dict[str, Callable[[Sequence[int], Along], Sequence[int]]] = {
    "all_gather": lambda shape, at: resized(shape, at.dim, at.cut.size),
    "reduce_scatter": lambda shape, at: resized(shape, at.dim, at.cut.sizes[at.rank]),
    "all_to_all": lambda shape, at: resized(
        resized(shape, at.dim, at.cut.size), at.new_dim, at.new_cut.sizes[at.rank]
    ),
    "reduce": lambda shape, at: shape if at.rank == at.root else (0,),
}


def _natively(kind: str, x: Tensor, at: Along) -> Tensor | None:
    """Inductor keeps these in order too. But it may repeat them in backward as it likes."""
    if x.is_cpu or _torch.graph_has_gradients() or not backend_adds(x):
        return None
    if (group := at.pg.device_groups().get(at.axis)) is None:
        return None
    for log in at.pg.axis(at.axis).logs:
        log.is_partial = True
    if kind == "sum":
        return _torch.native_sum(x.contiguous(), group)
    if kind != "all_gather" or not _torch.statically_known_true(
        x.shape[at.dim] == at.cut.sizes[at.rank]
    ):
        return None
    sizes = at.cut.sizes
    lacking = x.new_zeros(resized(x.shape, at.dim, max(sizes) - sizes[at.rank]))
    stacked = _torch.native_gather(torch.cat([x, lacking], at.dim)[None], len(sizes), group)
    pieces = [piece.narrow(at.dim, 0, size) for piece, size in zip(stacked, sizes, strict=True)]
    return join(pieces, at.dim, at.cut)


def transfer(kind: str, x: Tensor, at: Along) -> Tensor:
    """Runs one of `_TRANSFERS` outside autograd, or puts it in the graph that is being traced."""
    if not _torch.is_traced(x):
        return _TRANSFERS[kind](at.pg.axis(at.axis), x, at)
    if (result := _natively(kind, x, at)) is not None:
        return result
    if not x.is_cpu:  # its Python must run each time, and may send the data through the host
        _torch.keep_out_of_cuda_graphs(_sum_in_graph, _in_graph)
    if kind == "sum":
        return _sum_in_graph(x, at.pg.key, at.axis)
    shape = _SHAPES[kind](x.shape, at) if kind in _SHAPES else x.shape
    numbers = [at.dim, at.new_dim, at.root]
    for cut in (at.cut, at.new_cut):
        numbers += [cut.parts, cut.repeat, len(cut.runs), *(n for run in cut.runs for n in run)]
    return _in_graph(x, kind, at.pg.key, at.axis, shape, numbers)


@lru_cache(maxsize=1024)
def _decoded(*numbers: int) -> tuple[int, Cut, int, Cut, int]:
    dim, new_dim, root, *rest = numbers
    cuts = []
    while rest:
        (parts, repeat, count), rest = rest[:3], rest[3:]
        runs, rest = rest[: 2 * count], rest[2 * count :]
        cuts.append(Cut.from_runs(parts, zip(runs[::2], runs[1::2], strict=True), repeat))
    return dim, cuts[0], new_dim, cuts[1], root


def _axis_in_graph(group: str, name: str, kind: str) -> Axis:
    axis = GROUPS[group].axis(name)
    if passes.is_overtaken() and axis.size > 1:
        axis.transport().order.refuse_thread(kind)
    return axis


def _run_in_graph(
    x: Tensor, kind: str, group: str, axis: str, shape: list[int], numbers: list[int]
) -> Tensor:
    along = Along(GROUPS[group], axis, *_decoded(*numbers))
    return _TRANSFERS[kind](_axis_in_graph(group, axis, kind), x, along).contiguous()


def _run_sum_in_graph(x: Tensor, group: str, axis: str) -> Tensor:
    return _axis_in_graph(group, axis, "sum").all_reduce(x)


# Sums come twice a layer, and each argument of an op costs a microsecond.
_sum_in_graph = _torch.define_effect(
    "sum(Tensor x, str group, str axis) -> Tensor",
    _run_sum_in_graph,
    lambda x, group, axis: x.new_empty(x.shape),
)
_in_graph = _torch.define_effect(
    "collective(Tensor x, str kind, str group, str axis, SymInt[] shape, SymInt[] numbers) "
    "-> Tensor",
    _run_in_graph,
    lambda x, kind, group, axis, shape, numbers: x.new_empty(shape),
)


def all_reduce_over(x: Tensor, pg: ProcessGroup, axes: Sequence[str], op: str = "sum") -> Tensor:
    """Reduces with "sum", "max" or "min", outside autograd. It may overwrite `x`."""
    for axis in axes:
        if _torch.is_traced(x):
            x = transfer(op, x, Along(pg, axis))
        else:
            x = pg.axis(axis).all_reduce(x, op, overwrite=True)
    return x


def stack_over(x: Tensor, pg: ProcessGroup, axis: str) -> Tensor:
    """Every rank's `x`, along a new first dim."""
    count = pg.mesh.degree(axis)
    return collective("all_gather", x.unsqueeze(0), Along(pg, axis, 0, Cut.even(count, count)))


def _back(at: Along) -> Along:
    return at._replace(dim=at.new_dim, cut=at.new_cut, new_dim=at.dim, new_cut=at.cut)


# Those that need no transfer may return `x` or a view of it.
_FORWARD: dict[str, Callable[[Tensor, Along], Tensor]] = {
    "all_reduce": lambda x, at: transfer("sum", x, at),
    "copy": lambda x, at: x,
    "all_gather": lambda x, at: transfer("all_gather", x, at),
    "keep_slice": lambda x, at: take(x, at.dim, at.cut, at.rank),
    "reduce_scatter": lambda x, at: transfer("reduce_scatter", x, at),
    "gather_copies": lambda x, at: transfer("all_gather", x, at),
    "broadcast": lambda x, at: transfer("broadcast", x, at),
    "keep_first": lambda x, at: x if at.rank == at.root else torch.zeros_like(x),
    "all_to_all": lambda x, at: transfer("all_to_all", x, at),
    "all_to_all_back": lambda x, at: transfer("all_to_all", x, _back(at)),
}
_PAIRS = {
    "all_reduce": "copy",
    "all_gather": "keep_slice",
    "reduce_scatter": "gather_copies",
    "broadcast": "keep_first",
    "all_to_all": "all_to_all_back",
}
ADJOINTS = _PAIRS | {backward: forward for forward, backward in _PAIRS.items()}


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, along: Along) -> Tensor:
        ctx.name, ctx.along = name, along
        return _FORWARD[name](x, along)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return collective(ADJOINTS[ctx.name], grad, ctx.along), None, None


def collective(name: str, x: Tensor, along: Along) -> Tensor:
    """Runs the collective `name`; its backward is `ADJOINTS[name]`."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Collective.apply(x, name, along)
    return _FORWARD[name](x, along)
