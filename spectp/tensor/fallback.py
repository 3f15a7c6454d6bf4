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
from spectp.tensor.arguments import quietly_written, tensor_arguments, with_tensors, written_tensors
from spectp.tensor.lazy_view import follow, source_and_chain
from spectp.tensor.redistribute import gathered
from spectp.tensor.wrapper import Sharded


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
    with logging_to(open_logs, list[Fallback]()) as log:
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
            name = op if isinstance(op, _torch.Op) else getattr(op, "__name__", op)
            log.append(Fallback(str(name), sum(one.nbytes for one in collectives), location))


def run_gathered(op: _torch.Op, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensor_arguments(args, kwargs)
    sharded = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Sharded)}
    origins = {key: source_and_chain(tensor) for key, tensor in sharded.items()}
    with _torch.no_torch_function(), _torch.heeding_signs():
        with gathering_for(op):
            roots = {key: gathered(source.read()) for key, (source, _) in origins.items()}
        values = {key: follow(roots[key], chain) for key, (_, chain) in origins.items()}
        whole_args, whole_kwargs = with_tensors(
            args, kwargs, (values.get(id(t), t) for t in tensors)
        )
        result = op(*whole_args, **whole_kwargs)
        written = written_tensors(op, args, kwargs) + quietly_written(op.name(), args)
        keys = [id(tensor) for tensor in written if id(tensor) in sharded]
        if any(values[key].shape != sharded[key].shape for key in keys):
            raise ShardError(f"{op} would resize a sharded tensor; give it one of the right shape")
        for position, key in enumerate(keys):
            source, chain = origins[key]
            if position and chain:  # an earlier write may have gone to the same source
                roots[key] = gathered(source.read())
                follow(roots[key], chain).copy_(values[key])
            source.write(roots[key])
    originals = {id(values[key]): sharded[key] for key in keys}
    if not originals:
        return result
    return _torch.tree_map_only(torch.Tensor, lambda out: originals.get(id(out), out), result)
