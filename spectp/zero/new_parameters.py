"""Parameters that a model got after it was split or wrapped: adapters, a new head, more rows."""

import zlib
from collections.abc import Iterable

from torch import Tensor, nn

from spectp import _torch
from spectp.comm.agreement import mismatched_ranks
from spectp.comm.axis import Axis
from spectp.errors import RankError


def mark_known(parameters: Iterable[Tensor], axis: str) -> None:
    for parameter in parameters:
        known = vars(parameter).get("_known_on", {})
        vars(parameter)["_known_on"] = known | {axis: tuple(parameter.shape)}


def is_known(parameter: Tensor, axis: str) -> bool:
    return axis in vars(parameter).get("_known_on", ())


def _is_new(parameter: Tensor, axis: str) -> bool:
    known = vars(parameter).get("_known_on")
    return not nn.parameter.is_lazy(parameter) and (not known or known.get(axis) != parameter.shape)


def has_new_parameters(model: nn.Module | None, axis: str) -> bool:
    return model is not None and any(_is_new(p, axis) for p in _torch.all_parameters(model))


def agreed_new_parameters(model: nn.Module | None, axis: Axis) -> list[nn.Parameter]:
    """A collective. Raises unless they have the same names and shapes on all ranks."""
    named = () if model is None else model.named_parameters()
    new = {name: parameter for name, parameter in named if _is_new(parameter, axis.name)}
    listing = repr([(name, p.shape, p.dtype) for name, p in new.items()]).encode()
    found = axis.exchange("new parameters", zlib.crc32(listing).to_bytes(4, "big"))
    if others := mismatched_ranks(axis, found):
        raise RankError(
            f"the model differs between rank {axis.ranks[0]} and {others}: add or replace "
            f"parameters on all ranks alike. New on this rank: {', '.join(new) or 'none':.300}"
        )
    return list(new.values())
