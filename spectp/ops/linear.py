"""`F.linear(x, weight, bias)` with a split weight, from the call to the gradients.

The dispatcher asks `_rule` once for each key, and then runs the recipe that it got:

* `_Layer`, for the two products of 1D parallelism. A weight split by *columns* takes a plain input
  and gives a split result; one split by *rows* takes an input that is split to match and gives a
  sum. Either is one call on the shards, and one node in the autograd graph. So is a product with
  any weight, if the input is cut along the sequence.
* `_in_steps`, for the rest: a grid, sequence parallelism, ZeRO-3, an input that has to move. It is
  also what autocast and dispatch modes get, which must see the ATen ops on the whole tensors.

Where collectives can run beside the computation, both record the layer as two nodes: `_in_halves`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.ops.compute_spec import find_weight, finish, on_grid, sequence_cut, with_sequence_cut
from spectp.ops.summa import summa_ab, summa_abt
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import ROW, TP
from spectp.spec.specs import ComputePattern, ComputeSpec
from spectp.tensor import backends, dispatch, float16, overlap
from spectp.tensor.arguments import Args, Kwargs, OpLike
from spectp.tensor.autocast import computing_dtype
from spectp.tensor.boundaries import full_tensor, needs_grad, redistribute, reduce_partial
from spectp.tensor.recipes import OnShards
from spectp.tensor.redistribute import shard_of
from spectp.tensor.rules import Dims, Rule, rule_for, users_rule_aten
from spectp.tensor.shared_input import shared_input
from spectp.tensor.unshard import is_zero_sharded, unsharded_view
from spectp.tensor.wrapper import Sharded, assemble, layout_of, order_of, stored, wrap

_PLAIN_1D = ComputeSpec(ComputePattern.TP1D)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the rules of other products, which run with `__torch_function__` off."""
    return dispatch.call(F.linear, (x, weight, bias), {})


