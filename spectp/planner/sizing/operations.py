"""Counts the arithmetic of one op on meta tensors."""

from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
# By op: the place of the query among its arguments, and how many products it makes.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 5),
}


def flops_of(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """0 for an op that is no product. Attention counts in full, whatever its mask."""
    packet = getattr(op, "overloadpacket", None)
    if packet in _ATTENTION:
        first, products = _ATTENTION[packet]
        return int(2 * products * prod(args[first].shape) * args[first + 1].shape[-2])
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    return 0
