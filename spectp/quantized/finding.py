"""Finds a model's quantised weights: those of a known format, and the others."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from spectp import _torch
from spectp.deferred.subclasses import is_foreign
from spectp.errors import warn_once
from spectp.quantized.formats import FORMATS, Parts, QuantizedFormat
from spectp.quantized.parameter import QuantizedParameter
from spectp.tensor.wrapper import Composite, Sharded

LIBRARIES = {"torchao": ["torchao_formats"], "bitsandbytes": ["bnb_formats", "bnb_experts"]}


class Found(NamedTuple):
    """A quantised weight, and where in the model it is."""

    name: str
    module: nn.Module
    weight: Any
    format: QuantizedFormat | None  # None if it is not known
    parts: Parts  # if it is not known, whatever inner tensors it tells of

    @property
    def kind(self) -> str:
        if is_foreign(self.weight):
            return type(self.weight).__name__
        return f"{type(self.module).__name__}'s {self.weight.dtype}"


def _holds_codes(parameter: Tensor) -> bool:
    is_number = parameter.dtype.is_complex or parameter.dtype.is_floating_point
    return parameter.ndim > 1 and (not is_number or parameter.dtype.itemsize == 1)


def take(weight: Tensor, module: nn.Module) -> tuple[QuantizedFormat, Parts] | None:
    if isinstance(weight, QuantizedParameter):
        return weight._place.format, weight._parts()
    kind: Any = getattr(type(weight), "stands_for", type(weight))
    if isinstance(module, ParametrizationList) and _holds_codes(weight):
        kind = type(module[0])  # plain codes, which a parametrization turns into floats
    elif not is_foreign(weight):
        return None
    library = kind.__module__.partition(".")[0]
    for file in LIBRARIES.get(library, ()):
        with suppress(ImportError):  # another version, whose formats are then unknown
            importlib.import_module(f"{__package__}.{file}")
    # A subclass may mean something else by the same parts.
    return FORMATS[kind].take(weight, module) if kind in FORMATS else None


def quantized_weights(model: nn.Module, recursive: bool = True) -> Iterator[Found]:
    """A tied weight is listed wherever it is held."""
    modules = model.named_modules(remove_duplicate=False) if recursive else [("", model)]
    for prefix, module in modules:
        for name, weight in module.named_parameters(prefix, recurse=False):
            if isinstance(weight, Composite) or is_foreign(weight) or _holds_codes(weight):
                yield Found(
                    name, module, weight, *take(weight, module) or (None, inner_tensors(weight))
                )


def companions(found: Found) -> list[str]:
    """The keys that a library's layer adds to the state dict, for its weight's scales."""
    module, prefix = found.module, found.name[: found.name.rfind(".") + 1]
    members = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
    keys = module.state_dict(keep_vars=True).keys() - {name for name, _ in members}
    return [prefix + key for key in keys if not key.endswith("_extra_state") and found.format]


def warn_of_unknown(found: Iterable[Found]) -> None:
    if kinds := sorted({one.kind for one in found if one.format is None}):
        warn_once(
            f"spectp does not know the format of {' or '.join(kinds)} weights, and keeps them "
            "whole on every rank. A subclass of spectp.QuantizedFormat adds a format"
        )


def inner_tensors(tensor: Tensor) -> Parts:
    """The tensors inside another library's wrapper subclass, if it lists them."""
    if isinstance(tensor, Composite):
        return tensor._parts()
    if (
        isinstance(tensor, Sharded)
        or _torch.is_ordinary(tensor)
        or not hasattr(tensor, "__tensor_flatten__")
    ):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def stored_tensors(tensors: Iterable[Tensor]) -> list[Any]:
    """`tensors`, with each quantised parameter replaced by its parts."""
    groups = (t._parts().values() if isinstance(t, Composite) else [t] for t in tensors)
    return [tensor for group in groups for tensor in group]
