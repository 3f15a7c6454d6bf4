"""The hooks on a sharded model's root: they check that ranks agree, and hand back plain results."""

import threading
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.comm.agreement import dissenters
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum
from spectp.errors import RankError
from spectp.spec.mesh import TP
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import ShardedTensor


def _generators() -> list[torch.Generator]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return generators


def share_random_state(axis: Axis) -> None:
    """A tensor group acts as one process, so it has one random state: its first rank's."""
    for generator in _generators():
        generator.set_state(axis.broadcast_(generator.get_state()))


def _fingerprint(value: Any, crc: int) -> int:
    if isinstance(value, torch.Tensor):
        crc = zlib.crc32(repr(value.shape).encode(), crc)
        is_plain = (
            type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
        )
        return checksum(value, crc) if is_plain else crc
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            crc = _fingerprint(item, crc)
    elif isinstance(value, int | float):
        crc = zlib.crc32(repr(value).encode(), crc)
    return crc


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


class _CheckInputs:
    def __init__(self, pg: ProcessGroup) -> None:
        self._pg = pg

    @_torch.hidden_from_compiler
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        _nesting.depth += 1
        if _nesting.depth > 1 or _torch.in_backward() or _torch.under_functorch():
            return
        axis, random_state = self._pg.axis(TP), 0
        for generator in _generators():
            random_state = checksum(generator.get_state(), random_state)
        mine = _fingerprint((args, kwargs), 0).to_bytes(4, "big") + random_state.to_bytes(4, "big")
        found = axis.exchange("the start of a forward pass", mine)
        if found.count(mine) == len(found):
            return
        if others := dissenters(axis, [message[:4] for message in found]):
            raise RankError(
                f"{others} and rank {axis.ranks[0]} got different inputs, but the ranks of a "
                "tensor group compute one batch together. Use spectp.DataSampler, or a "
                "DistributedSampler with num_replicas=pg.dp_world_size() and "
                "rank=pg.dp_local_rank(), and seed any augmentation by the data rank"
            )
        share_random_state(axis)


@_torch.hidden_from_compiler
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    _nesting.depth = max(0, _nesting.depth - 1)


@_torch.hidden_from_compiler
def _plain_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    """Without gradients nothing is gained by leaving results split. Caches are not looked into."""
    if torch.is_grad_enabled() or _torch.in_function_forward():
        return None
    if not any(isinstance(leaf, ShardedTensor) for leaf in _torch.tree_leaves(output)):
        return None
    return _torch.tree_map_only(ShardedTensor, full_tensor, output)


def remove_hooks(module: nn.Module) -> None:
    _torch.drop_hooks(module, lambda hook: getattr(hook, "__module__", None) == __name__)


def install_hooks(module: nn.Module, pg: ProcessGroup, guards: bool) -> None:
    for sub in module.modules():
        remove_hooks(sub)
    if pg.tp_world_size() == 1:
        return
    module.register_forward_hook(_plain_outputs)
    # Wrappers such as peft's call the root's forward() directly, so its main part is guarded too.
    parts = sorted(module.children(), key=lambda sub: sum(p.numel() for p in sub.parameters()))
    for guarded in [module, *parts[-1:]] if guards else ():
        guarded.register_forward_pre_hook(_CheckInputs(pg), with_kwargs=True, prepend=True)
        guarded.register_forward_hook(_leave, always_call=True)
