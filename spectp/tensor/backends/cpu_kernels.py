"""Picks the kernel for a product of shards, among those that torch ships.

Where a trial shows them to be faster in float32, oneDNN multiplies matrices, and the kernels behind
`embedding_bag` a single row, as in decoding. Half precision that oneDNN lacks on this processor is
multiplied in float32. `torch.backends.mkldnn.enabled = False` stops all that, and
`torch.use_deterministic_algorithms(True)` stops what a trial has chosen.

In a compiled graph, on any processor, a single row is multiplied and summed elementwise. Inductor
makes that one loop over the weight, fused with what comes before and after it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.tensor.arguments import OpLike
from spectp.tensor.backends import cpu_attention, cpu_memory, cpu_widening
from spectp.tensor.backends.cpu_trials import Choice, choice_from, leads

Linear = Callable[..., Tensor]  # takes what F.linear takes

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LEAST_ELEMENTS = 1 << 16  # in a smaller matrix, the set-up costs more than the kernel saves


_choice: Choice | None = None


def choose_kernels(
    tensors: Iterable[Tensor], shards: Iterable[Tensor], exchange: Callable[[Any], list[Any]]
) -> bool:
    """Times the kernels once a process, for the first large model. Returns True if it did now."""
    global _choice
    floats = (t for t in tensors if t.device.type == "cpu" and t.dtype in FLOATS)
    if is_due := _choice is None and any(t.numel() >= _LEAST_ELEMENTS for t in floats):
        _choice = choice_from(exchange(leads(_dot_with_rows, shards)))
    return is_due


@lru_cache(maxsize=64)
def _one_bag(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """A bag that holds every row of a table: its indices, its offset, and each row's bag."""
    with torch.inference_mode(False):
        zeros = torch.zeros(rows, dtype=torch.int64, device="cpu")
        return torch.arange(rows, device="cpu"), zeros[:1], zeros


def _dot_with_rows(shape: tuple[int, ...]) -> Linear:
    indices, offset, bags = _one_bag(shape[-1])

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = _torch.dot_with_rows(x.view(1, -1), weight, indices, offset, bags, 0)
        return (result if bias is None else result.add_(bias)).resize_(shape)

    return linear


def _sum_of_rows(shape: tuple[int, ...], rows: int) -> Linear:
    indices, offset, _ = _one_bag(rows)

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = torch.embedding_bag(weight.t(), indices, offset, False, 0, False, x.view(-1))[0]
        return (result if bias is None else result.add_(bias)).resize_(shape)

    return linear


