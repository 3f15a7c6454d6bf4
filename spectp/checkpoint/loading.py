"""Loads a checkpoint into any layout. Nothing changes until every rank has verified its part."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spectp import progress
from spectp.checkpoint import blocks
from spectp.checkpoint.files import Ranges
from spectp.checkpoint.flat_state import (
    check_codes,
    flat_state,
    from_first_format,
    match_encodings,
)
from spectp.checkpoint.optimizers import (
    Optimizers,
    as_list,
    named_groups,
    outside_tensors,
    saved_optimizers,
)
from spectp.checkpoint.reader import Reader
from spectp.checkpoint.saving import PathLike, finish_running, group_for
from spectp.checkpoint.values import decode, is_inner
from spectp.comm.agreement import mismatched_ranks, propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.materialize import materialize_attributes, materialize_foreign
from spectp.deferred.tensors import DeferredTensor, make_real
from spectp.errors import CheckpointError
from spectp.interruption import signals_held
from spectp.runtime import random_state
from spectp.spec.layout import ranges_of, shape_of
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.unshard import outside_model
from spectp.tensor.wrapper import assemble, layout_of, order_of
from spectp.zero.interrupted_steps import STEPS, mark_loaded
from spectp.zero.optimizer_state import offloaded_like, state_layout
from spectp.zero.wrapper_module import unwrapped


def _listing(names: set[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, sorted(names)[:3])) + more


def _made_real(target: Tensor) -> Tensor:
    if isinstance(target, DeferredTensor):
        make_real(target, torch.empty(target.shape, dtype=target.dtype, device=target.device))
    return target


class _Load:
    """Collects what to copy where, verifying as it goes."""

    def __init__(self, reader: Reader, pg: ProcessGroup) -> None:
        self._reader, self._pg = reader, pg
        self._copies: list[tuple[str, Ranges, Tensor]] = []
        self._afterwards: list[Callable[[], object]] = []

    def _into(self, key: str, target: Tensor) -> Tensor:
        pg = target._meta.pg if isinstance(target, ShardedTensor) else self._pg
        wanted = ranges_of(target.shape, layout_of(target), pg.mesh, pg.rank())
        self._reader.verify(key, wanted)
        self._copies.append((key, wanted, target))
        return target

    def model(self, model: nn.Module) -> None:
        """Checks that the saved weights and buffers fit `model`, and queues their copies."""
        materialize_foreign(model)
        found, saved = flat_state(model), dict(self._reader.contents["model"])
        state, tensors = found.values, (*model.parameters(), *model.buffers(), *found.parts)
        for one, keys, converted in from_first_format(model, saved, self._reader.read):
            for key in keys:
                del saved[key]
            for key, value in converted.items():
                self._afterwards.append(partial(state.pop(f"{one.name}.{key}").copy_, value))
        recoders = match_encodings(model, found, self._reader.contents.get("quantized", {}), saved)
        lacking, surplus = state.keys() - saved.keys(), saved.keys() - state.keys()
        if lacking or surplus:
            problems = [f"it lacks {_listing(lacking)}"] * bool(lacking)
            problems += [f"the model lacks {_listing(surplus)}"] * bool(surplus)
            raise CheckpointError(f"the checkpoint does not match the model: {'; '.join(problems)}")
        tied, own, parts = blocks.ties(state), set(map(id, tensors)), set(map(id, found.parts))
        # Values that a module's own state_dict code made must go back through its load_state_dict.
        others: dict[str, Any] = {}
        for name, target in state.items():
            if name in tied and saved[name] != saved[tied[name]]:
                raise CheckpointError(
                    f"the model ties {name!r} to {tied[name]!r}, and the checkpoint does not"
                )
            if id(target) not in own:
                others[name] = decode(saved[name], self._reader.read)
            elif name not in tied:
                key = self._fitting(name, saved[name]["tensor"], target)
                check_codes(name, self._reader.records[key].dtype, target, id(target) in parts)
                if name in recoders:
                    self._recoded(key, target, recoders[name])
                else:
                    self._into(key, target)
        if others:
            self._afterwards.append(lambda: model.load_state_dict(others, strict=False))
        self._afterwards.append(lambda: materialize_attributes(model))

    def _recoded(self, key: str, target: Tensor, recode: Callable[[Tensor], Tensor]) -> None:
        self._reader.verify(key, self._reader.records[key].whole())
        self._afterwards.append(
            lambda: _made_real(target).detach().copy_(recode(self._reader.read(key)))
        )

    def _fitting(self, name: str, key: str, target: Tensor) -> str:
        """Returns `key`, if its tensor can be loaded into `target`."""
        if (shape := self._reader.records[key].shape) != target.shape:
            raise CheckpointError(
                f"{name!r} has shape {shape} in the checkpoint and "
                f"{tuple(target.shape)} in the model"
            )
        if target.is_meta:
            raise CheckpointError(
                f"{name!r} is on the meta device: use ShardInitContext(lazy=True) instead"
            )
        return key

    def optimizers(self, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        saved = saved_optimizers(self._reader.contents)
        theirs, ours = [one["kind"] for one in saved], [type(one).__name__ for one in optimizers]
        if theirs != ours:
            found = f"the state of {' and '.join(theirs)}" if saved else "no optimizer"
            raise CheckpointError(
                f"the checkpoint has {found}, not of {' and '.join(ours)}: load it without the "
                "optimizer"
            )
        for position, optimizer in enumerate(optimizers):
            self._optimizer(model, optimizer, position, saved[position])

    def _optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, position: int, saved: Any
    ) -> None:
        """Checks that the saved groups fit `optimizer`, and queues the copies of their state."""
        groups = decode(saved["groups"], self._reader.read)
        pairs = named_groups(model, optimizer, position)
        names = [[name for name, _ in group] for group in pairs]
        if len(groups) != len(names):
            raise CheckpointError(
                f"the checkpoint has {len(groups)} param groups, the optimizer {len(names)}"
            )
        for group, named in zip(groups, names, strict=True):
            if differing := set(group["params"]) ^ set(named):
                raise CheckpointError(
                    f"the optimizer's param groups differ from the checkpoint's in "
                    f"{_listing(differing)}"
                )
        for name, tensor in outside_tensors(model, pairs).items():
            self._into(self._fitting(name, saved["parameters"][name]["tensor"], tensor), tensor)
        parameters = dict(pair for group in pairs for pair in group)
        index = {
            name: position
            for position, name in enumerate(name for named in names for name in named)
        }
        state = {
            index[name]: decode(entry, partial(self._state, parameters[name], optimizer))
            for name, entry in saved["state"].items()
        }
        groups = [
            group | {"params": [index[n] for n in named]}
            for group, named in zip(groups, names, strict=True)
        ]
        self._afterwards.append(
            lambda: optimizer.load_state_dict({"state": state, "param_groups": groups})
        )

    def _state(self, parameter: Tensor, optimizer: torch.optim.Optimizer, key: str) -> Tensor:
        """The tensor that will hold one piece of optimizer state: the present one, if it fits."""
        record = self._reader.records[key]
        if is_inner(key) or (not record.shape and parameter.ndim):
            return self._reader.read(key)
        layout = state_layout(parameter).lined_up(parameter.shape, record.shape)
        present = optimizer.state.get(parameter, {}).get(key.rpartition("/")[2])
        found = isinstance(present, Tensor) and (present.shape, present.dtype, layout_of(present))
        if found == (record.shape, record.dtype, layout):
            return self._into(key, present)
        pg = parameter._meta.pg if isinstance(parameter, ShardedTensor) else self._pg
        shape = shape_of(ranges_of(record.shape, layout, pg.mesh, pg.rank()))
        local = torch.empty(shape, dtype=record.dtype, device=parameter.device)
        order = order_of(parameter) if parameter.shape == record.shape else None
        return self._into(key, offloaded_like(parameter, assemble(local, layout, pg, order)))

    def random(self) -> None:
        """Restores the rank's own random state, or on another layout that of its data rank."""
        old, new = self._reader.mesh, self._pg
        if (dp_rank := new.dp_local_rank()) < old.dp:
            state = self._reader.random_state(
                dp_rank, new.tp_local_rank() * (old.tp == new.mesh.tp)
            )
            self._afterwards.append(lambda: random_state.restore(state))

    def apply(self) -> None:
        for key, wanted, target in progress.bar("loading", self._copies, unit="tensor"):
            self._reader.copy(key, wanted, local_tensor(_made_real(target)).detach())
            torch.autograd.graph.increment_version([target, local_tensor(target)])
        for step in self._afterwards:
            step()


