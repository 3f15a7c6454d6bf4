"""Runs an op that has no rule: gathers its arguments, and writes back those that it changed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from spectp import _torch, call_stack
from spectp.comm.records import logging_to, record_collectives
from spectp.errors import ShardError, warn_once
from spectp.tensor.arguments import quietly_written, tensor_arguments, with_tensors, written_tensors
from spectp.tensor.data_operands import optimizer_steps
from spectp.tensor.lazy_view import follow, source_and_chain
from spectp.tensor.redistribute import gathered
from spectp.tensor.wrapper import Sharded, is_lazy, stored


class Fallback(NamedTuple):
    op: str
    nbytes: int  # what this rank received for it
    location: str  # file:line of the caller, outside torch and spectp


open_logs: list[list[Fallback]] = []
_LARGE_ELEMENTS, _REPEATS = 1 << 20, 3
_gathers = Counter[tuple[str, int]]()  # of large weights, by line and weight
_warned: set[str] = set()


@contextmanager
def record_fallbacks() -> Iterator[list[Fallback]]:
    """A context that records each op that has to gather a sharded tensor.

    Yields:
        A list that grows by one record for each such op. A record has the `op`, the `nbytes` that
        this rank received for it, and the `location` of the line that called it.

    Example:
        >>> with spectp.record_fallbacks() as fallbacks:
        ...     model(batch)
    """
    with logging_to(open_logs, list[Fallback]()) as log:
        yield log


def _name_of(op: object) -> str:
    return str(op if isinstance(op, _torch.Op) else getattr(op, "__name__", op))


def _warn_of_weights(op: object, tensors: Iterable[Any]) -> None:
    """Warns once for a line that gathers the same large weight again and again."""
    for tensor in filter(lambda one: isinstance(one, Sharded), tensors):
        meta = (tensor._source.root if is_lazy(tensor) else tensor)._meta
        is_weight = meta.compute is not None and meta.layout.is_model_parallel
        if not is_weight or meta.is_traced or meta.shape.numel() < _LARGE_ELEMENTS:
            continue
        if (
            optimizer_steps
            or stored(tensor).is_meta
            or (line := call_stack.users_line()) in _warned
        ):
            continue
        _gathers[key := (line, _torch.storage_id(stored(tensor)))] += 1
        if _gathers[key] == _REPEATS:
            _warned.add(line)
            warn_once(
                f"{_name_of(op)} at {line} gathers a weight of shape {list(meta.shape)} each time, "
                "which is right but slow. Give the op a rule with spectp.register_op, or keep the "
                'weight whole with init_module(plan={its_name: "replicate"})'
            )


@contextmanager
def gathering_for(op: object, tensors: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """Around the gathers that `op` needs, of those `tensors`."""
    _warn_of_weights(op, tensors)
    if not open_logs:
        yield
        return
    with record_collectives() as collectives:
        yield
    for log in open_logs if collectives else ():
        log.append(
            Fallback(_name_of(op), sum(one.nbytes for one in collectives), call_stack.users_line())
        )


def run_gathered(op: _torch.Op, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` on whole tensors, and writes those that it has changed back to their shards."""
    tensors = tensor_arguments(args, kwargs)
    sharded = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Sharded)}
    origins = {key: source_and_chain(tensor) for key, tensor in sharded.items()}
    with _torch.no_torch_function(), _torch.respecting_conj_and_neg():
        with gathering_for(op, sharded.values()):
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
