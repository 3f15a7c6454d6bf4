"""What hooks on saved tensors get, such as those that offload activations.

A hook gets a sharded activation as it is, and its ops keep the layout. It never gets a weight that
ZeRO or expert ranks have split: that holds no memory of its own, and a hook would gather it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from spectp import _torch, call_stack
from spectp.tensor.meta import Meta
from spectp.tensor.unshard import Unsharded, is_zero_sharded
from spectp.tensor.wrapper import Sharded, is_lazy, wrap


class _Kept(NamedTuple):
    tensor: Tensor


class _Shard(NamedTuple):
    packed: object
    meta: Meta


class Hooks(NamedTuple):
    """Wraps a pair of hooks. Those `on_shards` only move bytes, and get bare shards."""

    inner_pack: Callable[[Tensor], Any]
    inner_unpack: Callable[[Any], Tensor]
    on_shards: bool = False

    def pack(self, tensor: Tensor) -> object:
        if is_zero_sharded(tensor) or isinstance(getattr(tensor, "_source", None), Unsharded):
            return _Kept(tensor)
        if not (self.on_shards and isinstance(tensor, Sharded)):
            with _torch.with_torch_function():  # which is off within an op of ours
                return self.inner_pack(tensor)
        if is_lazy(tensor):
            return _Kept(tensor)
        return _Shard(self.inner_pack(tensor._local), tensor._meta)

    def unpack(self, packed: object) -> Tensor:
        if isinstance(packed, _Shard):
            return wrap(self.inner_unpack(packed.packed), packed.meta)
        return packed.tensor if isinstance(packed, _Kept) else self.inner_unpack(packed)


def wrap_hooks() -> None:
    """Wraps the hooks that are in force. They still end with their own context."""
    hooks = _torch.saved_tensors_hooks()
    if hooks is None or isinstance(getattr(hooks[0], "__self__", None), Hooks):
        return
    # Activation checkpointing stores nothing, and counts what it is given.
    is_checkpointing = getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    if not is_checkpointing and not _torch.compiler_is_running():
        wrapped = Hooks(*hooks)
        _torch.replace_saved_tensors_hooks(wrapped.pack, wrapped.unpack)


def is_packing() -> bool:
    """Whether the present op was called by a hook that packs a saved tensor."""
    if (hooks := _torch.saved_tensors_hooks()) is None:
        return False
    owner = getattr(hooks[0], "__self__", None)
    return call_stack.is_called_by(owner.inner_pack if isinstance(owner, Hooks) else hooks[0])
