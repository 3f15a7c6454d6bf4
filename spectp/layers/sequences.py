"""Where the cut along the sequence begins: at any layer whose weights act on the last dim.

From there it flows on through the ops' rules. After one that has to gather, the next such layer
cuts again. Ids, masks and positions stay whole, so the model's own code for them runs as it is.
"""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from spectp import _torch
from spectp.comm.process_group import GROUPS, ProcessGroup
from spectp.spec.mesh import CP
from spectp.tensor.boundaries import redistribute
from spectp.tensor.wrapper import is_lazy, layout_of

# A longer first dim is taken for the sequence. A wrong guess costs only speed.
_LARGEST_BATCH = 256


def _cut(x: Tensor, pg: ProcessGroup) -> Tensor:
    layout = layout_of(x).summed
    is_length_first = (
        _torch.statically_known_true(x.shape[0] > _LARGEST_BATCH) and x.shape[0] > x.shape[1]
    )
    dim = 0 if is_length_first and x.ndim == 3 else 1
    if (present := layout.on(CP)) and present.dim < x.ndim - 1:
        return x
    if is_lazy(x) or not _torch.guard_or_false(x.shape[dim] >= pg.mesh.cp):
        return x
    return redistribute(x, layout.split_evenly(CP, dim, x.shape[dim], pg.mesh.cp), pg)


# The rank is an argument so that the compiler's disk cache keeps the ranks' graphs apart.
_cut_in_graph = _torch.define_composite(
    "cut_sequence(Tensor x, str group, int rank) -> Tensor",
    lambda x, group, rank: _cut(x, GROUPS[group]),
)


class _Cutter:
    def __init__(self, pg: ProcessGroup, widths: frozenset[int]) -> None:
        self._pg, self._widths = pg, widths
        self._group, self._rank = pg.key, pg.rank()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cutter, (self._pg, self._widths)

    @_torch.never_compiled_alone
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        x = args[0] if args else None
        if not (isinstance(x, Tensor) and x.ndim >= 3 and x.dtype.is_floating_point):
            return None
        if x.is_nested or x.shape[-1] not in self._widths:
            return None
        if is_dynamo_compiling():
            return _cut_in_graph(x, self._group, self._rank), *args[1:]
        return _cut(x, self._pg), *args[1:]


def cut_sequences(module: nn.Module, pg: ProcessGroup | None) -> None:
    """Installs the hook that splits `module`'s input, or with no group removes it."""
    _torch.drop_hooks(module, lambda hook: isinstance(hook, _Cutter))
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    is_by_token = shapes and all(len(shape) <= 2 for shape in shapes)
    if pg and pg.mesh.cp > 1 and is_by_token and not isinstance(module, nn.RNNBase):
        widths = frozenset(size for shape in shapes for size in shape)
        module.register_forward_pre_hook(_Cutter(pg, widths))
