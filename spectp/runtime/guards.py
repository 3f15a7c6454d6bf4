"""The hooks on a sharded model's root: they check that ranks agree, and hand back plain results."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from spectp import _torch, call_stack, devices
from spectp.comm.agreement import mismatched_ranks, new_serial, serial_of_copy
from spectp.comm.axis import Axis
from spectp.comm.late_checksums import LateChecksums
from spectp.comm.ordering import passes
from spectp.comm.process_group import ProcessGroup
from spectp.errors import EVERY_RANK, RankError, listed_ranks
from spectp.layers.sequences import cut_sequences
from spectp.runtime import random_state
from spectp.runtime.fingerprint import fingerprint, traceable_parts
from spectp.runtime.stopping import stop_together
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import ShardedTensor
from spectp.zero.engine import Engine
from spectp.zero.interrupted_steps import refuse_half_updated
from spectp.zero.new_parameters import (
    agreed_new_parameters,
    has_new_parameters,
    is_new_to_guards,
    mark_guarded,
)
from spectp.zero.placing import make_equal
from spectp.zero.root_hook import RootHook, entry_modules


class _Start(NamedTuple):
    """What a rank tells the others as it starts a forward pass."""

    model: int
    inputs: int
    torch_random: int
    other_random: int
    # Of earlier passes' inputs on a device: how many checksums have arrived, their total, and the
    # total of those that all ranks had got at the last pass.
    late_count: int
    late_inputs: int
    settled_inputs: int
    is_training: bool
    has_gradients: bool
    has_new_parameters: bool
    is_compiled: bool


_MESSAGE = struct.Struct("4IQ2I4?")
_LATE_INPUTS = defaultdict[ProcessGroup, LateChecksums](LateChecksums)


class _Guard(RootHook):
    """Checks before each forward pass that the ranks of a replica are about to do the same."""

    has_compiled_draws = False  # dynamo draws them before its graph, and so the guard, can run

    def __init__(self, model: nn.Module | None, pg: ProcessGroup, serial: int) -> None:
        super().__init__(model)
        self._pg, self._serial, self._copies = pg, serial, 0
        self._may_check_late = False  # the first pass is checked at once

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, (None, self._pg, self._serial)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Guard":
        self._copies += 1
        serial = serial_of_copy(self._serial, self._copies)
        return _Guard(memo.get(id(self.model())), self._pg, serial)

    def traced_inputs(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return traceable_parts((args, kwargs))

    def begin(self, inputs: object, has_gradients: bool, *, is_compiled: bool) -> None:
        """A collective. Exchanges a `_Start`, which is all that it costs if the ranks agree."""
        is_outermost = not passes if is_compiled else passes.enter(call_stack.module_call())
        if not is_outermost or _torch.in_backward() or _torch.under_functorch():
            return
        if devices.is_capturing():
            return
        axis, model, on_device = self._pg.replica, self.model(), list[torch.Tensor]()
        refuse_half_updated(model)
        late = _LATE_INPUTS[self._pg]
        mine = _Start(
            self._serial,
            fingerprint(inputs, on_device if self._may_check_late else None),
            random_state.fingerprint(random_state.of_torch()),
            random_state.fingerprint(random_state.of_python_and_numpy()),
            count := late.count(),
            late.total(count),
            late.total(),
            model is not None and model.training,
            has_gradients,
            has_gradients and has_new_parameters(model, is_new_to_guards),
            is_compiled,
        )
        passes.begin()
        found = axis.exchange("the start of a forward pass", message := _MESSAGE.pack(*mine))
        self._may_check_late = False
        if mine.has_new_parameters or found.count(message) < len(found):
            starts = [_Start(*_MESSAGE.unpack(one)) for one in found]
            _reconcile(model, inputs, starts, self._pg)
            on_device *= len({start.is_compiled for start in starts}) == 1
            count = min(start.late_count for start in starts)
        late.settle(count)
        if on_device:
            late.add(on_device)
        self._may_check_late = True


def finish_checks(pg: ProcessGroup, everyone: Axis) -> None:
    """A collective, before anything is saved. Waits for the checks that a device reports late.

    Its messages also compare the calls that the ranks have made (`comm/call_log.py`).
    """
    if everyone.size == 1:
        return
    if pg.mesh.dp > 1:
        Engine.of(pg).finish_checks(everyone)
    late, lines = _LATE_INPUTS[pg], pg.mesh.lines(pg.mesh.replica_axis)
    # After an interruption, some ranks may have begun one pass more than the others.
    counts = everyone.exchange("late inputs", late.count(waits=True).to_bytes(8, "big"))
    count = min(counts[rank] for rank in pg.mesh.peers(pg.mesh.replica_axis, pg.rank()))
    totals = everyone.exchange(
        "late inputs", late.total(int.from_bytes(count, "big")).to_bytes(4, "big")
    )
    for first, *others in lines:
        if odd := [everyone.ranks[rank] for rank in others if totals[rank] != totals[first]]:
            ranks = f"{listed_ranks(odd)} and rank {everyone.ranks[first]}"
            _refuse_inputs({}, f"nothing was saved: in an earlier pass, {ranks}", everyone)


def _reconcile(
    model: nn.Module | None, inputs: object, starts: list[_Start], pg: ProcessGroup
) -> None:
    """Raises if the ranks' passes differ, or else makes their random states and weights equal."""
    axis = pg.replica

    def differing(field: str) -> str:
        return mismatched_ranks(axis, [getattr(start, field) for start in starts])

    first = f"rank {axis.ranks[0]}"
    if others := differing("model"):
        raise RankError(
            f"{others} and {first} called different models. Call them in the same order on all "
            f"ranks, and from one thread at a time. {EVERY_RANK}"
        )
    # A compiled graph reads less of the inputs.
    has_other_inputs = differing("inputs") and not differing("is_compiled")
    if differing("is_training") or (has_other_inputs and differing("has_gradients")):
        doing = ", ".join(
            f"rank {rank} {'trains' if start.is_training else 'evaluates'} "
            f"{'with' if start.has_gradients else 'without'} gradients"
            for rank, start in zip(axis.ranks, starts, strict=True)
        )
        raise RankError(f"the ranks are in different passes: {doing}. {EVERY_RANK}")
    if has_other_inputs:
        _refuse_inputs(inputs, f"{differing('inputs')} and {first}", axis)
    if others := differing("settled_inputs" if differing("late_count") else "late_inputs"):
        del _LATE_INPUTS[pg]
        _refuse_inputs({}, f"in an earlier pass, {others} and {first}", axis)
    if differing("torch_random"):
        random_state.share(axis, random_state.of_torch())
    if others := differing("other_random"):
        # Ranks may be seeded apart to load different samples, so they agree only for the pass.
        if not any(start.is_compiled for start in starts):
            passes.at_end = random_state.share_for_one_pass(axis)
        elif _Guard.has_compiled_draws:
            raise RankError(
                f"a compiled graph draws from Python's random, and {others} and {first} are seeded "
                "apart: seed random and numpy alike on the ranks of a tensor group"
            )
    has_drawn_apart = differing("torch_random") or differing("other_random")
    # Passes without gradients skip the search for new parameters, unless the random states
    # differed.
    if has_drawn_apart or any(start.has_new_parameters for start in starts):
        new = agreed_new_parameters(model, is_new_to_guards, axis)
        for parameter in new:
            make_equal(parameter, pg, axis)
        mark_guarded(new)


