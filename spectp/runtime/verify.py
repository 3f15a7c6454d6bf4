"""Compares a sharded model with its own unsharded copy."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import nn

from spectp import _torch, devices
from spectp.errors import ShardError
from spectp.planner.trace import call
from spectp.quantized.finding import quantized_weights
from spectp.runtime.guards import remove_hooks
from spectp.tensor.boundaries import full_tensor, local_tensor
from spectp.tensor.classes import ShardedTensor, SpecParameter
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.wrapper import Composite
from spectp.zero import model_state
from spectp.zero.wrapper_module import unwrapped

Outputs = dict[tuple[str, int], list[torch.Tensor]]  # by module name and number of the call


class VerificationError(AssertionError):
    """The sharded model's results are not those of one process."""


def _float_tensors(output: object) -> list[torch.Tensor]:
    leaves = _torch.tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _run(model: nn.Module, inputs: object) -> Outputs:
    """Every module's outputs, in the order they were made; and a backward pass through the last."""
    outputs: Outputs = {}
    calls: Counter[str] = Counter()

    def keep(name: str, output: object) -> None:
        calls[name] += 1
        outputs[name, calls[name]] = [
            full_tensor(t.detach()).clone() for t in _float_tensors(output)
        ]

    with devices.keeping_random_state(model), torch.enable_grad():
        with ExitStack() as hooks:
            for name, sub in model.named_modules():
                hooks.enter_context(
                    sub.register_forward_hook(lambda _, __, out, name=name: keep(name, out))
                )
            results = _float_tensors(call(model, copy.deepcopy(inputs)))
        if not results:
            raise ShardError("the model returned no floating point tensor that could be compared")
        results = [result for result in results if result.requires_grad]
        generator = torch.Generator().manual_seed(0)
        directions = [
            torch.randn(r.shape, generator=generator).to(r.device, r.dtype) for r in results
        ]
        if results:
            torch.autograd.backward(results, directions)
    return outputs


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _distance(actual: torch.Tensor | None, expected: torch.Tensor | None, floor: float) -> float:
    if actual is None or expected is None or actual.shape != expected.shape:
        return 0.0 if actual is expected else torch.inf
    actual, expected = actual.double(), expected.to_dense().double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).masked_fill(same, 0).abs().nan_to_num(torch.inf, torch.inf)
    return float(error.max()) / max(_largest(expected), floor, 1e-30) if error.numel() else 0.0


def _distances(sharded: nn.Module, plain: nn.Module, inputs: object) -> Iterator[tuple[str, float]]:
    """Runs both models. Yields each output's and gradient's distance, in the order computed."""

    def describe(name: str) -> str:
        return f"{name or 'the model'!r} ({type(plain.get_submodule(name)).__name__})"

    found, wanted = _run(sharded, inputs), _run(plain, inputs)
    for key, tensors in wanted.items():
        same_count = len(found.get(key, ())) == len(tensors)
        pairs = zip(found.get(key, ()), tensors, strict=False)
        distance = max((_distance(*pair, 0) for pair in pairs), default=0.0)
        yield f"the output of {describe(key[0])}", distance if same_count else torch.inf
    # Some gradients are zero but for rounding, such as a key's bias's.
    floor = 1e-2 * max(
        (_largest(p.grad.to_dense()) for p in plain.parameters() if p.grad is not None), default=0
    )
    for (name, theirs), ours in reversed(
        list(zip(plain.named_parameters(), sharded.parameters(), strict=True))
    ):
        grad = None if ours.grad is None else full_tensor(ours.grad).to_dense()
        owner, _, own_name = name.rpartition(".")
        yield (
            f"the gradient of {own_name!r} in {describe(owner)}",
            _distance(grad, theirs.grad, floor),
        )


def _whole_parameter(parameter: torch.Tensor) -> torch.Tensor:
    is_split = isinstance(parameter, ShardedTensor | Composite)
    value = full_tensor(parameter.detach()) if is_split else local_tensor(parameter).clone()
    return (
        value if isinstance(value, nn.Parameter) else nn.Parameter(value, parameter.requires_grad)
    )


def verify(model: nn.Module, inputs: object, *, tolerance: float | None = None) -> float:
    """Checks a split model's outputs and gradients against the same model in one process.

    Every rank must call it, and needs room for the whole model. The model is not changed.

    Args:
        model: A model that `init_module` has split.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        tolerance: The largest difference allowed, relative to a tensor's largest entry. By default
            1e-3, or 5e-2 in half precision.

    Returns:
        The largest such difference that was found.

    Raises:
        VerificationError: A difference is too large. The message names the first such module.

    Example:
        >>> spectp.verify(model, {"input_ids": ids})
    """
    model = unwrapped(model)
    pg = group_of_tensors(model.parameters())
    if pg is None:
        raise ShardError("this model is not sharded: call spectp.init_module before spectp.verify")
    whole = {id(p): _whole_parameter(p) for p in model.parameters() if isinstance(p, SpecParameter)}
    plain, sharded = copy.deepcopy(model, whole), copy.deepcopy(model)
    if any(one.format and not one.format._is_differentiable for one in quantized_weights(model)):
        plain.requires_grad_(False), sharded.requires_grad_(False)
    for sub in plain.modules():
        remove_hooks(sub)
    for sub in (*plain.modules(), *sharded.modules()):  # data ranks compare their own gradients
        model_state.remove_hooks(sub)
    if tolerance is None:
        halved = _torch.any_autocast() or any(p.element_size() < 4 for p in model.parameters())
        tolerance = 5e-2 if halved else 1e-3
    names, distances = zip(*_distances(sharded, plain, inputs), strict=True)
    worst = pg.everyone.all_reduce(torch.tensor(distances, device="cpu"), "max").tolist()
    for name, distance in zip(names, worst, strict=True):
        if distance > tolerance:
            raise VerificationError(
                f"{name} is the first to differ from one process: by {distance:.3g} of its largest "
                f"entry, where {tolerance:g} is allowed"
            )
    return float(max(worst))
