"""Cross-entropy over split logits. Three numbers a sample travel; the logits never do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.comm.collectives import Along, collective
from spectp.comm.pieces import resized
from spectp.comm.raw_memory import is_host_readable
from spectp.ops.embedding import local_positions
from spectp.ops.fused_head import FusedHead, Statistics
from spectp.ops.reductions import accumulating_dtype
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout
from spectp.tensor import backends, dispatch
from spectp.tensor.arguments import OpLike, tensor_arguments
from spectp.tensor.autocast import is_autocasting
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.rules import rule_for
from spectp.tensor.wrapper import Sharded, is_lazy, stored


class _ShardStatistics(torch.autograd.Function):
    """For each sample: the log of the sum of exp over this rank's classes, and the target's logit.

    As one Function, its backward makes a single tensor of the logits' size.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, positions)
        picked = logits.gather(1, positions.clamp(min=0)).masked_fill_(positions < 0, 0)
        # log_softmax is one fused pass; at the largest logit, it is that logit less the log-sum.
        top = logits.amax(1, keepdim=True)
        ctx.masked = top == -torch.inf
        log_shares = torch.log_softmax(logits, 1, out=backends.out_for(logits.shape, logits))
        log_sum = top - log_shares.amax(1, keepdim=True)
        log_sum.masked_fill_(ctx.masked, -torch.inf)
        return log_sum, picked

    @staticmethod
    def backward(ctx: Any, grad_sum: Tensor, grad_picked: Tensor) -> tuple[Tensor, None]:
        logits, positions = ctx.saved_tensors
        if is_host_readable(logits) and not ctx.masked.any():
            shares = torch.softmax(logits, 1, out=backends.out_for(logits.shape, logits))
        else:
            shares = logits.masked_fill(ctx.masked, 0).softmax(1)
        grad = shares * grad_sum if torch.is_grad_enabled() else shares.mul_(grad_sum)
        grad_picked = grad_picked.masked_fill(positions < 0, 0)
        return grad.scatter_add_(1, positions.clamp(min=0), grad_picked), None


def _log_likelihoods(
    logits: Sharded, target: Tensor, weight: Tensor | None, smoothed: bool
) -> tuple[Tensor, Tensor]:
    """For each sample: its target's log-probability, and the weighted sum of all classes'."""
    meta = logits._meta
    pg, layout, classes = meta.pg, meta.layout.summed, meta.shape[1]
    by_class = Layout.of(split for split in layout.splits if split.dim == 1)
    by_sample = layout.without(*by_class.axes)
    local = to_shard(logits, layout, pg)
    local = local.to(accumulating_dtype(local.dtype))
    positions = local_positions(meta, 1)
    positions = to_shard(positions[target].unsqueeze(1), by_sample, pg)
    if local.shape[1]:
        log_sum, picked = _ShardStatistics.apply(local, positions)
    else:
        picked = local.sum(1, keepdim=True)
        log_sum = picked - torch.inf
    total, mass = torch.zeros_like(picked), classes
    if smoothed:
        if weight is not None:
            spread = weight.view(resized([1] * local.ndim, 1, classes))
            local, mass = local * to_shard(spread, by_class, pg), weight.sum()  # type: ignore[assignment]
        total = local.sum(1, keepdim=True)
    statistics = torch.stack([log_sum, picked, total])
    for split in by_class.splits:
        by_rank = Cut.even(statistics.shape[2] * split.cut.parts, split.cut.parts)
        statistics = collective("all_gather", statistics, Along(pg, split.axis, 2, by_rank))
    log_sum = statistics[0].logsumexp(1, keepdim=True)
    picked, total = statistics[1:].sum(2, keepdim=True)
    both = torch.cat([picked - log_sum, total - mass * log_sum if smoothed else total], 1)
    picked, total = full_tensor(from_shard(both, by_sample, pg)).unbind(1)
    return picked, total


@rule_for(F.cross_entropy)
def _rule(op: OpLike, input: Tensor, *_: object, **__: object) -> Any:
    is_split = (
        isinstance(input, Sharded)
        and not is_lazy(input)
        and not input._meta.layout.is_data_parallel
    )
    return _cross_entropy if is_split and input.ndim >= 2 else None


