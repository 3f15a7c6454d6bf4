"""One layer's exchange: rows go to their experts, the experts run, and their results come back.

Each of the four all-to-alls, two in forward and two in backward, follows a vote, since data ranks
may take different paths. A rank that is somewhere else *serves*: it joins with no rows of its own.
It keeps nothing afterwards. To serve a backward pass, it is sent the rows again and recomputes.

Tensor ranks hold the same tokens, so each sends only its slice of their features.

The engine averages own gradients. An expert's gradient sums over the tokens of `ep` ranks, and
those of `cp` ranks make up one batch, so its own gradient is that sum times `cp / ep`.
"""

import struct
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.errors import RankError
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import EP, TP
from spectp.tensor import own_experts
from spectp.tensor.autocast import is_autocasting, without_autocast
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.wrapper import layout_of
from spectp.zero.coordinator import ExpertStep, Request, RequestKind
from spectp.zero.engine import Engine
from spectp.zero.experts.conventions import DTYPES, Convention
from spectp.zero.experts.route import Route

_CODES = None, *DTYPES


class _Rows(NamedTuple):
    """What a rank tells the others of its rows. Dtypes are positions in `_CODES`."""

    width: int
    dtype: int
    autocast: int
    needs_gradient: bool
    # These are known in backward.
    result_width: int = 0
    result_dtype: int = 0
    accumulates: bool = True  # as `backward()` does, and `autograd.grad` does not


_ROWS = struct.Struct("=IBB?IB?")


def by_features(width: int, pg: ProcessGroup) -> Layout:
    return WHOLE.split_evenly(TP, 1, width, pg.mesh.tp).effective


def _rows_of(request: Request, votes: list[Request]) -> list[_Rows]:
    asking = (vote for vote in votes if vote.exchange == request.exchange)
    found = [_Rows(*_ROWS.unpack_from(vote.rows)) for vote in asking]
    if len({(rows.width, rows.dtype, rows.autocast) for rows in found}) > 1:
        raise RankError(
            "the data ranks call a layer of experts with tokens of different dtypes or widths. "
            "Use the same autocast on all of them"
        )
    if len(found) < len(votes) and not all(rows.accumulates for rows in found):
        raise RankError(
            "only some data ranks differentiate a layer of experts, and they use autograd.grad, "
            "which cannot return the others' gradients: use backward(), or take one path on all"
        )
    return found


