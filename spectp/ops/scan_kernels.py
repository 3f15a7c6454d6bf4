"""Fused causal convolutions and selective scans, forward and backward, on a rank's own channels.

As with flash-attn's, the ops are told by their names in any namespace, and their arguments by
theirs. A cut along the sequence is traded for one by channels, and back. Anything unusual gathers.
"""

from functools import partial
from typing import Any

from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import CP, TP
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.bare_shards import call_on_shards
from spectp.tensor.redistribute import with_layout
from spectp.tensor.rules import FAMILIES, Rule
from spectp.tensor.wrapper import Sharded, assemble, group_of, layout_of

# Each kernel's results, by the arguments that they are laid out like.
_RESULTS = {
    **{
        name.format(way): []
        for name in ("causal_conv1d_{}", "_causal_conv1d_{}_cpp")
        for way in ("fwd", "bwd", "update")
    },
    "selective_scan_fwd": "u x u".split(),
    "selective_scan_bwd": "u delta A B C D delta_bias u u".split(),
}
_CHANNELS = {
    **dict.fromkeys("weight bias dweight dbias A D delta_bias".split(), 0),
    **dict.fromkeys("x u z delta out dx dz dout conv_state".split(), 1),
    **dict.fromkeys("initial_states dinitial_states final_states_out dfinal_states".split(), 1),
    **dict.fromkeys("B C seq_idx cache_seqlens conv_state_indices".split()),  # all use these whole
}
_ALIGNMENT = 8  # the convolution's kernel for channels that come last needs a multiple of this


def _rule(op: _torch.Op, *args: Any, **kwargs: Any) -> Any:
    named = _torch.named_arguments(op, args, kwargs)
    tensors = {name.rstrip("_"): one for name, one in named.items() if isinstance(one, Tensor)}
    first, shared = next(iter(tensors.values())), [tensors[n] for n in "BC" if n in tensors]
    if tensors.keys() - _CHANNELS or any(one.ndim != 4 or one.shape[1] != 1 for one in shared):
        return None
    if not any(isinstance(tensor, Sharded) for tensor in tensors.values()):
        dims: Any = [
            ["c" if d == _CHANNELS[n] else None for d in range(t.ndim)] for n, t in tensors.items()
        ]
        return Rule(dims, [dims[0], [*dims[0], None], dims[0]])  # for the planner
    layout = _by_channels(first, pg := group_of(*tensors.values()))
    return partial(_on_own_channels, op, pg, layout, list(tensors)) if layout else None


def _by_channels(x: Tensor, pg: ProcessGroup) -> Layout:
    """The most cuts of the channels of `x` that leave every rank some, in whole aligned groups."""
    given, unit = layout_of(x), 1 if x.shape[1] % _ALIGNMENT else _ALIGNMENT
    count, split = x.shape[1] // unit, given.on(TP)
    kept = WHOLE
    if split and split.dim == 1:
        kept = kept.plus(Split(TP, 1, split.cut.coarsened(unit) or Cut.even(count, pg.mesh.tp)))
    for layout in (kept.split_evenly(CP, 1, count, pg.mesh.cp) if given.on(CP) else kept, kept):
        if all(layout.ranges(1, count, pg.mesh, rank) for rank in pg.replica.ranks):
            return Layout.of(one._replace(cut=one.cut.scaled(unit)) for one in layout.splits)
    return WHOLE


def _on_own_channels(
    op: _torch.Op, pg: ProcessGroup, layout: Layout, names: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the kernel on this rank's channels. `names` are those of its tensor arguments."""

    def layout_for(name: str) -> Layout:
        dim = _CHANNELS[name]
        return WHOLE if dim is None else Layout.of(one._replace(dim=dim) for one in layout.splits)

    def assembled(name: str, shard: Tensor | None) -> Tensor | None:
        if shard is None:
            return None
        result = assemble(shard, layout_for(name) or Layout.of((), layout.axes), pg)
        is_sequence = name in ("u", "delta")
        return with_layout(result, layout.keeping(CP, given), pg) if is_sequence else result

    given = layout_of(tensor_arguments(args, kwargs)[0])
    results = call_on_shards(op, args, kwargs, list(map(layout_for, names)), pg, keeps_order=True)
    return results and list(map(assembled, _RESULTS[_torch.op_name(op)], results))


FAMILIES.append(lambda op: _rule if _torch.op_name(op) in _RESULTS else None)
