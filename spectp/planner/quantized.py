"""A quantised model is planned as if its weights were floats. Then the plan is fitted to them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spectp import _torch
from spectp.errors import ShardError
from spectp.planner.dataflow import ParamDim
from spectp.planner.plan import Plan, PlanEntry
from spectp.planner.restoring import restoring
from spectp.quantized.cutting import fit, steps_of
from spectp.quantized.finding import Found
from spectp.spec.specs import spec_of


def _linear(module: Any, x: Tensor) -> Tensor:
    bias = None if module.bias is None else module.bias.to(x.dtype)
    return F.linear(x, module.weight.to(x.dtype), bias)


@contextmanager
def as_floats(model: nn.Module, found: Sequence[Found]) -> Iterator[None]:
    """Meta tensors stand in for the weights, and linear layers multiply by them as usual."""
    if not found:
        yield
        return
    floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize > 1)
    dtype, placeholders = next(floats, torch.float32), dict[int, Tensor]()
    with restoring(model):
        for one in found:
            module, key = one.module, one.name.rpartition(".")[2]
            shape = one.format.shape if one.format else one.weight.shape
            if isinstance(module, nn.Linear) and key == "weight":
                shape = module.out_features, module.in_features
                module.forward = partial(_linear, module)  # type: ignore[method-assign]
            elif one.format is None and _torch.is_ordinary(one.weight):
                continue
            elif one.format is not None:
                one.format._float_forward(module)
            placeholder = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
            _torch.tensor_tables(module)[0][key] = placeholders.setdefault(
                id(one.weight), placeholder
            )
        yield


def block_sizes(found: Sequence[Found]) -> dict[ParamDim, int]:
    return {
        ParamDim(one.name, dim): step
        for one in found
        for dim, step in enumerate(steps_of(one.format, one.parts) if one.format else ())
        if step and step > 1
    }


def size_ratios(found: Sequence[Found], parameters: Mapping[str, Tensor]) -> dict[str, float]:
    """Each quantised weight's bytes, as a fraction of its float placeholder's."""
    floats = {name: max(placeholder.nbytes, 1) for name, placeholder in parameters.items()}
    return {one.name: _stored_bytes(one) / floats[one.name] for one in found if one.name in floats}


def fitted_to_blocks(plan: Plan, found: Sequence[Found]) -> Plan:
    """Changes the entries that would cut through a quantised block, and corrects their sizes."""
    entries = dict(plan)
    for turn, one in enumerate(one for one in found if one.name in plan):
        entry = plan[one.name]
        if one.format is None:
            if plan.layout(one.name) and entry.note.startswith("plan entry"):
                raise ShardError(
                    f"{one.name!r} is a {one.kind}, which spectp cannot split: pass "
                    f"plan={{{one.name!r}: 'replicate'}}"
                )
            note = f"{one.kind} is not a known format"
            entries[one.name] = PlanEntry(entry.shape, _itemsize(one, entry), note=note)
            continue
        steps = steps_of(one.format, one.parts)
        fitted = fit(entry.shape, steps, plan.layout(one.name), entry.compute, plan.mesh, turn)
        if fitted.reason:
            entry = replace(
                entry,
                spec=spec_of(fitted.layout, len(entry.shape), plan.mesh),
                compute=fitted.compute,
                role="col+gather" if fitted.layout else "whole",
                note=fitted.reason,
            )
        entries[one.name] = replace(entry, itemsize=_itemsize(one, entry))
    return replace(plan, entries=entries)


def _stored_bytes(one: Found) -> int:
    tensors = one.parts.values() or [one.weight]
    return sum(t.numel() * t.itemsize for t in tensors)


def _itemsize(one: Found, entry: PlanEntry) -> float:
    return _stored_bytes(one) / max(prod(entry.shape), 1)
