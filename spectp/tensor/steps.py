"""Steps: an op's layouts worked out once, and then applied to every call of the same signature."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import Layout
from spectp.spec.specs import ComputeSpec
from spectp.tensor import large_results
from spectp.tensor.arguments import Args, Kwargs, with_tensors
from spectp.tensor.classes import ShardedTensor, wrap
from spectp.tensor.fallback import gathering_for
from spectp.tensor.meta import Meta, in_order
from spectp.tensor.redistribute import all_reduce_over, layout_of, meta_for, shard_of
from spectp.tensor.rules import Solution

_local = threading.local()


@contextmanager
def keeping_partials() -> Iterator[None]:
    """Ops inside leave their sums partial, for a caller that reduces them its own way."""
    _local.keep = True
    try:
        yield
    finally:
        _local.keep = False


def _keeps_partials() -> bool:
    # In backward, partial gradients add up on their way to a boundary, which reduces them once.
    return getattr(_local, "keep", False) or (_torch.in_backward() and not torch.is_grad_enabled())


class _LastGather:
    """The last operand that a product gathered, since q, k and v all ask for the same one."""

    def __init__(self) -> None:
        self.forget()

    def forget(self, *_: Any) -> None:
        self._entry: tuple[Any, ...] | None = None

    def note_write(self, tensor: torch.Tensor) -> None:
        """Writes through `.data` bump no version, so they are told apart by their memory."""
        local = vars(tensor).get("_local")
        if self._entry and (local is None or _torch.storage_id(local) == self._entry[3]):
            self.forget()

    def shard(self, tensor: ShardedTensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
        with _torch.no_torch_function():
            base = _torch.view_base(tensor)
            if tensor.is_inference() or base.is_leaf or base.numel() != tensor.numel():
                return shard_of(tensor, layout, pg)
            key = (tensor._meta, layout, _torch.version(tensor))
        entry = self._entry
        if entry is None or entry[0]() is not base or entry[1] != key:
            memory = _torch.storage_id(tensor._local)
            entry = weakref.ref(base, self.forget), key, shard_of(tensor, layout, pg), memory
            self._entry = entry
        return entry[2]


last_gather = _LastGather()


def _with_shards(values: Iterable[Any]) -> Any:
    return [
        _with_shards(value) if type(value) in (list, tuple) else getattr(value, "_local", value)
        for value in values
    ]


class RuleStep:
    """Brings the inputs to the solution's layouts, runs the op on the shards, wraps the results."""

    def __init__(
        self,
        solution: Solution,
        tensors: Sequence[torch.Tensor],
        pg: ProcessGroup,
        written: int | None = None,
        compute: ComputeSpec | None = None,
    ) -> None:
        self.solution, self.pg, self.written, self.compute = solution, pg, written, compute
        wanted = zip(tensors, solution.inputs, strict=True)
        self.moves = [None if layout_of(t) == layout else layout for t, layout in wanted]
        self.communicates = any(
            move is not None and layout_of(t) for t, move in zip(tensors, self.moves, strict=True)
        )
        # Optimizers multiply in half precision (Muon), and must round once, as one process does.
        has_weight = any(isinstance(t, ShardedTensor) and t._meta.compute for t in tensors)
        is_half = all(t.dtype in (torch.float16, torch.bfloat16) for t in tensors)
        self.widens = bool(solution.summed) and solution.rule.product and is_half and not has_weight
        is_direct = not any(move is not None for move in self.moves) and not self.widens
        self._is_direct = is_direct and solution.adds
        self._metas: dict[tuple[Any, ...], Meta] = {}
        self.large_op: Callable[..., torch.Tensor] | None = None

    def shards(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        rule, shards = self.solution.rule, []
        for tensor, move in zip(tensors, self.moves):  # noqa: B905
            if move is None:
                shards.append(tensor._local if isinstance(tensor, ShardedTensor) else tensor)
            elif rule.product and isinstance(tensor, ShardedTensor):
                shards.append(last_gather.shard(tensor, move, self.pg))
            else:
                shards.append(shard_of(tensor, move, self.pg))
        if rule.addend is not None and not self.solution.adds:
            shards[rule.addend] = torch.zeros_like(shards[rule.addend])
        return shards

    def __call__(self, op: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        if self._is_direct:
            args = _with_shards(args)
            kwargs = kwargs and dict(zip(kwargs, _with_shards(kwargs.values()), strict=True))
        else:
            is_fallback = self.communicates and not self.solution.rule.product
            with gathering_for(op) if is_fallback else nullcontext():
                shards = self.shards(tensors)
            if self.widens and not _keeps_partials():
                args, kwargs = with_tensors(args, kwargs, [shard.float() for shard in shards])
                with _torch.no_torch_function():
                    return self.finish(op(*args, **kwargs)).to(shards[0].dtype)
            args, kwargs = with_tensors(args, kwargs, shards)
        op = self.solution.rule.local or op
        if self.written is not None:
            with _torch.tracking_versions():
                op(*args, **kwargs)
            return tensors[self.written]
        if self.large_op is not None:
            return self.finish(self.large_op(*args, **kwargs))
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            if not self._metas and self.solution.outputs[0].splits:
                self.large_op = large_results.repeater(op, tensors, result)
            return self.finish(result)
        return tuple(None if out is None else self.finish(out, i) for i, out in enumerate(result))

    def finish(self, local: torch.Tensor, index: int = 0) -> torch.Tensor:
        solution = self.solution
        layout, rule = solution.outputs[index], solution.rule
        reduced = bool(solution.summed) and not (rule.reduce == "sum" and _keeps_partials())
        if reduced:
            local = all_reduce_over(local, solution.summed, self.pg, rule.reduce)
            layout = layout.without(*solution.summed)
        key = (index, reduced, local.shape, local.stride(), local.dtype, local.device)
        meta = self._metas.get(key)
        if meta is None:
            if not layout:
                return local
            ordered = in_order(local, rule.order)
            meta = meta_for(ordered, layout, self.pg, rule.order, self.compute)
            if ordered is local and len(self._metas) < 8:
                self._metas[key] = meta
            local = ordered
        return wrap(local, meta)


class ViewStep:
    """A view op that every rank can apply to its own shard."""

    def __init__(self, views: Sequence[tuple[Callable[..., Any], Meta]], single: bool) -> None:
        self.views, self.single = views, single

    def __call__(self, op: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        with _torch.tracking_versions():
            if self.single:
                view, meta = self.views[0]
                return wrap(view(args[0]._local), meta)
            return [wrap(view(args[0]._local), meta) for view, meta in self.views]
