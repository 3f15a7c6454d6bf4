"""Parameters that a model got after it was set up: adapters, a new head, more rows."""

import zlib
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from spectp import _torch
from spectp.comm.agreement import mismatched_ranks
from spectp.comm.axis import Axis
from spectp.errors import RankError

IsNew = Callable[[Tensor], bool]


def mark_guarded(parameters: Iterable[Tensor]) -> None:
    """Notes that the guards have made these equal on the tensor and context ranks."""
    for parameter in parameters:
        parameter._guarded_shape = tuple(parameter.shape)  # type: ignore[attr-defined]


def is_guarded(parameter: Tensor) -> bool:
    return getattr(parameter, "_guarded_shape", None) is not None


def is_new_to_guards(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter):
        return False
    return getattr(parameter, "_guarded_shape", None) != parameter.shape


def has_new_parameters(model: nn.Module | None, is_new: IsNew) -> bool:
    return model is not None and any(map(is_new, _torch.all_parameters(model)))


def agreed_new_parameters(model: nn.Module | None, is_new: IsNew, axis: Axis) -> dict[Tensor, str]:
    """A collective. Returns the new parameters and their names."""
    named = () if model is None else model.named_parameters()
    new: dict[Tensor, str] = {parameter: name for name, parameter in named if is_new(parameter)}
    check_same_parameters(new, axis)
    return new


def check_same_parameters(new: dict[Tensor, str], axis: Axis) -> None:
    """A collective. Raises unless they have the same names and shapes on all ranks."""
    listing = repr([(name, p.shape, p.dtype) for p, name in new.items()]).encode()
    found = axis.exchange("new parameters", zlib.crc32(listing).to_bytes(4, "big"))
    if others := mismatched_ranks(axis, found):
        names = ", ".join(name or str(list(p.shape)) for p, name in new.items())
        raise RankError(
            f"the model differs between rank {axis.ranks[0]} and {others}: add or replace "
            f"parameters on all ranks alike. New on this rank: {names or 'none':.300}"
        )