def _multiply_and_sum(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = (x.float().unsqueeze(-2) * weight.float()).sum(-1)
    return (result if bias is None else result + bias).to(x.dtype)


# Inductor takes torch's op for this only with a frozen weight.
_onednn_in_graph = _torch.define_linear("onednn_linear", _torch.onednn_linear)


def _faster_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Linear | None:
    """A kernel that beats `F.linear` on operands with these shapes and strides, if there is one."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not (
        not _torch.statically_known_true(weight.numel() < _LEAST_ELEMENTS)
        and all(
            t.is_cpu and t.dtype == x.dtype and not _torch.statically_known_true(t.numel() == 0)
            for t in operands
        )
        and x.shape[-1:] == weight.shape[1:]
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    ):
        return None
    is_row = _torch.statically_known_true(x.numel() == x.shape[-1])
    if is_row and _torch.is_traced(x) and x.dtype in FLOATS and weight.is_contiguous():
        return _multiply_and_sum
    if _choice is None:
        return None
    if x.dtype != torch.float32:
        widened = cpu_widening.linear_in_graph if _torch.is_traced(x) else cpu_widening.linear
        return widened if _choice.widens(x.dtype) and not is_row else None
    if not is_row or not x.is_contiguous() or _torch.is_traced(x):
        onednn = _onednn_in_graph if _torch.is_traced(x) else _torch.onednn_linear
        return onednn if _choice.onednn_for_matrices else None
    if not _choice.bags_for_rows:
        return None
    shape = (*x.shape[:-1], len(weight))
    return _dot_with_rows(shape) if weight.is_contiguous() else _sum_of_rows(shape, x.numel())


def _large_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's default kernel, writing to the memory for large results."""
    width = len(weight)
    result = cpu_memory.empty((*x.shape[:-1], width), x.dtype)
    rows, table = x.flatten(0, -2), result.flatten(0, -2)
    # MKL loses a quarter of its speed on wide results of odd widths, as uneven shards have.
    step = 1024 if width % 16 else width
    for start in range(0, width, step):
        part = slice(start, start + step)
        if bias is None:
            torch.mm(rows, weight[part].t(), out=table[:, part])
        else:
            torch.addmm(bias[part], rows, weight[part].t(), out=table[:, part])
    return result


def _may_replace(dtype: torch.dtype) -> bool:
    """Float32's kernels are chosen by the clock, which may choose otherwise in the next run."""
    is_barred = dtype == torch.float32 and torch.are_deterministic_algorithms_enabled()
    return _torch.onednn_enabled() and not is_barred


def _linear(operands: Sequence[Tensor], is_large: bool) -> Linear:
    faster, default = _faster_linear(*operands), _large_linear if is_large else F.linear
    if faster is None:
        return default
    dtype = operands[0].dtype
    return lambda *operands: (faster if _may_replace(dtype) else default)(*operands)


def _for_matrices(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Linear | None:
    applies = a.ndim == b.ndim == 2 and not _torch.statically_known_true(
        b.numel() < _LEAST_ELEMENTS
    )
    applies = applies and _may_replace(a.dtype)
    return _faster_linear(a, b.t(), bias) if applies else None


def _mm(a: Tensor, b: Tensor) -> Tensor:
    linear = _for_matrices(a, b)
    return torch.mm(a, b) if linear is None else linear(a, b.t())


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    linear = None if scales else _for_matrices(a, b, bias)
    return torch.addmm(bias, a, b, **scales) if linear is None else linear(a, b.t(), bias)


_PRODUCTS = {torch.ops.aten.mm.default: _mm, torch.ops.aten.addmm.default: _addmm}


def kernel_for(op: OpLike, operands: Sequence[Tensor], shard_shape: Sequence[int] | None) -> Any:
    """What to call in place of `op`, on shards like `operands`, if they are known.

    `shard_shape` is that of the result, if it is known and the result stays split.
    """
    is_large = shard_shape is not None and any(
        cpu_memory.is_large(shard_shape, operand) for operand in operands
    )
    if op is F.linear and operands:
        return _linear(operands, is_large)
    is_in_graph = bool(operands) and operands[0].is_cpu and _torch.is_traced(operands[0])
    if op is F.scaled_dot_product_attention and is_in_graph:
        return cpu_attention.attention
    if op in _PRODUCTS:
        return _PRODUCTS[op]
    return (is_large and isinstance(op, _torch.Op) and cpu_memory.pointwise_kernel(op)) or op


def _gradient_mm(a: Tensor, b: Tensor) -> Tensor:
    linear = _for_matrices(a, b)
    if linear is not None:
        return linear(a, b.t())
    out = cpu_memory.out_for((a.shape[0], b.shape[1]), a)
    return torch.mm(a, b) if out is None else torch.mm(a, b, out=out)


def gradient_kernel(operands: Sequence[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """The `mm` for the gradients of a linear layer's input and weight."""
    is_small = all(
        _torch.statically_known_true(operand.numel() < _LEAST_ELEMENTS) for operand in operands
    )
    return torch.mm if is_small else _gradient_mm


class _LargeTable(torch.autograd.Function):
    """`F.embedding`, with the table's gradient in the memory for large results."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = table.shape, padding_idx
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        out = None if _torch.is_batched(grad) else cpu_memory.out_for(ctx.shape, grad)
        of_table = grad.new_zeros(ctx.shape) if out is None else out.zero_()
        of_table.index_add_(0, ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding_idx is not None:
            of_table[ctx.padding_idx] = 0
        return None, of_table, None


def embedding(ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
    is_ordinary = not (_torch.under_functorch() or _torch.in_forward_ad())
    if table.requires_grad and is_ordinary and cpu_memory.is_large(table.shape, table):
        return _LargeTable.apply(ids, table, padding_idx)
    return F.embedding(ids, table, padding_idx)


def settings() -> tuple[Choice | None, bool, bool]:
    """The state that the choice of a kernel depends on, besides the operands."""
    return _choice, _torch.onednn_enabled(), _may_replace(torch.float32)
