"""A recipe is an op worked out for one key: how its inputs move, what runs, and what comes out.

Eager mode keeps recipes and runs them again. The compiler runs the same code once, on its
fake tensors, and its graph is left with the ops on the shards and the collectives.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.collectives import all_reduce_over
from spectp.spec.layout import Layout
from spectp.tensor import backends, float16, unshard
from spectp.tensor.arguments import (
    Args,
    Kwargs,
    OpLike,
    map_tensors,
    tensor_arguments,
    with_tensors,
)
from spectp.tensor.autocast import computing_dtype, without_autocast
from spectp.tensor.bare_shards import from_shard, to_shards
from spectp.tensor.boundaries import reduce_partial
from spectp.tensor.data_operands import optimizer_steps
from spectp.tensor.fallback import gathering_for
from spectp.tensor.meta import Meta, in_order
from spectp.tensor.redistribute import shard_of
from spectp.tensor.rules import Rule
from spectp.tensor.shared_input import shared_shard
from spectp.tensor.solver import solve
from spectp.tensor.whole_matrices import whole_operands
from spectp.tensor.wrapper import Sharded, layout_of, link_view, meta_for, stored, wrap


class Recipe:
    """The base recipe is a decomposition: it calls other ops on the whole tensors."""

    def __init__(self, function: OpLike) -> None:
        self.function = function

    def run(self, args: Args, kwargs: Kwargs, shards: list[Tensor], named: Kwargs) -> Any:
        """Outside autograd. `shards` and `named` are the arguments with shards for wrappers."""
        return self.record(args, kwargs)

    def record(self, args: Args, kwargs: Kwargs) -> Any:
        """Above autograd, with gradients, autocast or a dispatch mode."""
        with _torch.no_torch_function():
            return self.function(*args, **kwargs)


# While set, ops leave their sums partial, for a caller that reduces them its own way.
KEEP_PARTIALS = ContextVar("keep_partials", default=False)


def _keeps_partials() -> bool:
    # In backward, partial gradients add up on their way to a boundary, which reduces them once.
    return KEEP_PARTIALS.get() or (_torch.in_backward() and not torch.is_grad_enabled())


def _has_no_share(shard_shape: Sequence[int], tensor: Tensor) -> bool:
    """Whether a split leaves this rank nothing of a dim that is not empty."""
    sizes = zip(shard_shape, tensor.shape, strict=True)
    return any(_torch.guard_or_false(own == 0) and whole > 0 for own, whole in sizes)


class OnShards(Recipe):
    """Brings the inputs to the layouts that solve a Rule, and calls the op on the shards.

    `written` is the position among `tensors` of the one that the op writes to. `is_aten` is true
    below autograd, where only `run` is called.
    """

    def __init__(
        self, op: OpLike, rule: Rule, tensors: Sequence[Any], written: int | None, is_aten: bool
    ) -> None:
        metas = [tensor._meta for tensor in tensors if isinstance(tensor, Sharded)]
        self.op, self.rule, self.written, self.is_aten = op, rule, written, is_aten
        self.pg, self.is_traced = metas[0].pg, metas[0].is_traced
        if not is_aten:
            tensors = [
                unshard.unsharded_view(t) if unshard.is_zero_sharded(t) else t for t in tensors
            ]
        self.solution = solution = solve(rule, tensors, written, self.pg)

        # For each input, the layout that it must move to, or None if it has that already.
        pairs = list(zip(tensors, solution.inputs, strict=True))
        self.moves = [None if layout_of(t) == layout else layout for t, layout in pairs]
        self.stays = self.moves.count(None) == len(pairs)
        self._gathers = any(layout_of(t).splits not in ((), new.splits) for t, new in pairs)
        self._may_gather = rule.product and written is None and not self.is_traced
        shapes = [layout.local_shape(t.shape, self.pg.mesh, self.pg.rank()) for t, layout in pairs]
        self.is_idle = not is_aten and any(map(_has_no_share, shapes, tensors))

        # Optimizers multiply in half precision (Muon), and must round once, as one process does.
        is_half = all(t.dtype in (torch.float16, torch.bfloat16) for t in tensors)
        is_product = is_aten and rule.product and not any(meta.compute for meta in metas)
        self._widens = is_half and is_product and bool(solution.summed)
        self._sums_products = rule.product and bool(solution.summed) and written is None
        self._may_overflow = self._sums_products and all(t.dtype == torch.float16 for t in tensors)
        self._is_direct = self.stays and solution.adds and not (self._widens or self._may_overflow)

        # Autocast's copy of a weight keeps the weight's ComputeSpec.
        self._compute = metas[0].compute if op is torch.ops.aten._to_copy.default else None
        batch_sizes = (m.samples for m in metas if not _torch.guard_or_false(m.samples == 1))
        self._samples = next(batch_sizes, 1)
        # For each result, reduced or not: its shard's dtype, shape and strides, and its Meta.
        self._results: dict[tuple[int, bool], tuple[object, Meta]] = {}
        # Most ops move nothing and sum nothing. From their second call on, `run` finds their only
        # entry of `_results` here, and skips all other checks.
        self._usual: tuple[object, Meta] | None = None

        # The backends have kernels only for the CPU, and would take an offloaded shard for theirs.
        shards = [stored(t) for t in tensors if self.stays and not metas[0].is_on_device]
        shape = self._shard_shape(shapes)
        self.function = _torch.quickest_call(rule.local or backends.kernel_for(op, shards, shape))

    def _shard_shape(self, shapes: list[tuple[int, ...]]) -> list[int] | None:
        if self.is_traced or not self.solution.outputs[0].splits:
            return None
        pairs = zip(self.rule.inputs, shapes, strict=True)
        sizes = {factor: size for pair in pairs for factor, size in zip(*pair, strict=True)}
        return [1 if factor is None else sizes.get(factor, 1) for factor in self.rule.outputs[0]]

    def run(self, args: Args, kwargs: Kwargs, shards: Any, named: Kwargs) -> Any:
        """Runs the op outside autograd: moves the inputs, calls the kernel, wraps the results."""
        if self._usual is not None and not (self._may_gather and optimizer_steps.frames):
            local, (seen, meta) = self.function(*shards, **named), self._usual
            is_as_before = seen == (local.dtype, local.shape, local.stride())
            return wrap(local, meta) if is_as_before else self._finish(local)
        is_stepping = self._may_gather and optimizer_steps.frames and optimizer_steps
        if is_stepping and (whole := whole_operands(tensor_arguments(args, kwargs))):
            args, kwargs = with_tensors(args, kwargs, whole)
            return self.op(*args, **kwargs)
        if not self._is_direct:
            moved = self._moved(tensor_arguments(args, kwargs))
            if self._may_overflow or (self._widens and not _keeps_partials()):
                return self._summed_in_float32(args, kwargs, moved)
            shards, named = with_tensors(args, kwargs, moved)
        if self.written is not None:
            target = tensor_arguments(args, kwargs)[self.written] if self.written else args[0]
            with _torch.tracking_versions():
                self.function(*shards, **named)
            if not self.is_aten:
                link_view(target)
                torch.autograd.graph.increment_version(target)
            return target
        result = self.function(*shards, **named)
        if isinstance(result, Tensor):
            result = self._finish(result)
            if self._is_direct and not self.solution.summed:
                self._usual = self._results.get((0, False))
            return result
        return tuple(None if out is None else self._finish(out, i) for i, out in enumerate(result))

    def _summed_in_float32(self, args: Args, kwargs: Kwargs, moved: list[Tensor]) -> Tensor:
        operands = [shard.float() for shard in moved] if self._widens else moved
        args, kwargs = with_tensors(args, kwargs, operands)
        with _torch.no_torch_function():
            if self._widens:
                local = self.op(*args, **kwargs)
            else:
                op = self.rule.local or self.op
                local = float16.partial_product(op, self.function, args, kwargs)
            return self._finish(local, may_stay_partial=False).to(moved[0].dtype)

    def _noting_gathers(self, args: Args, kwargs: Kwargs) -> AbstractContextManager[None]:
        if not self._gathers or self.rule.product:
            return nullcontext()
        pairs = zip(tensor_arguments(args, kwargs), self.moves, strict=True)
        return gathering_for(self.op, (tensor for tensor, move in pairs if move is not None))

    def _moved(self, tensors: list[Tensor]) -> list[Tensor]:
        """This rank's shard of each input, under the layout that the solution asks for."""
        rule, shards = self.rule, []
        with self._noting_gathers(tuple(tensors), {}):
            for tensor, move in zip(tensors, self.moves, strict=True):
                if move is None:
                    shards.append(stored(tensor))
                elif rule.product and isinstance(tensor, Sharded):
                    shards.append(shared_shard(tensor, move, self.pg))
                else:
                    shards.append(shard_of(tensor, move, self.pg))
        if rule.addend is not None and not self.solution.adds:
            shards[rule.addend] = torch.zeros_like(shards[rule.addend])
        return shards

    def _finish(self, local: Tensor, index: int = 0, may_stay_partial: bool = True) -> Tensor:
        """Reduces a result that is a partial sum, unless it may stay one, and wraps it."""
        axes, reduce = self.solution.summed, self.rule.reduce
        reduced = bool(axes) and not (
            may_stay_partial and self.is_aten and reduce == "sum" and _keeps_partials()
        )
        if reduced:
            local = all_reduce_over(local, self.pg, axes, reduce)
            if len(axes) == len(self.solution.outputs[index].axes):
                return local
        seen, meta = self._results.get((index, reduced), (None, None))
        if meta is not None and seen == (local.dtype, local.shape, local.stride()):
            return wrap(local, meta)
        layout = self.solution.outputs[index]
        layout = layout.without(*axes) if reduced else layout
        if not layout:
            return local
        local = in_order(local, self.rule.order)
        meta = meta_for(local, layout, self.pg, self.rule.order, self._compute)
        meta = meta.replace(samples=self._samples) if local.ndim == 2 else meta
        if not self.is_traced:
            self._results[index, reduced] = (local.dtype, local.shape, local.stride()), meta
        return wrap(local, meta)

    def record(self, args: Args, kwargs: Kwargs) -> Any:
        """Runs the op under autograd, on bare shards, so that its backward runs on them too."""
        rule, solution, pg = self.rule, self.solution, self.pg
        with self._noting_gathers(args, kwargs):
            shards = to_shards(tensor_arguments(args, kwargs), solution.gradients, pg)
        if rule.addend is not None and not solution.adds:
            addend = shards[rule.addend]
            shards[rule.addend] = torch.where(addend.new_zeros((), dtype=torch.bool), addend, 0)
        if self._sums_products and len(rule.outputs) == 1 and float16.is_float16_product(shards):
            shards = [s.half().float() if s.is_floating_point() else s for s in shards]
            with without_autocast(shards[0]):
                local = self._call(rule.local or self.op, args, kwargs, shards)
            return reduce_partial(from_shard(local, solution.outputs[0], pg, rule.order)).half()
        result = self._call(self.function, args, kwargs, shards)
        if isinstance(result, Tensor):
            result = from_shard(result, solution.outputs[0], pg, rule.order)
            return result if KEEP_PARTIALS.get() else reduce_partial(result)
        outputs = zip(result, solution.outputs, strict=True)
        return tuple(
            reduce_partial(from_shard(out, layout, pg, rule.order)) for out, layout in outputs
        )

    def _call(self, function: OpLike, args: Args, kwargs: Kwargs, shards: list[Tensor]) -> Any:
        if self.is_idle:
            return self._idle(args, kwargs, shards)
        args, kwargs = with_tensors(args, kwargs, shards)
        return function(*args, **kwargs)

    def _idle(self, args: Args, kwargs: Kwargs, shards: list[Tensor]) -> Any:
        """The result on a rank with no share of the work, where many kernels would fail.

        It depends on every input, because this rank must still join the collectives of backward.
        """
        dtype = computing_dtype(next((s for s in shards if s.is_floating_point()), shards[0]))

        def placeholder(tensor: Tensor) -> Tensor:
            kind = dtype if tensor.is_floating_point() else tensor.dtype
            return torch.empty(tensor.shape, dtype=kind, device="meta")

        with _torch.shapes_only(shards[0], [[*t.shape] for t in tensor_arguments(args, kwargs)]):
            args, kwargs = map_tensors(placeholder, args, kwargs)
            shapes = (self.rule.local or self.op)(*args, **kwargs)
        zero = sum(shard.flatten()[:0].sum() for shard in shards if shard.requires_grad)

        def zeros(like: Tensor, layout: Layout) -> Tensor:
            shape = layout.local_shape(like.shape, self.pg.mesh, self.pg.rank())
            return (shards[0].new_zeros(shape, dtype=like.dtype) + zero).to(like.dtype)

        if isinstance(shapes, Tensor):
            return zeros(shapes, self.solution.outputs[0])
        return tuple(map(zeros, shapes, self.solution.outputs))


class Views(Recipe):
    """A view op that every rank can apply to its own shard."""

    def __init__(self, op: OpLike, metas: list[Meta], local: OpLike | None) -> None:
        self.function, self._metas, self._local = op, metas, local or _torch.quickest_call(op)

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], named: Kwargs) -> Any:
        with _torch.tracking_versions():
            local = self._local(*shards, **named)
        if isinstance(local, Tensor):
            return wrap(local, self._metas[0])
        return list(map(wrap, local, self._metas))


class ViewShortcut(Views):
    """A view op that runs above autograd. If it has no Metas, the op returns its argument."""

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], named: Kwargs) -> Any:
        """Makes the view without telling torch. `link_view` does that later, if it is needed."""
        base, metas = args[0], self._metas
        if not metas:
            return base
        # The view must require gradients too, so autograd has to see the op.
        if _torch.requires_grad(base):
            return self.record(args, kwargs)
        local = self._local(*shards, **named)
        viewed = base if base._viewed is None else base._viewed
        if isinstance(local, Tensor):
            view = wrap(local, metas[0])
            view._viewed = viewed
            return view
        for view in (views := tuple(map(wrap, local, metas))):
            view._viewed = viewed
        return views
