"""Products in half precision, on a processor for which torch has only plain loops for them.

Those add in float32 and round once. So does this, in float32's kernel, several times as fast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch

_LEAST_ROWS = 4  # fewer do not pay for converting the weight
_FEW_ROWS = 64
_BLOCK_ELEMENTS, _LEAST_OUTPUTS = 1 << 18, 64  # a block of the weight then stays in the cache


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() < _LEAST_ROWS * x.shape[-1]:
        return F.linear(x, weight, bias).contiguous()
    result, wide = x.new_empty(*x.shape[:-1], len(weight)), x.reshape(-1, x.shape[-1]).float()
    table, step = result.view(len(wide), -1), max(_LEAST_OUTPUTS, _BLOCK_ELEMENTS // x.shape[-1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        if len(wide) <= _FEW_ROWS:  # MKL is then faster with the weight as its left operand.
            block = torch.mm(weight[part].float(), wide.t()).t()
        else:
            block = F.linear(wide, weight[part].float())
        table[:, part] = block if bias is None else block.add_(bias[part])
    return result


linear_in_graph = _torch.define_linear("widened_linear", linear)
