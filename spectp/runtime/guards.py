"""The hooks on a sharded model's root: they check that ranks agree, and hand back plain results."""

import struct
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from spectp import _torch
from spectp.comm.agreement import dissenters
from spectp.comm.axis import Axis
from spectp.comm.process_group import GROUPS, ProcessGroup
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


def _contents(value: Any) -> list[Any]:
    """The plain tensors and the numbers in a model's inputs; of other tensors, the sizes."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        return [value] if is_plain and not value.is_meta else list(value.shape)
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [part for item in value for part in _contents(item)]
    return [value] if isinstance(value, int | float) else []


def _fingerprint(contents: list[Any]) -> int:
    """A number counts as the tensor that stands for it in a compiled graph."""
    crc = 0
    for value in contents:
        if isinstance(value, torch.Tensor):
            crc = checksum(value, zlib.crc32(repr(tuple(value.shape)).encode(), crc))
        else:
            crc = zlib.crc32(b"()" + struct.pack("d", value), crc)
    return crc


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


def _compare_inputs(contents: list[Any], group: str) -> None:
    if _nesting.depth > 0 or _torch.in_backward() or _torch.under_functorch():
        return
    axis, random_state = GROUPS[group].axis(TP), 0
    for generator in _generators():
        random_state = checksum(generator.get_state(), random_state)
    mine = _fingerprint(contents).to_bytes(4, "big") + random_state.to_bytes(4, "big")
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


_compare_in_graph = _torch.define_effect(
    "compare_inputs(Tensor[] contents, str group) -> ()", _compare_inputs, lambda *_: None
)


class _CheckInputs:
    """Where the compiler traces this hook, the check becomes the graph's first op."""

    def __init__(self, pg: ProcessGroup) -> None:
        self._pg, self._group = pg, pg.key

    def __reduce__(self) -> tuple[Any, ...]:
        return _CheckInputs, (self._pg,)

    @_torch.never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            one = torch.ones((), dtype=torch.float64, device="cpu")
            contents = _contents((args, kwargs)) or [0]
            tensors = [v.detach() if isinstance(v, torch.Tensor) else one * v for v in contents]
            _compare_in_graph(tensors, self._group)
            return
        try:
            _compare_inputs([] if _nesting.depth else _contents((args, kwargs)) or [0], self._group)
        finally:
            _nesting.depth += 1


@_torch.never_compiled_alone
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if not is_dynamo_compiling():
        _nesting.depth = max(0, _nesting.depth - 1)


@_torch.never_compiled_alone
def _plain_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    """Without gradients nothing is gained by leaving results split. Caches are not looked into."""
    if torch.is_grad_enabled() or (not is_dynamo_compiling() and _torch.in_function_forward()):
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
