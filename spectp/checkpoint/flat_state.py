"""A model's state dict as a checkpoint holds it: each quantised weight as its plain parts."""

import re
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from spectp.checkpoint.values import decode
from spectp.errors import CheckpointError
from spectp.quantized.finding import Found, companions, inner_tensors, quantized_weights
from spectp.quantized.formats import Parts

_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original$")


class FlatState(NamedTuple):
    values: dict[str, Any]
    encodings: dict[str, str]  # of the quantised weights
    parts: list[Tensor]  # among the values


def leaves(name: str, tensor: Tensor) -> dict[str, Tensor]:
    inner = [leaves(f"{name}.{key}", one) for key, one in inner_tensors(tensor).items()]
    return {key: one for found in inner for key, one in found.items()} or {name: tensor}


def flat_state(model: nn.Module) -> FlatState:
    """`model`'s state dict, in which each quantised weight has given way to its parts."""
    found = list(quantized_weights(model))
    state = FlatState(model.state_dict(keep_vars=True), {}, [])
    first: dict[int, dict[str, Tensor]] = {}  # so that ties stay ties
    for one in found:
        parts = first.setdefault(id(one.weight), one.parts)
        # A parametrization's library saves the codes under the weight's own name.
        name = _PARAMETRIZED.sub(r"\1", one.name) if one.name not in state.values else one.name
        if parts and name in state.values:
            below = [key for key in state.values if key.startswith(f"{name}.")]
            for key in (name, *below, *companions(one)):
                state.values.pop(key, None)
            state.encodings[name] = one.format.encoding if one.format else one.kind
            for key, part in parts.items():
                state.values.update(named := leaves(f"{name}.{key}", part))
                state.parts.extend(named.values())
    return state


def _refuse(name: str, theirs: object, ours: object) -> NoReturn:
    raise CheckpointError(
        f"{name!r} is {theirs} in the checkpoint, and {ours} in the model: load it into a model "
        "that is quantised as the saved one was"
    )


def match_encodings(
    model: nn.Module, state: FlatState, saved: dict[str, str], names: Container[str]
) -> dict[str, Callable[[Tensor], Tensor]]:
    """Raises unless the encodings fit. Returns the conversion of each part that needs one."""
    formats = {one.name: one.format for one in quantized_weights(model)}
    recoders: dict[str, Callable[[Tensor], Tensor]] = {}
    for name in sorted(state.encodings.keys() | saved.keys()):
        ours, theirs = (one.get(name, "not quantised") for one in (state.encodings, saved))
        if ours != theirs and (name in saved or name in names):
            format = formats.get(name)
            found = (format and format._recoders(theirs)) or _refuse(name, theirs, ours)
            recoders |= {f"{name}.{part}": recode for part, recode in found.items()}
    return recoders


def check_codes(name: str, saved: torch.dtype, target: Tensor, is_part: bool) -> None:
    """Weights and scales may be cast as they load. Codes would then mean other numbers."""
    are_bytes = [dtype.itemsize == 1 for dtype in (saved, target.dtype)]
    are_codes = any(are_bytes) if is_part else all(are_bytes) and isinstance(target, nn.Parameter)
    if are_codes and saved != target.dtype:
        _refuse(name, saved, target.dtype)


def from_first_format(
    model: nn.Module, saved: dict[str, Any], read: Callable[[str], Tensor]
) -> Iterator[tuple[Found, list[str], Parts]]:
    """Format 1 has a bitsandbytes layer's own state dict. Yields its keys, and the parts in it."""
    for one in quantized_weights(model):
        if one.format is None or one.name not in saved:
            continue
        keys, start = [one.name, *companions(one)], one.name.rfind(".") + 1
        if len(keys) > 1 and saved.keys() >= set(keys):
            parts = one.format._parts_in({key[start:]: decode(saved[key], read) for key in keys})
            sizes = [{k: (v.numel(), v.dtype) for k, v in p.items()} for p in (parts, one.parts)]
            if sizes[0] != sizes[1]:
                raise CheckpointError(f"{one.name!r} is quantised otherwise in the checkpoint")
            yield one, keys, {key: parts[key].view(part.shape) for key, part in one.parts.items()}
