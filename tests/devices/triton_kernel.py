"""A raw launch. Triton reads a kernel's source, and so wants it at the top level of a file."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, count, size: tl.constexpr):
    places = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x := x.contiguous())
        _double[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), 256)
        return out

    @staticmethod
    def backward(ctx, grad):
        return Doubled.forward(ctx, grad)
