"""Where the cut along the sequence begins: at any layer whose weights act on the last dim.

From there it flows on through the ops' rules. After one that has to gather, the next such layer
cuts again. Ids, masks and positions stay whole, so the model's own code for them runs as it is.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from spectp import _torch
from spectp.comm.process_group import GROUPS, ProcessGroup
from spectp.spec.mesh import CP
from spectp.tensor.boundaries import redistribute
from spectp.tensor.flattening import group_cache_key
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


def _cut_for_writing(x: Tensor, pg: ProcessGroup) -> Tensor:
    """`_cut`, where a copy remembers `x` until `_write_back`."""
    has_gradients = torch.is_grad_enabled()
    # Tensors made in inference mode do not count their writes.
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        cut = _cut(x, pg)
    if cut is not x:
        vars(cut).update(_copy_of=(x, _torch.version(cut)))
    return cut


def _write_back(cut: Tensor, output: Tensor | None) -> Tensor | None:
    """Passes the module's writes to `cut` on to the caller's tensor. Returns the output."""
    x, version = vars(cut).pop("_copy_of", (None, None))
    if x is None:
        return output
    if _torch.version(cut) != version:
        x.copy_(cut)
    return x if output is cut else output


_cut_in_graph = _torch.define_composite(
    "cut_sequence(Tensor x, str group, str cache_key, bool may_write) -> Tensor",
    lambda x, group, _, may_write: (_cut_for_writing if may_write else _cut)(x, GROUPS[group]),
)
_write_back_in_graph = _torch.define_composite(
    "write_back(Tensor cut, Tensor? output) -> Tensor?", _write_back
)


@_torch.never_compiled_alone
def _after_forward(module: nn.Module, args: tuple[Any, ...], output: object) -> Tensor | None:
    if not (args and isinstance(args[0], Tensor) and args[0].ndim >= 3):
        return None
    write_back = _write_back_in_graph if is_dynamo_compiling() else _write_back
    return write_back(args[0], output if isinstance(output, Tensor) else None)


class _Cutter:
    """A forward pre-hook that cuts a layer's input along the sequence, if its width fits."""

    def __init__(self, pg: ProcessGroup, widths: frozenset[int], may_write: bool) -> None:
        self._pg, self._widths, self._may_write = pg, widths, may_write
        self._group = pg.key

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cutter, (self._pg, self._widths, self._may_write)

    @_torch.never_compiled_alone
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        x = args[0] if args else None
        if not (isinstance(x, Tensor) and x.ndim >= 3 and x.dtype.is_floating_point):
            return None
        if x.is_nested or x.shape[-1] not in self._widths:
            return None
        if is_dynamo_compiling():
            key = group_cache_key(self._group)
            return _cut_in_graph(x, self._group, key, self._may_write), *args[1:]
        return (_cut_for_writing if self._may_write else _cut)(x, self._pg), *args[1:]


def cut_sequences(module: nn.Module, pg: ProcessGroup | None) -> None:
    """Installs the hook that splits `module`'s input, or with no group removes it."""
    _torch.drop_hooks(module, lambda hook: isinstance(hook, _Cutter) or hook is _after_forward)
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    is_by_token = shapes and all(len(shape) <= 2 for shape in shapes)
    if pg and pg.mesh.cp > 1 and is_by_token and not isinstance(module, nn.RNNBase):
        widths = frozenset(size for shape in shapes for size in shape)
        may_write = not type(module).forward.__module__.startswith("torch.nn.")
        module.register_forward_pre_hook(_Cutter(pg, widths, may_write))
        if may_write:
            module.register_forward_hook(_after_forward, prepend=True)
            _torch.reinsert_hooks(module)
