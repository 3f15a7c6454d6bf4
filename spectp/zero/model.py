"""ZeRO stage 3."""

import copy
import sys
import zlib
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from spectp import _torch
from spectp.comm.agreement import new_serial
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.mesh import DP
from spectp.tensor import unshard
from spectp.zero.all_gather import BUNDLE_ELEMENTS, Gatherer
from spectp.zero.gradients import Policy
from spectp.zero.late_parameters import keep_managing
from spectp.zero.partition import data_group, splittable
from spectp.zero.root_hook import entrances
from spectp.zero.wrapper import Wrapper, join_group


class ShardedModel(Wrapper):
    """Splits `module`'s parameters, in place, over the data ranks.

    Each is gathered when an op reads it and freed afterwards; gradients are averaged and scattered,
    so any stock optimizer holds only its share. With `compute_dtype`, weights travel and compute in
    that dtype, and so do floating point inputs.
    """

    def __init__(
        self,
        module: nn.Module,
        pg: ProcessGroup | None = None,
        *,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        if compute_dtype is not None and not getattr(compute_dtype, "is_floating_point", False):
            raise ShardError(f"compute_dtype must be a floating point dtype, not {compute_dtype!r}")
        pg = data_group(module.parameters() if isinstance(module, nn.Module) else (), pg)
        # On one data rank there is nothing to gather, unless to cast it on the way.
        join_group(module, pg, synchronize=True, split=pg.mesh.dp > 1 or compute_dtype is not None)
        super().__init__(module, pg, Policy(scatters=True, bucket=BUNDLE_ELEMENTS, lends=True))
        self._copies = 0
        self._attach(Gatherer(pg, compute_dtype, new_serial(pg.axis(DP))))

    def _attach(self, gatherer: Gatherer) -> None:
        self._gatherer = gatherer
        gatherer.serve([*filter(unshard.is_zero_sharded, splittable(self.module.parameters()))])
        is_split = self.pg.mesh.dp > 1 or gatherer.dtype is not None
        keep_managing(self.module, self.pg, self._policy, gatherer if is_split else None)
        if is_split:
            passes = _Passes(gatherer, self._policy)
            # Hooks, because generate() and its like call the module, not this wrapper.
            self.module.register_forward_pre_hook(passes.begin, with_kwargs=True)
            self.module.register_forward_hook(passes.end, always_call=True)
            parts = (part for main in entrances(self.module) for part in main.children())
            for part in dict.fromkeys(p for p in parts if next(p.parameters(), None) is not None):
                part.register_forward_pre_hook(passes.begin_part, with_kwargs=True)
                part.register_forward_hook(passes.end_part, always_call=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedModel":
        twin = ShardedModel.__new__(ShardedModel)
        hooks = [
            hook
            for part in self.module.modules()
            for hook in _torch.forward_hooks(part)
            if isinstance(getattr(hook, "__self__", None), _Passes)
        ]
        memo.update({id(hook): hook for hook in hooks})
        module = copy.deepcopy(self.module, memo)
        for part in module.modules():
            _torch.drop_hooks(part, hooks.__contains__)
        Wrapper.__init__(twin, module, self.pg, copy.copy(self._policy))
        self._copies, twin._copies = self._copies + 1, 0
        serial = zlib.crc32(bytes(self._copies), self._gatherer.serial)
        twin._attach(Gatherer(self.pg, self._gatherer.dtype, serial))
        return twin


class _Passes:
    def __init__(self, gatherer: Gatherer, policy: Policy) -> None:
        self._gatherer, self._policy = gatherer, policy

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Passes":
        return self  # the copy of a layer may well join the same model

    @_torch.hidden_from_compiler
    def begin(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        unshard.forward.enter(_torch.module_call())
        self._gatherer.forget()  # an interrupted pass may have left something
        if (dtype := self._gatherer.dtype) is None:
            return None
        return _torch.tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
        )

    @_torch.hidden_from_compiler
    def end(self, module: nn.Module, args: Any, output: Any) -> None:
        unshard.forward.leave(_torch.module_call())
        has_failed = output is None and sys.exc_info()[0] is not None
        if has_failed or _torch.in_backward():
            self._gatherer.forget()
        else:
            self._gatherer.end_forward(torch.is_grad_enabled() + 2 * bool(self._policy.paused))

    @_torch.never_compiled_alone
    def begin_part(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A pass may start further in: at an encoder, or at the model inside peft's."""
        if is_dynamo_compiling() or unshard.forward or _torch.in_backward():
            return None
        return self.begin(module, args, kwargs)

    @_torch.never_compiled_alone
    def end_part(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling() and unshard.forward.frames[-1:] == [_torch.module_call()]:
            self.end(module, args, output)
