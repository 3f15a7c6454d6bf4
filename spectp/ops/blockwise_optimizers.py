"""bitsandbytes' optimizer kernels, which run on the shards.

Its 8-bit state has one scale for each block of 256 elements. If every rank holds whole blocks, the
scales are split like those blocks. Any other cut gathers, since a block's scale needs all of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from spectp import _torch
from spectp.tensor.arguments import map_tensors
from spectp.tensor.fallback import run_gathered
from spectp.tensor.placement import set_layout
from spectp.tensor.rules import FAMILIES
from spectp.tensor.wrapper import Sharded, is_lazy, layout_of, stored

_BLOCK = 256


def _are_cut_alike(*tensors: Any) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    if not all(isinstance(tensor, Sharded) and tensor.is_contiguous() for tensor in given):
        return False
    return len({(t.shape, layout_of(t)) for t in given}) == 1 and not layout_of(given[0]).partial


def _on_shards(op: _torch.Op, *args: Any, **kwargs: Any) -> None:
    if stored(args[2]).numel():
        args, kwargs = map_tensors(stored, args, kwargs)
        with _torch.tracking_versions():
            op(*args, **kwargs)


def _by_elements(op: _torch.Op, name: str, *args: Any, **_: object) -> Any:
    *tensors, norm_of_update = args[:5]
    return partial(_on_shards, op) if norm_of_update is None and _are_cut_alike(*tensors) else None


def _update_blocks(op: _torch.Op, *args: Any, **kwargs: Any) -> Any:
    parameter, scales = args[2], [one for one in args[14:16] if isinstance(one, Tensor)]
    blocks = parameter.detach().view(-1, _BLOCK)
    if is_lazy(blocks) or layout_of(blocks).dims != {0}:
        return run_gathered(op, *args, **kwargs)
    for one in scales:
        if layout_of(one) != layout_of(blocks):
            set_layout(one, parameter._meta.pg, layout_of(blocks), None)
    return _on_shards(op, *args, **kwargs)


def _by_blocks(op: _torch.Op, name: str, *args: Any, **_: object) -> Any:
    fits = len(args) > 14 and _are_cut_alike(*args[:4]) and args[1].numel() % _BLOCK == 0
    return partial(_update_blocks, op) if fits else None


_ANSWERS: dict[str, Callable[..., Any]] = {
    "bitsandbytes::optimizer_update_32bit": _by_elements,
    "bitsandbytes::optimizer_update_8bit_blockwise": _by_blocks,
}
FAMILIES.append(lambda op: _ANSWERS.get(op.name()))
