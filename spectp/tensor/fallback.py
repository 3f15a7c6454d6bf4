"""Runs an op that has no rule: gathers its arguments, and writes back those that it changed."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from spectp import _torch
from spectp.comm.records import logging_to, record_collectives
from spectp.errors import ShardError
from spectp.tensor.arguments import Args, Kwargs, with_tensors, written_tensors
from spectp.tensor.classes import LazyView, ShardedTensor
from spectp.tensor.lazy_view import Source, follow
from spectp.tensor.redistribute import gathered


class Fallback(NamedTuple):
    op: str
    nbytes: int  # what this rank received for it
    location: str  # file:line of the caller, outside torch and spectp


open_logs: list[list[Fallback]] = []
_LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "spectp")
)


@contextmanager
def record_fallbacks() -> Iterator[list[Fallback]]:
    """Yields a list that gains a record for each op that had to gather a sharded tensor."""
    with logging_to(open_logs) as log:
        yield log


@contextmanager
def gathering_for(op: object) -> Iterator[None]:
    if not open_logs:
        yield
        return
    with record_collectives() as collectives:
        yield
    if collectives:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        skipped = (*_LIBRARIES, contextmanager.__code__.co_filename)
        caller = next((f for f in frames if not f.f_code.co_filename.startswith(skipped)), None)
        location = f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else "backward"
        for log in open_logs:
            log.append(Fallback(str(op), sum(record.nbytes for record in collectives), location))


def run_gathered(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    sources: dict[int, tuple[Source, torch.Tensor]] = {}

    def key(tensor: ShardedTensor) -> int:
        return id(tensor._source if isinstance(tensor, LazyView) else tensor)

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if key(tensor) not in sources:
            source = tensor._source if isinstance(tensor, LazyView) else Source(tensor)
            sources[key(tensor)] = source, gathered(source.read())
        return follow(sources[key(tensor)][1], getattr(tensor, "_chain", ()))

    with _torch.no_torch_function():
        with gathering_for(op):
            wholes = [whole(tensor) for tensor in tensors]
        whole_args, whole_kwargs = with_tensors(args, kwargs, wholes)
        result = op(*whole_args, **whole_kwargs)
        written = [t for t in written_tensors(op, args, kwargs) if isinstance(t, ShardedTensor)]
        if "batch_norm" in op.name():  # it updates the running statistics without saying so
            written += [t for t in args[3:5] if isinstance(t, ShardedTensor)]
        if not written:
            return result
        if any(tensor.shape != value.shape for tensor, value in zip(tensors, wholes, strict=True)
               if isinstance(tensor, ShardedTensor)):  # fmt: skip
            raise ShardError(f"{op} would resize a sharded tensor; give it one of the right shape")
        for source, value in {key(tensor): sources[key(tensor)] for tensor in written}.values():
            source.write(value)
    originals = {id(value): tensor for tensor, value in zip(tensors, wholes, strict=True)}
    return _torch.tree_map_only(torch.Tensor, lambda out: originals.get(id(out), out), result)