def load(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    rng: bool = True,
) -> Any:
    """Loads what `save` has written, on any layout. Every rank must call it.

    Args:
        path: The checkpoint's folder.
        model: The model to load into. It may be split, plain or lazy.
        optimizer: As it was in `save`: one, or a list in the same order. None skips their state.
        rng: Whether to restore the random generators too.

    Returns:
        The `extra` that was saved.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit. Nothing has changed.

    Example:
        >>> step = spectp.checkpoint.load("run/last", model, optimizer)["step"]
    """
    finish_running()
    STEPS.abort_ended_steps()
    pg = group_for(model)
    with ExitStack() as stack, outside_model():
        with propagate_errors(pg.everyone, "checkpoint: verify", CheckpointError):
            model = unwrapped(model)
            optimizers = as_list(optimizer)
            share = slice(pg.rank(), None, pg.world_size())
            reader = stack.enter_context(Reader.of(Path(path), share))
            work = _Load(reader, pg)
            with reader.parsing():
                work.model(model)
                if optimizers:
                    work.optimizers(model, optimizers)
                if rng:
                    work.random()
                extra = decode(reader.contents["extra"], reader.read)
        opened = pg.everyone.exchange_json("checkpoint: opened", min(reader.files, default=""))
        if others := mismatched_ranks(pg.everyone, opened):
            raise CheckpointError(
                f"{others} and rank 0 opened different checkpoints: they were given different "
                "folders, or another job has just saved there. Load it again"
            )
        with signals_held():
            STEPS.mark_half_updated(model.parameters(), "loading a checkpoint")
            with propagate_errors(pg.everyone, "checkpoint: read", CheckpointError):
                work.apply()
                stack.close()  # Once any rank returns, no rank may still hold a lock on the files.
            mark_loaded(model)
    return extra