@rule_for(F.linear)
def _rule(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """Picks `_Layer` if nothing has to move, and else `_in_steps`. None if nothing is split."""
    if kwargs:
        return lambda input, weight, bias=None: linear(input, weight, bias)
    x, weight, *bias = operands = [operand for operand in args if operand is not None]
    is_split = find_weight(weight) is not None
    if not (is_split or sequence_cut(x)) or weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return None
    if (
        (weight._meta.compute != _PLAIN_1D if is_split else isinstance(weight, Sharded))
        or users_rule_aten()
        or not dispatch.are_model_parallel(operands)
        or not all(dispatch.holds_its_value(t) and t.dtype == weight.dtype for t in operands)
        or not (x.ndim > 1 and weight.dtype.is_floating_point)
        or any(_torch.guard_or_false(size == 0) for size in x.shape)
        or any(0 in split.cut.sizes for split in layout_of(weight).splits)
        or any(vector.shape != weight.shape[:1] for vector in bias)
    ):
        return _in_steps
    rows = list(range(x.ndim - 1))
    inputs: list[Dims] = [[*rows, "in"], ["out", "in"], ["out"]]
    rule = Rule(inputs[: len(operands)], [[*rows, "out"]], addend=2 if bias else None, product=True)
    layer = _Layer(rule, operands)
    return layer if layer.stays else _in_steps


class _Layer(OnShards):
    """A linear layer whose operands already have the layouts that its product needs."""

    def __init__(self, rule: Rule, operands: Sequence[Any]) -> None:
        super().__init__(F.linear, rule, operands, written=None, is_aten=False)
        self.result_layout = self.solution.outputs[0].summed
        self.mm = backends.gradient_kernel([stored(operand) for operand in operands[:2]])
        (x, weight), of_bias = operands[:2], (*self.solution.inputs[2:], WHOLE)[0]
        meta = (weight if isinstance(weight, Sharded) else x)._meta
        self.gradients = (
            meta.dense(x.shape, self.solution.gradients[0]),
            meta.dense(weight.shape, self.solution.gradients[1], order_of(weight)),
            meta.dense(
                weight.shape[:1], Layout.of(of_bias.splits, self.result_layout.axes - of_bias.axes)
            ),
        )
        self._sums_weights = bool(self.solution.gradients[1].partial)
        self._overlaps = overlap.is_worthwhile(x, self.pg)

    def record(self, args: Args, kwargs: Kwargs) -> Any:
        with _torch.no_torch_function():
            if _torch.any_autocast() or _torch.is_transformed(counting_modes=not self.is_traced):
                return _in_steps(*args)
            x, weight, bias = cast(Args, (*args, None)[:3])
            x = shared_input(x, self.pg) if self.solution.gradients[0].partial else x
            if self._sums_weights:
                weight, bias = (
                    t if t is None else shared_input(t, self.pg) for t in (weight, bias)
                )
            if self._overlaps and _is_trained(x, weight):
                return _in_halves(self, x, weight, bias)
            return _record_node(self, x, weight, bias)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        args = (x, weight) if bias is None else (x, weight, bias)
        result = self.run(args, {}, list(map(stored, args)), {})
        # The kernel may return a view, and a Function's views cannot be written to.
        return result if self.result_layout else result.detach()

    def differentiate(self, grad: Tensor, x: Any, weight: Any, wanted: Sequence[bool]) -> Any:
        """The gradients of the input, the weight and the bias."""
        metas, pg = self.gradients, self.pg
        if torch.is_grad_enabled() or _torch.is_batched(grad):  # these must see the whole tensors
            of_x, of_weight, of_bias = _WholeTensors.differentiate(grad, x, weight, wanted)
            is_plain = of_bias is not None and not self.result_layout
            return of_x, of_weight, full_tensor(of_bias) if is_plain else of_bias
        # A hook on saved tensors may have changed their layouts.
        x = None if x is None else shard_of(x, self.solution.inputs[0], pg)
        weight = None if weight is None else shard_of(weight, metas[1].layout.summed, pg)
        grad = shard_of(grad, self.result_layout, pg)
        is_transposed = metas[1].order == (1, 0)  # its gradient must lie in memory as it does
        if grad.dtype == torch.float16 and any(meta.layout.partial for meta in metas):
            return list(_float16_gradients(self, grad, x, weight, wanted, is_transposed))
        shards = _gradients(self.mm, grad, x, weight, wanted, is_transposed)
        pairs = zip(shards, metas, strict=True)
        return [wrap(one, m) if one is not None and m.layout else one for one, m in pairs]


class _WholeTensors:
    """What `_Layer` does, through the dispatcher: under autocast, and for ZeRO's weights."""

    @staticmethod
    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def differentiate(grad: Tensor, x: Any, weight: Any, wanted: Sequence[bool]) -> Any:
        with _torch.no_torch_function():
            if weight is not None and is_zero_sharded(weight) and not torch.is_grad_enabled():
                weight = unsharded_view(weight, grad.dtype)  # it travels as it did in forward
            x, weight = (one if one is None else one.to(grad.dtype) for one in (x, weight))
            return _gradients(torch.mm, grad, x, weight, wanted)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.layer, wanted = layer, ctx.needs_input_grad
        ctx.save_for_backward(x if wanted[2] else None, weight if wanted[1] else None)
        return layer.multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.layer.differentiate(grad, *ctx.saved_tensors, ctx.needs_input_grad[1:])


class _InputHalf(torch.autograd.Function):
    """The half of `_Node` that backward runs first. It hands its own gradient on, as `link`'s.

    A tensor in a list is no input of a node, so neither half waits for what follows the other.
    """

    @staticmethod
    def forward(ctx: Any, layer: Any, x: Tensor, link: Tensor, weights: list[Any]) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(weights[0])
        return layer.multiply(x, *weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_x, *_ = ctx.layer.differentiate(grad, None, *ctx.saved_tensors, (True, False, False))
        return None, of_x, grad, None


class _WeightsHalf(torch.autograd.Function):
    """The other half. Its result, the link, looks like the layer's and takes no memory."""

    @staticmethod
    def forward(
        ctx: Any, layer: Any, inputs: list[Tensor], weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.layer, (x,) = layer, inputs
        ctx.save_for_backward(x)
        link = torch.empty((), dtype=computing_dtype(x), device=x.device)
        return link.expand(*x.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = False, *ctx.needs_input_grad[2:]
        return None, None, *ctx.layer.differentiate(grad, *ctx.saved_tensors, None, wanted)[1:]


_record_node, _record_input, _record_weights = map(
    _torch.applier, (_Node, _InputHalf, _WeightsHalf)
)


def _is_trained(x: Tensor, weight: Tensor) -> bool:
    return needs_grad(x) and needs_grad(weight) and not _torch.is_transformed()


def _in_halves(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Records the weight's gradient by itself, so that it can hide an all-reduce."""
    overlap.defer((link := _record_weights(layer, [x], weight, bias)).grad_fn)
    return _record_input(layer, x, link, [weight, bias])


def _gradients(
    mm: OpLike,
    grad: Tensor,
    x: Any,
    weight: Any,
    wanted: Sequence[bool],
    is_transposed: bool = False,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Any, Any, Any]:
    rows = grad.reshape(-1, grad.shape[-1])
    of_x = mm(rows, weight).view(*grad.shape[:-1], weight.shape[1]) if wanted[0] else None
    of_weight = None
    if wanted[1]:
        x = x.reshape(-1, x.shape[-1])
        of_weight = mm(x.t(), rows).t() if is_transposed else mm(rows.t(), x)
    return of_x, of_weight, rows.sum(0, dtype=bias_dtype) if wanted[2] else None


def _float16_gradients(
    layer: _Layer,
    grad: Tensor,
    x: Any,
    weight: Any,
    wanted: Sequence[bool],
    is_transposed: bool,
) -> Iterator[Tensor | None]:
    """Sums the ranks' parts at once and in float32, since a part may overflow float16."""
    shards = _gradients(float16.partial_mm, grad, x, weight, wanted, is_transposed, torch.float32)
    for shard, meta in zip(shards, layer.gradients, strict=True):
        part = None if shard is None else assemble(shard, meta.layout, layer.pg, meta.order)
        yield None if part is None else reduce_partial(part).half()


def _in_steps(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """The general case: moves the input to fit the weight, and multiplies by dispatching."""
    if find_weight(weight) is None:
        return dispatch.through_aten(F.linear, (x, weight, bias), {})
    meta = weight._meta
    pg, split = meta.pg, meta.layout.on(TP)
    bias = None if bias is None else shared_input(bias, pg)
    if on_grid(meta) and x.ndim > 1:
        rows = meta.layout.on(ROW)
        if rows is not None and rows.dim == 0:  # cut for a lookup, the other way round
            return finish(meta, lambda: summa_abt(x, weight, pg), bias)
        return finish(meta, lambda: summa_ab(x, weight.t(), pg), bias)
    is_by_rows = split is not None and split.dim == 1
    if is_by_rows:
        x = redistribute(x, with_sequence_cut(Layout.of([split._replace(dim=x.ndim - 1)]), x), pg)
    else:
        x = shared_input(x, pg)
    if is_by_rows and meta.compute.sequence_parallel:  # the bias is added after the sum
        return finish(meta, lambda: F.linear(x, weight), bias)
    is_usual = x.ndim > 1 and not (meta.compute.sequence_parallel or users_rule_aten())
    if is_usual and overlap.is_worthwhile(x, pg) and _is_trained(x, weight):
        return finish(meta, lambda: _in_halves(_WholeTensors, x, weight, bias))
    return finish(meta, lambda: F.linear(x, weight, bias))
