"""Counts what a plan costs by running the real rules on meta tensors and a simulated group."""

from typing import NamedTuple

import torch
from torch import nn

from spectp import _torch, devices
from spectp.comm.process_group import ProcessGroup
from spectp.comm.records import record_collectives
from spectp.deferred.materialize import deferred_attributes
from spectp.deferred.tensors import make_real
from spectp.planner.meta_kernels import KnownValues, real_kernels
from spectp.planner.plan import Plan
from spectp.planner.trace import call
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.placement import install
from spectp.tensor.wrapper import is_lazy, stored


class Cost(NamedTuple):
    """What a step costs one rank."""

    forward_collectives: int
    forward_bytes: int
    step_collectives: int  # forward and backward
    step_bytes: int
    saved_bytes: int  # activations that are kept for backward


def count_step(model: nn.Module, inputs: object) -> Cost:
    """Runs forward and backward through the first floating point output that has a gradient."""
    weights = {_torch.storage_id(local_tensor(p)) for p in model.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        local = stored(tensor)
        if not is_lazy(tensor) and _torch.storage_id(local) not in weights:
            saved[_torch.storage_id(local)] = local.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call(model, inputs)
    with record_collectives() as records:
        outputs = _torch.tree_leaves(call(model, inputs))
        forward = list(records)
        result = next(out for out in outputs if isinstance(out, torch.Tensor) and out.requires_grad)
        result.backward(torch.ones_like(result))
    sizes = [sum(record.nbytes for record in some) for some in (forward, records)]
    return Cost(len(forward), sizes[0], len(records), sizes[1], sum(saved.values()))


def lay_out_on_meta(model: nn.Module, plan: Plan, pg: ProcessGroup) -> None:
    """Leaves `model`, which should be lazy or meta, with `pg`'s rank's shards and without data."""
    for name, parameter in model.named_parameters():
        shape = plan.layout(name).local_shape(parameter.shape, pg.mesh, pg.rank())
        shard = torch.empty(shape, dtype=parameter.dtype, device="meta")
        vars(parameter).pop("slot", None)
        install(parameter, shard, pg, plan.layout(name), plan[name].compute)
    for tensor in deferred_attributes(model):
        make_real(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def simulate(model: nn.Module, plan: Plan, inputs: object) -> Cost:
    """The first rank's cost."""
    lay_out_on_meta(model, plan, ProcessGroup.simulated(plan.mesh))
    inputs = _torch.tree_map_only(torch.Tensor, (mode := KnownValues()).on_meta, inputs)
    with real_kernels(on_gpu=bool(devices.count())), mode:
        return count_step(model, inputs)
