"""Takes over the calls of a module of experts, and of any adapter that is later put around it.

The module keeps its class and its hooks. It gets a `forward` attribute of its own, because the rows
that it computes on are not those that it is called with.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from spectp import _torch
from spectp.comm.agreement import serial_of_copy
from spectp.comm.process_group import ProcessGroup
from spectp.errors import warn_once
from spectp.planner.exploring import build_of
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import CP, EP
from spectp.tensor import own_experts
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import redistribute
from spectp.tensor.placement import Placements, placement
from spectp.tensor.wrapper import layout_of
from spectp.zero.experts.conventions import Convention, Routing, weighted_sum
from spectp.zero.experts.exchange import Exchange, by_features
from spectp.zero.experts.finding import Experts, is_wrapper_of_experts


class _Layer:
    """It keeps no module alive. `holder` has the outermost one among its children, or is that."""

    def __init__(
        self,
        holder: nn.Module,
        pg: ProcessGroup,
        serial: int,
        index: int,
        convention: Convention,
        width: int,
        shares: Cut,
    ) -> None:
        self.pg, self.convention, self.width, self.shares = pg, convention, width, shares
        self._holder, self._copies = weakref.ref(holder), 0
        self._serial, self._index = serial, index
        entry = weakref.WeakMethod(self._entry)
        self._exchange = Exchange(pg, serial, index, convention, shares, lambda: entry()())  # type: ignore[misc]
        self.tried: dict[object, bool] = {}  # whether each build of wrapper has passed its trial

    def _entry(self) -> nn.Module:
        holder = self._holder()
        assert holder is not None
        return next(module for module in holder.modules() if _layer_of(module) is self)

    def copy_for(self, module: nn.Module, memo: dict[int, Any]) -> "_Layer":
        if id(self) not in memo:
            self._copies += 1
            serial = serial_of_copy(self._serial, self._copies)
            rest = self._index, self.convention, self.width, self.shares
            memo[id(self)] = _Layer(memo.get(id(self._holder()), module), self.pg, serial, *rest)
        return memo[id(self)]

    def _by_tokens(self, tokens: Tensor) -> Layout:
        """Context ranks each send their own tokens, even if all of them have all."""
        split, segments = layout_of(tokens).on(CP), self.convention.segments
        if split is None or split.dim != 0 or segments > 1:
            split = Split(CP, 0, Cut.even(tokens.shape[0], self.pg.mesh.cp, segments))
        return Layout.of([split]).effective

    def run(self, module: nn.Module, routing: Routing) -> Tensor:
        (tokens, experts, weights), pg = routing, self.pg
        rows, width = self._by_tokens(tokens), tokens.shape[1]
        own = to_shard(tokens, by_features(width, pg).keeping(CP, rows), pg)
        results, width = self._exchange(module, own, to_shard(experts, rows, pg), width)
        features = by_features(width, pg)
        # The routing weights are applied here, so the router's gradient needs no other data rank.
        weights = None if weights is None else to_shard(weights, rows, pg, features.axes)
        result = from_shard(weighted_sum(results, weights), features.keeping(CP, rows), pg)
        layout = layout_of(tokens).summed.unsharded
        layout = layout.lined_up(tokens.shape, result.shape) if layout else WHOLE
        return self.convention.shaped(redistribute(result, layout, pg))


class _Forward:
    """Stands in for a module's `forward`. `earlier` is one that was an attribute already."""

    def __init__(
        self, module: nn.Module, layer: _Layer, earlier: Callable[..., Any] | None
    ) -> None:
        self._module, self.layer, self._earlier = weakref.ref(module), layer, earlier

    @classmethod
    def install(cls, module: nn.Module, layer: _Layer) -> None:
        vars(module)["forward"] = cls(module, layer, vars(module).get("forward"))

    def remove_from_module(self) -> None:
        attributes = vars(self._module())
        del attributes["forward"]
        attributes.update({"forward": self._earlier} if self._earlier else {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        module = memo[id(self._module())]
        layer = self.layer.copy_for(module, memo)
        return _Forward(module, layer, copy.deepcopy(self._earlier, memo))

    @property
    def __wrapped__(self) -> Any:
        module: Any = self._module()
        return self._earlier or type(module).forward.__get__(module)

    def _positional(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Args:
        """Only the innermost module's signature has the arguments' names."""
        inner = [sub for sub in module.modules() if _layer_of(sub) is self.layer][-1]
        bound = inspect.signature(inner.forward).bind(*args, **kwargs)
        return () if bound.kwargs else bound.args

    @_torch.hidden_from_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if own_experts.computing or module is None:
            return self.__wrapped__(*args, **kwargs)
        given = self._positional(module, args, kwargs) if kwargs else args
        if (routing := self.layer.convention.routing(given)) is not None:
            return self.layer.run(module, routing)
        warn_once(
            f"{type(module).__name__} was called with other arguments than spectp has tried, so it "
            "gathers all its experts, which is right but slower, and all ranks must call it alike"
        )
        return self.__wrapped__(*args, **kwargs)


def _layer_of(module: nn.Module) -> _Layer | None:
    forward = vars(module).get("forward")
    return forward.layer if isinstance(forward, _Forward) else None


def place_experts(found: list[Experts], placements: Placements, pg: ProcessGroup) -> list[Cut]:
    """Adds the expert axis to their weights' `placements`. Returns each layer's shares.

    Layers take turns in giving the ranks the experts that are left over.
    """
    cuts, turn, placed = list[Cut](), 0, dict[int, Cut]()
    for experts in found:
        count = experts.convention.count
        tied = (placed[id(weight)] for weight in experts.weights if id(weight) in placed)
        cuts.append(shares := next(tied, None) or Cut.rotated(count, pg.mesh.ep, turn))
        turn += count
        for weight in experts.weights:
            layout, compute = placements.get(weight, placement(weight)[1:])
            placements[weight], placed[id(weight)] = (layout.by_experts(shares), compute), shares
    return cuts


def install(found: list[Experts], shares: list[Cut], pg: ProcessGroup, serial: int) -> None:
    tried: dict[object, bool] = {}
    for index, (experts, cut) in enumerate(zip(found, shares, strict=True)):
        holder = experts.modules[-1] if experts.parent is None else experts.parent
        layer = _Layer(holder, pg, serial, index, experts.convention, experts.width, cut)
        layer.tried = tried
        for module in experts.modules:
            _Forward.install(module, layer)
        _watch_for_wrappers()


def remove(module: nn.Module) -> None:
    if _layer_of(module) is not None:
        vars(module)["forward"].remove_from_module()


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A wrapper that takes a layer's place runs where the experts are, if it passes the trial."""
    if is_dynamo_compiling() or child is None or _layer_of(child) is not None:
        return
    earlier = _torch.child_table(parent).get(name)
    if earlier is None or (layer := _layer_of(earlier)) is None or earlier not in child.modules():
        return
    if (build := build_of(child)) not in layer.tried:
        layer.tried[build] = is_wrapper_of_experts(
            child, layer.convention, layer.width, lambda weight: placement(weight)[1].on(EP)
        )
    if layer.tried[build]:
        _Forward.install(child, layer)


@cache
def _watch_for_wrappers() -> None:
    register_module_module_registration_hook(_on_new_child)