def _cross_entropy(
    input: Sharded,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Unusual or bad arguments go to torch's own code, which runs on the split log_softmax."""
    if (
        target.dtype != torch.int64
        or target.shape != input.shape[:1] + input.shape[2:]
        or (weight is not None and (weight.shape != input.shape[1:2] or weight.requires_grad))
        or (size_average, reduce) != (None, None)
        or reduction not in ("none", "mean", "sum")
        or not 0 <= label_smoothing <= 1
    ):
        options = size_average, ignore_index, reduce, reduction, label_smoothing
        return dispatch.through_aten(F.cross_entropy, (input, target, weight, *options), {})
    classes, weight = input.shape[1], None if weight is None else full_tensor(weight)
    target, ignored = _checked_targets(target, ignore_index, classes)
    picked, total = _log_likelihoods(input, target, weight, label_smoothing > 0)
    weights = torch.ones_like(picked) if weight is None else weight[target]
    losses = -(1 - label_smoothing) * weights * picked - label_smoothing / classes * total
    losses = losses.masked_fill(ignored, 0)
    if reduction != "none":
        losses = losses.sum()
    if reduction == "mean":
        losses = losses / weights.masked_fill(ignored, 0).sum()
    return _in_result_dtype(losses, input)


def _checked_targets(target: Tensor, ignore_index: int, classes: int) -> tuple[Tensor, Tensor]:
    """The whole targets, with 0 in place of those that are ignored, and which those are."""
    ignored = (target := full_tensor(target)) == ignore_index
    target = target.masked_fill(ignored, 0)
    if is_host_readable(target) and (wrong := target[(target < 0) | (target >= classes)]).numel():
        raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
    return target.masked_fill(target < 0, classes), ignored  # elsewhere, the lookup's check fires


def _in_result_dtype(losses: Tensor, input: Tensor) -> Tensor:
    """Under autocast a loss is float32. Otherwise it has the dtype of `input`."""
    return losses if is_autocasting(input) else losses.to(input.dtype)


def _linear_rule(
    op: OpLike, input: Tensor, linear_weight: Tensor, target: Tensor, **named: Any
) -> Any:
    """Unusual or bad arguments go to torch's own code, as a linear layer and then the loss."""
    bias, weight, classes = named.get("linear_bias"), named.get("weight"), linear_weight.shape[:1]
    tensors = tensor_arguments((input, linear_weight, target), named)
    if not any(isinstance(tensor, Sharded) for tensor in tensors):
        return None
    is_usual = (
        input.ndim == linear_weight.ndim == 2
        and input.shape[1] == linear_weight.shape[1]
        and (target.dtype, target.shape) == (torch.int64, input.shape[:1])
        and (bias is None or bias.shape == classes)
        and (weight is None or weight.shape == classes)
        and named.get("reduction", "mean") in ("none", "mean", "sum")
        and any(isinstance(tensor, Sharded) for tensor in (input, linear_weight, bias))
        and not any(_torch.is_traced(stored(tensor)) for tensor in tensors)
    )
    return _linear_cross_entropy if is_usual else _unfused


def _unfused(*args: Any, **named: Any) -> Tensor:
    with _torch.with_torch_function():
        return _torch.without_override_check(_LINEAR)(*args, **named | {"options": None})


def _linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, **named: Any
) -> Any:
    """`options` only say how torch would make chunks, so they are not used."""
    weight, smoothing = named.get("weight"), named.get("label_smoothing", 0.0)
    is_trained = weight is not None and weight.requires_grad
    if is_trained or not 0 <= smoothing <= 1 or _torch.in_forward_ad():
        return _unfused(input, linear_weight, target, **named)
    classes, reduction = linear_weight.shape[0], named.get("reduction", "mean")
    ignore_index = -100 if named.get("ignore_index") is None else named["ignore_index"]
    target, ignored = _checked_targets(target, ignore_index, classes)
    counted = (~ignored).to(accumulating_dtype(input.dtype))
    weight = None if weight is None else full_tensor(weight).to(counted.dtype)
    weights = counted if weight is None else counted * weight[target]
    # A token's loss is a sum of its statistics, with these factors.
    spread, mass = smoothing / classes * counted, classes if weight is None else weight.sum()
    picked = -(1 - smoothing) * weights
    factors = Statistics(spread * mass - picked, picked, -spread if smoothing else None)
    wanted, bias = ["total"] * bool(smoothing), named.get("linear_bias")
    head = FusedHead(input, linear_weight, bias, target, wanted, class_weights=weight)
    if reduction == "none":
        terms = [a * b for a, b in zip(factors, head.per_token(), strict=True) if a is not None]
        return _in_result_dtype(torch.stack(terms).sum(0).masked_fill(ignored, 0), input)
    if reduction == "sum":
        return _in_result_dtype(head.weighted_sum(factors), input)
    # Dividing first keeps half-precision gradients in range. With no target, the mean is NaN.
    count = weights.sum()
    divisor = count.where(count != 0, 1)
    means = Statistics(*(one if one is None else one / divisor for one in factors))
    return _in_result_dtype(head.weighted_sum(means) + 0 / count, input)


if (_LINEAR := getattr(F, "linear_cross_entropy", None)) is not None:  # from torch 2.13
    rule_for(_LINEAR)(_linear_rule)
