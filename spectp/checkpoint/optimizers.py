"""How a checkpoint names and holds optimizers, and the tensors that they step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spectp.checkpoint import blocks
from spectp.checkpoint.values import encode

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def as_list(given: Optimizers) -> list[torch.optim.Optimizer]:
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return list(map(blocks.bare_optimizer, listed))


def saved_optimizers(contents: dict[str, Any]) -> list[dict[str, Any]]:
    """Up to version 2, a checkpoint had one optimizer or none."""
    return contents.get("optimizers") or list(filter(None, [contents.get("optimizer")]))


def named_groups(
    model: nn.Module, optimizer: torch.optim.Optimizer, position: int
) -> list[list[tuple[str, Tensor]]]:
    """Each group's parameters. One that is not in the model is named by its place."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        [
            (names.get(id(parameter), f"<optimizer {position}, group {g}, tensor {n}>"), parameter)
            for n, parameter in enumerate(group["params"])
        ]
        for g, group in enumerate(optimizer.param_groups)
    ]


def outside_tensors(model: nn.Module, groups: list[list[tuple[str, Tensor]]]) -> dict[str, Tensor]:
    """The stepped tensors that the model does not hold, such as float32 master copies."""
    own = set(map(id, model.parameters()))
    return {name: tensor for group in groups for name, tensor in group if id(tensor) not in own}


def encode_optimizer(
    model: nn.Module, optimizer: torch.optim.Optimizer, position: int, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Encodes the state by parameter name, whereas the optimizer keeps it by index."""
    saved, named = blocks.optimizer_state(optimizer), named_groups(model, optimizer, position)
    owners = blocks.state_owners(saved, [[name for name, _ in group] for group in named])
    groups = [one | {"params": [owners[i] for i in one["params"]]} for one in saved["param_groups"]]
    outside = {
        name: encode(tensor, f"optimizer/{name}", tensors)
        for name, tensor in outside_tensors(model, named).items()
    }
    return {
        "kind": type(optimizer).__name__,
        "groups": encode(groups, "groups", tensors),
        "state": {
            owners[i]: encode(one, f"optimizer/{owners[i]}", tensors)
            for i, one in saved["state"].items()
        },
    } | ({"parameters": outside} if outside else {})
