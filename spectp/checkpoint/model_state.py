"""A model's state dict as a checkpoint holds it: each quantised weight as its plain parts."""

from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from spectp.checkpoint.values import decode
from spectp.errors import CheckpointError
from spectp.quantized.finding import Found, companions, inner_tensors, quantized_weights
from spectp.quantized.formats import Parts


class ModelState(NamedTuple):
    values: dict[str, Any]
    encodings: dict[str, str]  # of the quantised weights
    parts: list[Tensor]  # among the values


def leaves(name: str, tensor: Tensor) -> dict[str, Tensor]:
    inner = [leaves(f"{name}.{key}", one) for key, one in inner_tensors(tensor).items()]
    return {key: one for found in inner for key, one in found.items()} or {name: tensor}


def model_state(model: nn.Module) -> ModelState:
    found = list(quantized_weights(model))
    state = ModelState(model.state_dict(keep_vars=True), {}, [])
    first: dict[int, dict[str, Tensor]] = {}  # so that ties stay ties
    for one in found:
        parts = first.setdefault(id(one.weight), one.parts)
        if parts and one.name in state.values:
            for key in (one.name, *companions(one)):
                state.values.pop(key, None)
            state.encodings[one.name] = one.format.encoding if one.format else one.kind
            for key, part in parts.items():
                state.values.update(named := leaves(f"{one.name}.{key}", part))
                state.parts.extend(named.values())
    return state


def check_encodings(state: ModelState, saved: dict[str, str], names: Container[str]) -> None:
    for name in sorted(state.encodings.keys() | saved.keys()):
        ours, theirs = (one.get(name, "not quantised") for one in (state.encodings, saved))
        if ours != theirs and (name in saved or name in names):
            raise CheckpointError(
                f"{name!r} is {theirs} in the checkpoint, and {ours} in the model: load it into "
                "a model that is quantised as the saved one was"
            )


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
            if any(
                (parts[k].numel(), parts[k].dtype) != (v.numel(), v.dtype)
                for k, v in one.parts.items()
            ):
                raise CheckpointError(f"{one.name!r} is quantised otherwise in the checkpoint")
            yield one, keys, {key: parts[key].view(part.shape) for key, part in one.parts.items()}
