"""Writes of a plain tensor into one that ZeRO shards, outside the model and the optimizer.

Each rank writes only its own shard, from its own copy of the plain tensor. That is right if the
data ranks have the same one, as when they load weights. But a gradient that a loop has computed by
hand is each rank's own. So it is averaged on its way into `.grad`, and refused anywhere else.
"""

import weakref

import torch
from torch import Tensor

from spectp import _torch
from spectp.call_stack import OpenCalls
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum
from spectp.errors import RankError
from spectp.spec.mesh import DP, LOCAL
from spectp.tensor.redistribute import resolve_lazy
from spectp.tensor.wrapper import Sharded, assemble, layout_of, order_of, stored

optimizer_steps = OpenCalls()  # inside one, all that is plain comes from reduced gradients
# Storages are marked, not tensors, so that views and `.data` count as the gradient too.
_gradients = weakref.WeakSet[torch.UntypedStorage]()


def _is_over_data_ranks(tensor: Tensor) -> bool:
    if not isinstance(tensor, Sharded) or not tensor._meta.layout.without(LOCAL).is_data_parallel:
        return False
    return tensor._meta.pg.mesh.dp > 1 and not tensor._meta.is_traced


def mark_gradient(grad: Tensor | None) -> None:
    if grad is not None and _is_over_data_ranks(grad):
        _gradients.add(stored(grad).untyped_storage())


def is_sharded_gradient(tensor: Tensor) -> bool:
    return _is_over_data_ranks(tensor) and stored(tensor).untyped_storage() in _gradients


def _may_be_own(tensor: Tensor) -> bool:
    is_number = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return is_number and tensor.shape.numel() > 1 and not layout_of(tensor).is_data_parallel


def averaged(tensor: Tensor, pg: ProcessGroup) -> Tensor:
    """A collective: the mean over the data ranks, unless `tensor` cannot differ between them."""
    if not _may_be_own(tensor):
        return tensor
    tensor, axis = resolve_lazy(tensor), pg.axis(DP)
    local = stored(tensor).detach()
    mean = axis.all_reduce((local.to_dense() if local.is_sparse else local) / axis.size)
    return assemble(mean, layout_of(tensor), pg, None if local.is_sparse else order_of(tensor))


def agreed_operands(op: _torch.Op, tensors: list[Tensor], written: list[Tensor]) -> list[Tensor]:
    """The operands of an op that writes to `written` on the shards."""
    target = next(filter(_is_over_data_ranks, written), None)
    if not isinstance(target, Sharded) or not any(map(_may_be_own, tensors)) or optimizer_steps:
        return tensors
    pg, targets = target._meta.pg, set(map(id, written))
    if is_sharded_gradient(target):
        return [tensor if id(tensor) in targets else averaged(tensor, pg) for tensor in tensors]
    read = [tensor for tensor in tensors if id(tensor) not in targets and _may_be_own(tensor)]
    if read and _torch.op_name(op).removeprefix("_foreach_") in ("add_", "sub_"):
        sums = [checksum(stored(resolve_lazy(tensor))) for tensor in read]
        found = pg.axis(DP).exchange_json("a write to shards", sums)
        if pg.everyone.union("a write to shards", [found.count(sums) < len(found)])[0]:
            raise RankError(
                f"{op} would add to a ZeRO-sharded tensor a plain one that differs between the "
                "data ranks, such as a result of torch.autograd.grad. Assign gradients to `.grad` "
                "and let an optimizer step, which averages them"
            )
    return tensors
