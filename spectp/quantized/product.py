"""`F.linear` with a quantised weight: the library's own kernel, on this rank's shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spectp.ops.compute_spec import finish, sequence_cut
from spectp.spec.layout import WHOLE, Layout
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import needs_grad, reduce_partial
from spectp.tensor.float16 import partial_linear
from spectp.tensor.recipes import KEEP_PARTIALS


class _Frozen(torch.autograd.Function):
    """Dequantises again in backward, where a library's own graph would have kept the floats."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, run: Callable[..., Tensor], dequantize: Any
    ) -> Tensor:
        ctx.dequantize = dequantize
        return run(x.detach(), bias if bias is None else bias.detach()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, wants_bias = ctx.needs_input_grad[:2]
        of_x = grad @ ctx.dequantize()[: grad.shape[-1]].to(grad.dtype) if wants_x else None
        return of_x, grad.unsqueeze(0).flatten(0, -2).sum(0) if wants_bias else None, None, None


def linear(x: Tensor, weight: Any, bias: Tensor | None, is_inference: bool = False) -> Tensor:
    """Moves `x` to fit the weight's cut, multiplies, and sums if the input dim is the one cut."""
    place, format, last = weight._place, weight._place.format, x.ndim - 1
    if x.shape[-1:] != format.shape[1:]:
        raise RuntimeError(f"shapes {tuple(x.shape)} and {format.shape[::-1]} cannot be multiplied")
    pg, splits = place.pg, place.layout.splits
    of_rows = Layout.of(split for split in splits if split.dim == 0)
    of_input = Layout.of(split._replace(dim=last) for split in splits if split.dim == 1)
    tokens = WHOLE if format._needs_all_tokens else sequence_cut(x)
    features = [split._replace(dim=last) for split in of_rows.splits]
    of_result = Layout.of((*tokens.splits, *features), of_input.axes)
    x = x if format.passes_gradients else x.detach()
    x = to_shard(x, Layout.of(tokens.splits + of_input.splits), pg, of_rows.axes)
    own_bias = None if bias is None or of_input else to_shard(bias, of_rows, pg, tokens.axes)

    # The library's kernel would round this rank's part of the sum to float16.
    may_overflow = bool(of_input) and x.dtype == torch.float16

    def run(x: Tensor, bias: Tensor | None) -> Tensor:
        if may_overflow:
            floats = format.dequantize(weight._shard())[: place.row_count]
            return partial_linear(x, floats.half())
        if place.row_count:
            return weight._multiply(x, bias, is_inference)
        # The kernel still runs, on a block of zeros, since only it knows the result's dtype.
        zeros = None if bias is None else bias.new_zeros(place.steps[0])
        return weight._multiply(x, zeros, is_inference)[..., :0]

    if needs_grad(x) or (own_bias is not None and needs_grad(own_bias)):
        local = _Frozen.apply(x, own_bias, run, lambda: format.dequantize(weight._shard()))
    else:
        local = run(x, own_bias)
    result = from_shard(local, of_result, pg)
    result = reduce_partial(result).half() if may_overflow else result
    return finish(
        place,
        lambda: result if KEEP_PARTIALS.get() else reduce_partial(result),
        bias if of_input else None,
    )
