"""Float16 products with a float32 result, for a rank's part of a sum.

A part can exceed 65,504 where the total is small. bfloat16 has float32's range, and needs no care.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp.comm.raw_memory import is_host_readable
from spectp.tensor.arguments import Args, Kwargs, OpLike, map_tensors, tensor_arguments
from spectp.tensor.autocast import computing_dtype, without_autocast

aten = torch.ops.aten


def is_float16_product(operands: list[Tensor]) -> bool:
    """Whether a product of `operands` computes in float16, by their dtypes or by autocast."""
    dtypes = [computing_dtype(operand) for operand in operands if operand.is_floating_point()]
    return dtypes[:2] == [torch.float16] * 2


def partial_mm(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices, in float32 if they are float16."""
    if a.dtype != torch.float16:
        return a @ b
    with without_autocast(a):
        if a.is_cuda:  # it keeps the tensor cores, and copies no weight
            return torch.mm(a, b, out_dtype=torch.float32)
        return torch.mm(a.float(), b.float())


def partial_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = partial_mm(x.unsqueeze(0).flatten(0, -2), weight.t())
    return (rows if bias is None else rows + bias).view(*x.shape[:-1], len(weight))


def partial_product(op: OpLike, kernel: OpLike, args: Args, kwargs: Kwargs) -> Tensor:
    """The product `op` of float16 shards, in float32. `kernel` is what would run it in float16."""
    # Trying float16 first is faster than copying a weight, where the host need not wait to look.
    is_on_host = is_host_readable(tensor_arguments(args, kwargs)[0])
    if is_on_host and (result := kernel(*args, **kwargs).float()).sum().isfinite():
        return result
    if op is F.linear and not kwargs:
        return partial_linear(*args)
    if op in (aten.mm.default, aten.addmm.default) and not kwargs:
        return partial_linear(args[-2], args[-1].t(), *args[:-2])
    args, kwargs = map_tensors(Tensor.float, args, kwargs)
    return op(*args, **kwargs)
