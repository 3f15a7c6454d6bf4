"""TRL's chunked head, which scores tokens for all of its losses, on our fused one.

TRL's own is an autograd Function that multiplies tiles of the weight into plain buffers. That
gathers the weight, and no tensor can step in.
"""

import inspect
from typing import Any

from torch import Tensor

from spectp.ops.fused_head import FusedHead, Transform
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.wrapper import Composite, Sharded

_ARGUMENTS = (
    "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale "
    "outputs support_ids score_ids vocab_size"
).split()
_STATISTICS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_of_squares",
    "mean_logits": "total",
    "is_top1": "first_best",
}


class SplitHead:
    """Replaces TRL's function `stock`, and still calls it for unsplit heads and unknown options."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._signature = stock, inspect.signature(stock.forward)

    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        """Takes and returns what the `apply` of TRL's function does."""
        bound = self._signature.bind(None, *args)
        bound.apply_defaults()
        if list(given := bound.arguments) != _ARGUMENTS:
            return self._stock.apply(*args)
        hidden, weight, bias = args[:3]
        is_split = isinstance(hidden, Sharded) or isinstance(weight, Sharded)
        has_ids = given["support_ids"] is not None or given["score_ids"] is not None
        if not is_split or has_ids or isinstance(weight, Composite):
            return self._stock.apply(*args)
        wanted = [_STATISTICS[name] for name in given["outputs"] if name in _STATISTICS]
        scale, cap = given["logit_scale"], given["final_logit_softcapping"]
        transform = Transform(scale, cap, given["temperature"])
        targets, classes = full_tensor(given["targets"]), given["vocab_size"] or weight.shape[0]
        head = FusedHead(hidden, weight, bias, targets, wanted, transform, classes=classes)
        found = head.per_token()
        return (
            found.picked - found.log_sum,
            found.entropy,
            found.log_sum_of_squares,
            None if found.total is None else found.total.detach() / classes,
            None if found.first_best is None else found.first_best == targets,
            None,
        )
