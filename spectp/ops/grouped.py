"""The grouped product of expert layers: each run of rows times its own matrix."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.comm.raw_memory import is_host_readable
from spectp.ops.compute_spec import find_weight, finish, with_compute_spec
from spectp.ops.patterns import pattern_rule
from spectp.spec.layout import WHOLE
from spectp.spec.mesh import CP
from spectp.tensor import backends
from spectp.tensor.arguments import Args, Kwargs, OpLike, tensor_arguments
from spectp.tensor.autocast import without_autocast
from spectp.tensor.bare_shards import to_shards
from spectp.tensor.recipes import OnShards
from spectp.tensor.rules import RULES, Entry, Level, rule_for
from spectp.tensor.wrapper import Sharded, layout_of, stored

_GROUPED = pattern_rule("_ k, _ k n, _ -> _ n")


def _padding(x: Tensor, *sizes: int) -> list[int]:
    """torch's kernel wants rows of a multiple of 16 bytes, which uneven shards may not have."""
    return [-size % (16 // x.itemsize) for size in sizes]


def _multiply(x: Tensor, weights: Tensor, offs: Tensor, *_: object, **kwargs: Any) -> Any:
    if x.is_meta:  # one product has the shape and the FLOPs of them all
        return x @ weights[0] if len(weights) else x.new_empty(len(x), weights.shape[-1])
    inner, outer = _padding(x, *weights.shape[1:])
    if not inner and not outer:
        return _torch.grouped_mm(x.contiguous(), weights, offs, **kwargs)
    if not is_host_readable(x):
        # Splitting the rows at `offs` would make the host wait for the device.
        padded = F.pad(x, (0, inner)), F.pad(weights, (0, outer, 0, inner))
        return _torch.grouped_mm(*padded, offs, **kwargs)[:, : weights.shape[-1]]
    *groups, unused = x.tensor_split(offs.tolist())
    with without_autocast(x):
        products = [rows @ weight for rows, weight in zip(groups, weights.unbind(), strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), weights.shape[-1])])


def _outer_products(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    """For each group of rows, `left.t() @ right`."""
    shape = len(offs), left.shape[1], right.shape[1]
    if left.is_meta:
        return (left.t() @ right).expand(shape).clone(memory_format=torch.contiguous_format)
    if not is_host_readable(left):
        pairs = zip((left, right), _padding(left, *shape[1:]), strict=True)
        left, right = (F.pad(one, (0, n)) if n else one.contiguous() for one, n in pairs)
        return _torch.grouped_mm(left.t(), right, offs)[:, : shape[1], : shape[2]]
    lefts, rights = (one.tensor_split(offs.tolist())[:-1] for one in (left, right))
    if torch.is_grad_enabled():
        return torch.stack([a.t() @ b for a, b in zip(lefts, rights, strict=True)])
    result = backends.out_for(shape, left)
    result = left.new_empty(shape) if result is None else result
    for a, b, out in zip(lefts, rights, result.unbind(), strict=True):
        torch.mm(a.t(), b, out=out)
    return result


class _Product(torch.autograd.Function):
    """Saves the weights as they were given, so that ZeRO frees the gathered `shard` meanwhile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Tensor, offs: Tensor, origin: Any) -> Tensor:
        weights, ctx.layout, ctx.pg = origin
        ctx.is_transposed = not shard.is_contiguous()  # its gradient must lie in memory as it does
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(x if wanted[1] else None, weights if wanted[0] else None, offs)
        return _multiply(x, shard, offs).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, offs), of_x, of_weights = ctx.saved_tensors, None, None
        if weights is not None:
            shard = to_shards([weights], [ctx.layout], ctx.pg)[0]
            of_x = _multiply(grad, shard.to(grad.dtype).mT, offs)
        if x is not None and ctx.is_transposed:
            of_weights = _outer_products(grad, x, offs).mT
        elif x is not None:
            of_weights = _outer_products(x, grad, offs)
        return of_x, of_weights, None, None


def on_meta(x: Tensor, weights: Tensor, offs: Tensor, *_: object, **__: object) -> Tensor:
    """For estimates, in place of torch's own meta kernel, which takes only bfloat16."""
    return _Product.apply(x, weights, offs, (weights, WHOLE, None))


def _own_offsets(owned: Any, offs: Tensor) -> Tensor:
    """Where the groups end among the (start, length) ranges of rows that a context rank has."""
    return sum(((offs - start).clamp(0, length) for start, length in owned), offs * 0)


def _on_own_rows(
    op: OpLike, owned: Any, x: Tensor, weights: Tensor, offs: Tensor, *rest: Any, **kwargs: Any
) -> Any:
    return op(x, weights, _own_offsets(owned, offs), *rest, **kwargs)


class _Grouped(OnShards):
    owned: Any = None  # the rows of this context rank, if it has only some

    def _call(self, function: OpLike, args: Args, kwargs: Kwargs, shards: list[Tensor]) -> Any:
        if self.is_idle or _torch.under_functorch() or _torch.in_forward_ad():
            return super()._call(function, args, kwargs, shards)
        x, shard, offs = shards
        offs = offs if self.owned is None else _own_offsets(self.owned, offs)
        return _Product.apply(x, shard, offs, (args[1], self.solution.gradients[1], self.pg))


@rule_for(_torch.grouped_mm)
def _grouped(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """Splits by the matrices' rows or columns, and by tokens too if context ranks share those."""
    tensors = tensor_arguments(args, kwargs)
    rule = _GROUPED(op, *args, **kwargs) if kwargs.get("out_dtype") is None else None
    if rule is None or len(args) < 2 or not rule.fits([tensor.shape for tensor in tensors]):
        return with_compute_spec(op, None, args, kwargs)
    rule.local, owned = _multiply if op is _torch.grouped_mm else None, None
    of_rows = [split for split in layout_of(args[0]).splits if split.dim == 0]
    if [split.axis for split in of_rows] == [CP]:
        owned = of_rows[0].cut.ranges(args[0]._meta.pg.coordinate(CP))
        rule.inputs, rule.outputs = [["m", "k"], *rule.inputs[1:]], [["m", "n"]]
        rule.local = partial(_on_own_rows, rule.local or op, owned)
    meshes = {tensor._meta.pg.mesh for tensor in tensors if isinstance(tensor, Sharded)}
    is_eager = not any(_torch.is_traced(stored(tensor)) for tensor in tensors)
    if len(meshes) != 1 or not is_eager or args[0].dtype != args[1].dtype:
        return with_compute_spec(op, rule, args, kwargs)
    recipe = _Grouped(op, rule, tensors, None, False)
    recipe.owned, weight = owned, find_weight(*tensors)
    if weight is None:
        return lambda *args, **kwargs: recipe.record(args, kwargs)
    meta = weight._meta
    return lambda *args, **kwargs: finish(meta, partial(recipe.record, args, kwargs))


def register_optional_ops() -> None:
    """Registers rules for imported libraries' ops, such as the one that compiled experts use."""
    op = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    if op is not None and op not in RULES:
        RULES[op] = RULES[op.default] = Entry(_grouped, Level.FUNCTION)
