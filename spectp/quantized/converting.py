"""Turns a library's quantised parameter into ours, in place."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.tensors import DeferredParameter, DeferredTensor
from spectp.quantized.cutting import fit, steps_of
from spectp.quantized.finding import Found, inner_tensors, quantized_weights, take
from spectp.quantized.parameter import Place, wrap
from spectp.spec.layout import Layout
from spectp.spec.specs import ComputeSpec
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import Placements, can_have_gradient, placement, set_layout
from spectp.tensor.wrapper import Composite, is_lazy

_SETTINGS = bool, int, float, str, torch.dtype
# The placement and shape of the weight that plain codes have replaced. They are known for a
# quantised weight only when a parametrization takes them over.
_REPLACED: Any = WeakIdKeyDictionary()


def _frozen(part: Tensor) -> Tensor:
    if isinstance(part, SpecParameter):
        return part
    if not isinstance(part, DeferredTensor):
        return SpecParameter(full_tensor(part) if is_lazy(part) else part.contiguous(), False)
    part = part.detach()
    part.__class__ = DeferredParameter
    return part


def convert(
    found: Found, pg: ProcessGroup, layout: Layout, compute: ComputeSpec | None
) -> Placements:
    """Converts one weight in place, and returns the placements of its parts."""
    weight, format = found.weight, found.format
    assert format is not None
    steps = steps_of(format, found.parts)
    layout, compute, _ = fit(format.shape, steps, layout, compute, pg.mesh)
    if isinstance(weight, Composite):  # A tied weight may be converted already.
        parts = weight._parts()
    else:
        parts = {name: _frozen(part) for name, part in found.parts.items()}
    shapes = tuple((name, tuple(part.shape)) for name, part in parts.items())
    place = Place(format, format.description, shapes, weight.dtype, steps, pg.key, layout, compute)
    contents = wrap(place, parts, weight.shape)
    settings = {key: one for key, one in vars(weight).items() if isinstance(one, _SETTINGS)}
    with _torch.no_torch_function():
        _torch.swap_contents(weight, contents)
    vars(weight).clear()
    vars(weight).update(settings | vars(contents))
    weight.note_holder(found.module)
    if (forward := format._forward(found.module)) is not None:
        found.module.forward = forward
    return {parts[name]: (layout, None) for name, layout in place.layouts.items()}


def with_parts(
    model: nn.Module, placements: Placements, pg: ProcessGroup, recursive: bool = True
) -> Placements:
    """Converts `model`'s quantised weights, and gives their parts their places."""
    watch_for_quantization()
    parts: Placements = {}
    for found in quantized_weights(model, recursive):
        if found.format is not None:
            at = placements.get(found.weight, placement(found.weight)[1:])
            parts |= convert(found, pg, *at)
    return {t: at for t, at in placements.items() if not isinstance(t, Composite)} | parts


def _on_new_parameter(module: nn.Module, name: str, new: Any) -> None:
    """Gives a new quantised weight the placement of the weight that it replaces or came from."""
    if new is None or placement(new)[0] is not None:
        return
    sources = _torch.tensor_tables(module)[0].get(name), *inner_tensors(new).values()
    source: Any = next((one for one in sources if placement(one)[0]), None)  # type: ignore[arg-type]
    if source is not None:
        known = take(source, module)
        earlier: Any = *placement(source), (known[0] if known else source).shape
    elif (earlier := _REPLACED.pop(new, None)) is None:
        return
    pg, layout, compute, shape = earlier
    if not (taken := take(new, module)):
        if not can_have_gradient(new):
            _REPLACED[new] = earlier
        return
    if taken[0].shape != shape:
        layout = Layout()
    for part, at in convert(Found(name, module, new, *taken), pg, layout, compute).items():
        set_layout(part, pg, *at)


@cache
def watch_for_quantization() -> None:
    register_module_parameter_registration_hook(_on_new_parameter)