def _refuse_inputs(inputs: object, ranks: str, axis: Axis) -> NoReturn:
    named = inputs.items() if isinstance(inputs, dict) else ()
    found: Sequence[dict[str, int]] = axis.exchange_json(
        "differing inputs", {repr(name): fingerprint(value) for name, value in named}
    )
    names = sorted({key for one in found for key in one})
    odd = [name for name in names if len({one.get(name, 0) for one in found}) > 1]
    where = f" (argument {', '.join(odd):.200})" if odd else ""
    raise RankError(
        f"{ranks} got different inputs{where}, but the ranks of a tensor group compute one batch "
        "together. Use spectp.DataSampler, or a DistributedSampler with num_replicas="
        "pg.dp_world_size() and rank=pg.dp_local_rank(), and seed any augmentation by the data "
        f"rank. {EVERY_RANK}"
    )


@_torch.run_while_tracing
def _note_compiled_draws() -> bool:
    _Guard.has_compiled_draws |= _torch.graph_draws_from_python()
    return True


@_torch.never_compiled_alone
def _leave(module: nn.Module, args: Args, output: object) -> None:
    if is_dynamo_compiling():
        _note_compiled_draws()
        return
    passes.leave(call_stack.module_call())
    if (finish := passes.at_end) is not None and not passes:
        passes.at_end = None
        finish()


@_torch.never_compiled_alone
def _plain_outputs(module: nn.Module, args: Args, output: object) -> Any:
    """Gathers the outputs of a pass without gradients. Tensors inside caches stay split."""
    if torch.is_grad_enabled() or (not is_dynamo_compiling() and _torch.in_function_forward()):
        return None
    if not any(isinstance(leaf, ShardedTensor) for leaf in _torch.tree_leaves(output)):
        return None
    return _torch.tree_map_only(ShardedTensor, full_tensor, output)


def remove_hooks(module: nn.Module) -> None:
    _torch.drop_hooks(module, lambda hook: getattr(hook, "__module__", None) == __name__)
    stop_together(module, None)
    cut_sequences(module, None)


def install_hooks(module: nn.Module, pg: ProcessGroup, guards: bool) -> None:
    """Replaces any earlier hooks of ours. `guards` says whether to check on the ranks too."""
    for sub in module.modules():
        remove_hooks(sub)
    if pg.replica.size == 1:
        return
    module.register_forward_hook(_plain_outputs)
    for sub in module.modules():
        stop_together(sub, pg)
        cut_sequences(sub, pg)
    if guards:
        random_state.share_all(pg.replica, module.modules())
        mark_guarded(module.parameters())
        _Guard(module, pg, new_serial(pg.replica)).install(module)
        for guarded in entry_modules(module):
            guarded.register_forward_hook(_leave, always_call=True)
