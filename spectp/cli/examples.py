"""Inputs for a model that the command knows only by name."""

from typing import Any

import torch

from spectp.errors import ShardError
from spectp.planner.exploring import explore
from spectp.planner.quantized import as_floats
from spectp.quantized.finding import quantized_weights


def example_of(model: Any, name: str, batch: int = 0, tokens: int = 0) -> dict[str, Any]:
    """The inputs that the planner finds, or else ones with so many samples and tokens."""
    with as_floats(model, list(quantized_weights(model))):
        found = explore(model)
    if found.problem or not found.runs:
        raise ShardError(f"spectp cannot make up inputs for {name!r}: use the Python API")
    inputs = dict(found.runs[0][1])
    if not batch:
        return inputs
    rows = next((len(value) for value in inputs.values() if getattr(value, "ndim", 0)), None)

    def resized(key: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if key.endswith("input_ids") or (key == "attention_mask" and "input_ids" in inputs):
            return torch.full((batch, tokens), int(value.max()), dtype=torch.int64)
        is_batched = value.shape[:1] == (rows,)
        return value[:1].expand(batch, *value.shape[1:]).contiguous() if is_batched else value

    return {key: resized(key, value) for key, value in inputs.items()}
