"""ZeRO stage 1.

The inner optimizer steps *shadows*: parameters split on the data axis whose shards are slices of
the real ones. Its state is therefore split too, evenly, and since a sharded tensor is the whole
tensor, optimizers that look at whole matrices take their usual step.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.comm.buckets import BUCKET_ELEMENTS, buckets
from spectp.comm.pieces import take
from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import full_tensor, local_tensor, redistribute
from spectp.tensor.classes import ShardedTensor, SpecParameter
from spectp.tensor.placement import install
from spectp.tensor.unshard import is_zero_sharded
from spectp.tensor.wrapper import assemble, layout_of, order_of, stored
from spectp.zero.gradients import Policy
from spectp.zero.late_parameters import give_first_values
from spectp.zero.partition import Share, data_group, share_of, start_gather
from spectp.zero.reducer import reducer_for
from spectp.zero.steps import has_found_averaged, watch_optimizers


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class ShardedOptimizer(torch.optim.Optimizer):
    """`optim(params, **defaults)`, with its state shared out over the data ranks.

    From now on, backward averages these parameters' gradients over the data ranks.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optim: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        pg: ProcessGroup | None = None,
        **defaults: Any,
    ) -> None:
        if isinstance(optim, torch.optim.Optimizer) or not callable(optim):
            raise ShardError(
                "optim must be an optimizer class, such as torch.optim.AdamW, not an instance"
            )
        self._shadows: dict[Tensor, tuple[Tensor, Share | None]] = {}
        self._consolidated: dict[str, Any] | None = None
        super().__init__(params, defaults)
        self.pg = data_group(self._parameters(), pg)
        self.optim = optim([self._shadow_group(group) for group in self.param_groups], **defaults)
        self.defaults = self.optim.defaults
        self._read_back()
        self.refresh_trainable()
        watch_optimizers()

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _shadow_group(self, group: dict[str, Any]) -> dict[str, Any]:
        for parameter in group["params"]:
            if isinstance(parameter, DeferredTensor):
                raise ShardError(
                    "the model is lazy: call init_module before making a ShardedOptimizer"
                )
            is_whole = self.pg.mesh.dp > 1 and not is_zero_sharded(parameter)
            share = share_of(parameter, self.pg) if is_whole else None
            self._shadows[parameter] = (parameter if share is None else SpecParameter()), share
            self._point_shadow(parameter)
        return _settings(group) | {"params": [self._shadows[p][0] for p in group["params"]]}

    def _point_shadow(self, parameter: Tensor) -> None:
        """Done for every step, since casts and moves give a parameter new storage."""
        shadow, share = self._shadows[parameter]
        if share is None:
            return
        if shadow.shape != parameter.shape and (share := share_of(parameter, self.pg) or share):
            self._shadows[parameter] = shadow, share
        rank, order, grad = self.pg.dp_local_rank(), order_of(parameter), parameter.grad
        piece = take(local_tensor(parameter).detach(), share.dim, share.cut, rank)
        old = local_tensor(shadow)
        if not piece.numel() or old.dtype != piece.dtype or not old.is_set_to(piece):
            install(shadow, piece, self.pg, share.layout, None, order)
        if grad is not None and not is_zero_sharded(grad) and not grad.is_sparse:
            piece = take(local_tensor(grad), share.dim, share.cut, rank)
            grad = assemble(piece, share.layout, self.pg, order)
        shadow.grad = grad

    def _write_settings(self) -> None:
        for group, inner in zip(self.param_groups, self.optim.param_groups, strict=True):
            inner.update(_settings(group))

    def _read_back(self) -> None:
        for group, inner in zip(self.param_groups, self.optim.param_groups, strict=True):
            group.update(_settings(inner))
        for parameter, (shadow, _) in self._shadows.items():
            if shadow in self.optim.state:
                self.state[parameter] = self.optim.state[shadow]

    def _publish(self, parameters: Iterable[Tensor], is_agreed: bool = False) -> None:
        """Every rank sends the slices that it updated to the others, two buckets at a time."""

        def land(bucket: list[Tensor], wholes: Callable[[], list[Tensor]]) -> None:
            for parameter, whole in zip(bucket, wholes(), strict=True):
                local_tensor(parameter).copy_(whole)
            torch.autograd.graph.increment_version(bucket)

        axis, flights = self.pg.axis(DP, Channel.AGREED if is_agreed else None), deque[Any]()
        split = (parameter for parameter in parameters if self._shadows[parameter][1] is not None)
        for bucket in buckets(split, lambda parameter: parameter, BUCKET_ELEMENTS // 8):
            shadows, shares = zip(*(self._shadows[parameter] for parameter in bucket), strict=True)
            pieces = list(map(local_tensor, shadows))
            flights.append((bucket, start_gather(pieces, shares, axis, "updates")))
            if len(flights) > axis.transport(pieces[0]).asynchronous:
                land(*flights.popleft())
        for flight in flights:
            land(*flight)

    def _take_gradients(self, is_agreed: bool = False) -> None:
        reducer_for(self.pg).settle(self._parameters(), is_agreed)
        for parameter in self._parameters():
            self._point_shadow(parameter)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._take_gradients(is_agreed)
            return loss

        def reevaluate() -> Tensor:
            """For line searches, which must see one loss on all ranks."""
            with torch.no_grad():
                self._publish(self._parameters())
                loss = torch.as_tensor(evaluate()).detach()
                return self.pg.axis(DP).all_reduce(loss) / self.pg.dp_world_size()

        self._consolidated, is_agreed = None, closure is None and has_found_averaged(self)
        self._write_settings()
        asks = inspect.signature(self.optim.step).parameters.get("closure")
        if closure is not None and asks is not None and asks.default is asks.empty:
            self._take_gradients()
            loss = self.optim.step(reevaluate)  # type: ignore[arg-type]
        else:
            loss = evaluate()
            self.optim.step()
        self._finish((p for p in self._parameters() if p.grad is not None), is_agreed)
        return loss

    def _finish(self, updated: Iterable[Tensor], is_agreed: bool = False) -> None:
        self._publish(updated, is_agreed)
        for shadow, share in self._shadows.values():
            if share is not None:
                shadow.grad = None
        self._read_back()

    def holds_any(self, parameters: Iterable[Tensor]) -> bool:
        return any(parameter in self._shadows for parameter in parameters)

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's own, such as a schedule-free one's `train` and `eval`."""
        if name.startswith("_") or "optim" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self.optim, name)
        return partial(self._call_inner, found) if inspect.ismethod(found) else found

    def _call_inner(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A collective if `method` writes to the parameters."""

        def versions() -> list[int]:
            return [_torch.version(stored(self._shadows[p][0])) for p in self._parameters()]

        with torch.no_grad():
            self._write_settings()
            for parameter in self._parameters():
                self._point_shadow(parameter)
        before, result = versions(), method(*args, **kwargs)
        rows = zip(self._parameters(), before, versions(), strict=True)
        with torch.no_grad():
            self._finish([parameter for parameter, old, new in rows if old != new])
        return result

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "optim"):
            give_first_values(self.param_groups[-1]["params"], self.pg)
            self.optim.add_param_group(self._shadow_group(self.param_groups[-1]))
            self.refresh_trainable()

    def refresh_trainable(self) -> None:
        """Frozen parameters have their share too, so thawing one is safe with or without this."""
        reducer_for(self.pg).manage(self._parameters(), Policy(), take_over=False)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips the averaged gradients by their total norm, which it returns."""
        reducer_for(self.pg).settle(self._parameters())
        return nn.utils.clip_grad_norm_(list(self._parameters()), max_norm, norm_type)

    def state_layout(self, parameter: Tensor) -> Layout:
        return layout_of(self._shadows[parameter][0])

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """A collective: `state_dict` is whole on `recipient_rank` (-1: all) until the next step."""
        if not -1 <= recipient_rank < self.pg.world_size():
            raise ShardError(f"recipient_rank must be -1 or below {self.pg.world_size()}")
        receives = recipient_rank in (-1, self.pg.rank())

        def whole(tensor: Tensor) -> Tensor | None:
            value = full_tensor(tensor)
            return value.to("cpu", copy=True) if receives else None

        state = _torch.tree_map_only(Tensor, whole, self.sharded_state_dict())
        self._consolidated = state if receives else None

    def sharded_state_dict(self) -> dict[str, Any]:
        return super().state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Never communicates: its tensors are sharded, unless they were consolidated."""
        present = self.sharded_state_dict()
        return present | {"state": self._consolidated["state"]} if self._consolidated else present

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or that of a stock optimizer over the same parameters."""
        parameters = list(self._parameters())
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        owners = dict(zip(saved, parameters, strict=False))

        def split_evenly(index: int, value: Any) -> Any:
            if not isinstance(value, Tensor) or index not in owners:
                return value
            layout = self.state_layout(owners[index]).lined_up(owners[index].shape, value.shape)
            return (
                redistribute(value, layout, self.pg)
                if layout or isinstance(value, ShardedTensor)
                else value.clone()
            )

        with torch.no_grad():
            state = {
                i: {k: split_evenly(i, v) for k, v in one.items()}
                for i, one in state_dict["state"].items()
            }
            for parameter in parameters:
                self._point_shadow(parameter)
            self.optim.load_state_dict({"state": state, "param_groups": state_dict["param_groups"]})
        self._consolidated = None
        self.state.clear()
        self._read_back()


def shard_in_place(optimizer: Any, pg: ProcessGroup) -> None:
    """Turns `optimizer` into a ShardedOptimizer around its former self. State and hooks stay."""
    saved = optimizer.state_dict() if optimizer.state else None
    inner, hooks = _torch.hollow_out(optimizer)

    def with_shadows(groups: list[dict[str, Any]]) -> Any:
        for own, group in zip(inner.param_groups, groups, strict=True):
            own["params"][:] = group["params"]  # some optimizers keep that very list
        inner.state.clear()
        return inner

    optimizer.__class__ = ShardedOptimizer
    groups = [group | {"params": list(group["params"])} for group in inner.param_groups]
    ShardedOptimizer.__init__(optimizer, groups, with_shadows, pg)
    vars(optimizer).update(hooks)
    if saved is not None:
        optimizer.load_state_dict(saved)
