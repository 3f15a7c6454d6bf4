"""Ops on logits that are split by vocabulary. Only a few numbers for each row are sent."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp.comm.raw_memory import is_host_readable
from spectp.ops.embedding import local_positions
from spectp.ops.indexing import along
from spectp.ops.reductions import accumulating_dtype, reduces_a_split, reduction, widened
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout
from spectp.tensor import dispatch
from spectp.tensor.arguments import OpLike
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import full_tensor, reduce_partial
from spectp.tensor.fallback import run_gathered
from spectp.tensor.rules import rule_for
from spectp.tensor.wrapper import Sharded, layout_of

aten = torch.ops.aten


def _cut_along(x: Tensor, dim: Any) -> Cut | None:
    """The cut of `dim`, if `x` holds floats, only that dim is split, and no shard is empty."""
    splits = layout_of(x).splits
    if (
        type(dim) is not int
        or len(splits) != 1
        or dim not in (splits[0].dim, splits[0].dim - x.ndim)
    ):
        return None
    is_usual = dispatch.holds_its_value(x) and x.dtype.is_floating_point
    return splits[0].cut if is_usual and 0 not in (*splits[0].cut.sizes, *x.shape) else None


def _evenly(x: Sharded, each: int) -> Layout:
    """`x`'s layout, for a tensor of which every rank has `each` indices."""
    (split,) = x._meta.layout.splits
    return Layout.of([split._replace(cut=Cut.even(each * split.cut.parts, split.cut.parts))])


def _indices(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


@rule_for(aten.logsumexp.default)
def _logsumexp(op: OpLike, x: Tensor, dims: Any, keepdim: bool = False) -> Any:
    def shifted(x: Tensor, *_: object) -> Tensor:
        top = x.amax(dims, keepdim=True).nan_to_num(0, 0, 0)  # torch's own steps, and roundings
        result = reduce_partial((x - top).exp().sum(dims, keepdim=True)).log() + top
        return result if keepdim else result.squeeze(dims)

    is_across = any(_cut_along(x, dim) for dim in dims)
    return shifted if is_across else reduction(None, op, x, dims, keepdim)


@rule_for(aten.argmax, aten.argmin, aten.max.dim, aten.min.dim)
def _extreme(op: OpLike, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    def first_place(x: Tensor, *_: object, **__: object) -> Any:
        best = (x.amax if "max" in op.__name__ else x.amin)(dim, keepdim=True)
        places = torch.where((x == best) | (x != x), _indices(x, dim), x.shape[dim])
        place = places.amin(dim, keepdim)
        return place if "arg" in op.__name__ else (best.view(place.shape), place)

    return first_place if _cut_along(x, dim) else reduction(None, op, x, dim, keepdim)


@rule_for(
    aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction
)
def _variance(op: OpLike, x: Tensor, dims: Any = None, keepdim: bool = False, **_: object) -> Any:
    def in_two_passes(x: Tensor, *_: object, correction: Any = None, **__: object) -> Any:
        wide = widened(x)
        mean = wide.mean(dims, keepdim=True)
        free = max(0, x.numel() // mean.numel() - (1 if correction is None else correction))
        spread = reduce_partial((wide - mean).square().sum(dims, keepdim)) / free
        spread = (spread.sqrt() if "std" in op.__name__ else spread).to(x.dtype)
        return (spread, mean.reshape(spread.shape).to(x.dtype)) if "mean" in op.__name__ else spread

    is_across = reduces_a_split(x, dims) and x.dtype.is_floating_point and 0 not in x.shape
    return in_two_passes if is_across else reduction(None, op, x, dims, keepdim)


def _pick(x: Any, dim: int, index: Tensor, **_: Any) -> Tensor:
    """`gather` along the split dim: each rank picks what it has, and the results are summed."""
    layout, pg, index = x._meta.layout, x._meta.pg, full_tensor(index)
    # Every rank looks every index up, so one that is out of range raises on all of them.
    places = local_positions(x._meta, dim % x.ndim).gather(0, index.flatten()).view(index.shape)
    own = to_shard(x, layout, pg).gather(dim, places.clamp(min=0)).masked_fill(places < 0, 0)
    return reduce_partial(from_shard(own, Layout.of((), layout.axes), pg))


@rule_for(aten.gather.default, torch.gather, Tensor.gather)
def _gather(op: OpLike, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("dim", "index"), args, strict=False)) | kwargs
    dim, index = named.get("dim"), named.get("index")
    if _cut_along(x, dim) and getattr(index, "ndim", 0) == x.ndim and not kwargs.get("sparse_grad"):
        return _pick
    return along(op, x, *args, **kwargs) if op is aten.gather.default else None


@rule_for(F.nll_loss)
def _likelihood(op: Any, x: Tensor, target: Tensor, **options: Any) -> Any:
    def picked(x: Tensor, target: Tensor, ignore_index: int, reduction: str, **_: object) -> Tensor:
        is_ignored = (target := full_tensor(target)) == ignore_index
        own = _pick(x, 1, target.masked_fill(is_ignored, 0).unsqueeze(1))
        return op(own, torch.where(is_ignored, -1, 0), ignore_index=-1, reduction=reduction)

    is_plain = all(options.get(key) is None for key in ("weight", "size_average", "reduce"))
    fits = target.shape == x.shape[:1] + x.shape[2:] and target.dtype == torch.int64
    return picked if is_plain and fits and _cut_along(x, 1) else None


@rule_for(aten.topk.default)
def _topk(op: Any, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    def of_each_rank_s_best(x: Any, *args: Any) -> Any:
        layout, pg = _evenly(x, k + 1), x._meta.pg
        values, places = x._local.topk(k + 1, dim, largest)
        places = to_shard(_indices(x, dim).expand(x.shape), x._meta.layout, pg).gather(dim, places)
        values, places = (full_tensor(from_shard(t, layout, pg)) for t in (values, places))
        values, order = values.topk(k + 1, dim, largest)
        if not (values.diff(dim=dim).abs() > 0).all():  # only the kernel knows its order for ties
            return run_gathered(op, x, *args)
        return values.narrow(dim, 0, k).contiguous(), places.gather(dim, order.narrow(dim, 0, k))

    cut = _cut_along(x, dim)
    is_across = cut and sorted and 0 < k < min(cut.sizes) // 2 and is_host_readable(x._local)
    return of_each_rank_s_best if is_across else along(op, x, dim)


def _running_sum(x: Sharded, dim: int) -> Tensor:
    layout, pg = x._meta.layout, x._meta.pg
    own = to_shard(x, layout, pg).cumsum(dim, dtype=accumulating_dtype(x.dtype))
    totals = full_tensor(from_shard(own.narrow(dim, -1, 1), _evenly(x, 1), pg)).cumsum(dim)
    first = torch.zeros_like(own.narrow(dim, 0, 1))
    before = totals.narrow(dim, 0, totals.shape[dim] - 1)
    before = to_shard(torch.cat([first, before], dim), _evenly(x, 1), pg)
    return from_shard((own + before).to(x.dtype), layout, pg)


@rule_for(torch.cumsum, Tensor.cumsum)
def _cumsum(op: OpLike, x: Tensor, dim: Any = None, **options: Any) -> Any:
    cut = None if options else _cut_along(x, dim)
    is_in_order = cut and [owner for owner, _ in cut.all_runs] == list(range(cut.parts))
    return _running_sum if is_in_order else None