@dataclass
class _Call:
    """What backward needs of one call of the layer."""

    exchange: "Exchange"
    number: int
    route: Route
    rows: _Rows
    order: Tensor  # of the (token, choice) pairs, by expert
    choices: int
    settings: int
    scale: float  # of gradients, while they are among the experts

    def to_experts(self, tokens: Tensor) -> Tensor:
        return self.route.to_experts(tokens.index_select(0, self.order // self.choices))

    def to_tokens(self, rows: Tensor) -> Tensor:
        arrived = self.route.to_tokens(rows)
        pairs = torch.empty_like(arrived).index_copy_(0, self.order, arrived)
        return pairs.unflatten(0, (len(pairs) // self.choices, self.choices))


class _Dispatch(torch.autograd.Function):
    """Forward: a row for each of a token's experts, on that expert's rank. Backward: their sum."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        return call.to_experts(tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        call: _Call = ctx.call
        call.exchange.wait_for_step(ExpertStep.DISPATCH_BACKWARD, call.number)
        return call.to_tokens(grad).sum(1).div_(call.scale), None


class _Combine(torch.autograd.Function):
    """Forward: each token's results, back on its own rank. Backward: the way there.

    It takes the layer's other inputs too, so that its backward runs on all ranks or on none, even
    where no row has met a weight.
    """

    @staticmethod
    def forward(ctx: Any, results: Tensor, call: _Call, tokens: Tensor, *inputs: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(tokens, call.route.counts)
        return call.to_tokens(results).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Activation checkpointing recomputes the layer here, so this must come before the vote.
        (tokens, counts), call = ctx.saved_tensors, ctx.call
        if not counts.cpu().equal(call.route.counts):
            raise RankError(
                "activation checkpointing has routed the tokens otherwise than the forward pass "
                "did: make the router deterministic, and take one path on all data ranks"
            )
        call.exchange.begin_backward(call, tokens)
        sent = grad.flatten(0, 1).index_select(0, call.order).mul_(call.scale)
        return call.route.to_experts(sent), *[None] * (len(ctx.needs_input_grad) - 1)


class Exchange:
    """`serial` and `index` name the layer in votes. `entry` gives its outermost module."""

    def __init__(
        self,
        pg: ProcessGroup,
        serial: int,
        index: int,
        convention: Convention,
        shares: Cut,
        entry: Callable[[], nn.Module],
    ) -> None:
        self._pg, self._convention, self._shares, self._entry = pg, convention, shares, entry
        self._axis, self._engine = pg.axis(EP, Channel.AGREED), Engine.of(pg)
        self._request = Request(RequestKind.EXPERTS, False, serial, layer=index)
        self._calls = 0
        self._engine.coordinator.add_experts(serial, index, self)

    def wait_for_step(
        self, step: ExpertStep, call: int = 0, rows: _Rows | None = None
    ) -> list[_Rows]:
        """Returns once all ranks are about to take `step`, with what those who asked have said."""
        request = self._request._replace(in_backward=_torch.in_backward(), step=step, call=call)
        request = request._replace(rows=_ROWS.pack(*rows)) if rows else request
        votes = self._engine.coordinator.wait_for(request)
        return _rows_of(request, votes) if rows else []

    def __call__(self, module: nn.Module, tokens: Tensor, experts: Tensor, width: int) -> Any:
        """Takes this tensor rank's features of tokens of `width`, and (tokens, k) experts.

        Returns its features of the (tokens, k, result width) results, and that width.
        """
        device, has_gradients = tokens.device.type, torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype(device) if is_autocasting(tokens) else None
        codes = _CODES.index(tokens.dtype), _CODES.index(autocast)
        rows = _Rows(width, *codes, has_gradients and tokens.requires_grad)
        asked = self.wait_for_step(ExpertStep.DISPATCH, rows=rows)
        if has_gradients and not rows.needs_gradient and any(one.needs_gradient for one in asked):
            tokens, rows = tokens.detach().requires_grad_(), rows._replace(needs_gradient=True)
        return self._forward(module, tokens, experts, rows)

    def _forward(self, module: nn.Module, tokens: Tensor, experts: Tensor, rows: _Rows) -> Any:
        pairs, settings = experts.flatten().long(), _settings_of(module)
        route = Route.agree(pairs, self._shares, settings, self._axis)
        self._calls = (self._calls + 1) % 2**32
        trained, mesh = _trained(module), self._pg.mesh
        scale, order = mesh.cp * _divisor(trained, mesh.ep) / mesh.ep, pairs.argsort(stable=True)
        call = _Call(self, self._calls, route, rows, order, experts.shape[1], settings, scale)
        arrived = _Dispatch.apply(tokens, call)
        results, width = self._compute(module, arrived, route, rows.width)
        call.rows = rows._replace(result_width=width, result_dtype=_CODES.index(results.dtype))
        self.wait_for_step(ExpertStep.COMBINE)
        with _torch.no_torch_function():
            return _Combine.apply(results, call, tokens.detach(), arrived, *trained), width

    def _compute(self, module: nn.Module, arrived: Tensor, route: Route, width: int) -> Any:
        pg, experts = self._pg, route.experts_of_arrivals(arrived.device)
        rows = full_tensor(from_shard(arrived, by_features(width, pg), pg))
        if not len(rows):  # Many modules fail on no rows, and this one must stay in the graph.
            experts = torch.tensor(route.own or [0], device="cpu").to(rows.device)
            rows = torch.cat([rows, rows.new_zeros(len(experts), width)])
        divisor = _divisor(_trained(module), pg.mesh.ep)
        run, arguments = self._convention.run, (module.forward, rows, experts, route.own)
        results = own_experts.compute(run, *arguments, divisor=divisor)
        features = to_shard(results, by_features(results.shape[1], pg), pg)
        return features if len(arrived) else features[:0], results.shape[1]

    def begin_backward(self, call: _Call, tokens: Tensor) -> None:
        self._engine.await_end_of_backward()
        rows = call.rows._replace(accumulates=_torch.runs_whole_graph())
        asked = self.wait_for_step(ExpertStep.COMBINE_BACKWARD, call.number, rows)
        if len(asked) < self._pg.mesh.degree(self._pg.mesh.data_axes.reduce):
            Route.recall(call.route, self._shares, call.settings, self._axis)
            call.to_experts(tokens)

    def serve(self, request: Request, votes: list[Request]) -> None:
        """Takes part in the exchange that `request` begins, with no rows of this rank's own."""
        module, asked = self._entry(), _rows_of(request, votes)
        rows, device = asked[0], next(module.parameters()).device
        with torch.inference_mode(False), _autocast(device, rows), torch.no_grad():
            if request.step == ExpertStep.COMBINE_BACKWARD:
                return self._serve_backward(module, request.call, rows, device)
            tokens = self._zeros(0, rows.width, rows.dtype, device)
            self._forward(module, tokens, tokens.new_zeros(0, 1, dtype=torch.int64), rows)

    def _zeros(self, count: int, width: int, dtype: int, device: torch.device) -> Tensor:
        pg = self._pg
        shape = by_features(width, pg).local_shape((count, width), pg.mesh, pg.rank())
        return torch.zeros(shape, dtype=_CODES[dtype], device=device)

    def _serve_backward(
        self, module: nn.Module, number: int, rows: _Rows, device: torch.device
    ) -> None:
        """Zeros stand for any rows that this rank sent in that call, and for their gradients."""
        route = Route.recall(None, self._shares, _settings_of(module), self._axis)
        kinds = (rows.width, rows.dtype), (rows.result_width, rows.result_dtype)
        arrived, grad = (route.to_experts(self._zeros(route.rows_sent, *k, device)) for k in kinds)
        # This rank may be inside a checkpointed region, whose hooks must not see these tensors.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            arrived.requires_grad_(rows.needs_gradient)
            results = self._compute(module, arrived, route, rows.width)[0]
        if results.requires_grad:
            with without_autocast(grad):
                results.backward(grad)
        if rows.needs_gradient:
            self.wait_for_step(ExpertStep.DISPATCH_BACKWARD, number)
            route.to_tokens(torch.zeros_like(arrived) if arrived.grad is None else arrived.grad)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _autocast(device: torch.device, rows: _Rows) -> AbstractContextManager[object]:
    return torch.autocast(device.type, _CODES[rows.autocast], enabled=bool(rows.autocast))


def _trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in _torch.all_parameters(module) if parameter.requires_grad]


def _divisor(trained: list[Tensor], ranks: int) -> int:
    """Dividing the rows' gradients by `ep` is cheaper than dividing the weights'. But that would
    also reach a parameter that all ranks have, such as an adapter, whose sum is its own gradient.
    """
    return 1 if all(layout_of(parameter).on(EP) for parameter in trained) else ranks


def _settings_of(module: nn.Module) -> int:
    """A checksum of the switches that could change what `module` computes."""
    switches = [
        (name, value)
        for name, value in vars(module).items()
        if name != "training" and _is_switch(value)
    ]
    return zlib.crc32(repr((type(module).__name__, switches)).encode())


def _is_switch(value: object) -> bool:
    return all(map(_is_switch, value)) if type(value) is list else type(value) in (bool, str)
