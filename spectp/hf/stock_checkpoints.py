"""Reads the parts of the stock Trainer's and Accelerator's checkpoints that their own code cannot.

They name a random state's file by process index, which here counts tensor ranks too.
"""

import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file
from torch import nn
from transformers.trainer_pt_utils import safe_globals

from spectp import devices
from spectp.checkpoint.blocks import ties
from spectp.errors import CheckpointError


def _restore_random(folder: str, names: Iterable[str], keys: Sequence[str], data_rank: int) -> None:
    """From the first file that exists. `keys` are Python's, NumPy's, the CPU's and the devices'."""
    if path := next(filter(Path.exists, (Path(folder, name) for name in names)), None):
        with safe_globals():
            of_python, of_numpy, of_cpu, of_devices = map(
                torch.load(path, weights_only=True).get, keys
            )
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
        torch.set_rng_state(of_cpu)
        if of_devices is not None and devices.count():
            listed = of_devices if isinstance(of_devices, list) else [of_devices]
            devices.default_generator(devices.own()).set_state(listed[data_rank % len(listed)])


def restore_trainer_random(folder: str, data_rank: int) -> None:
    names = f"rng_state_{data_rank}.pth", "rng_state.pth", "rng_state_0.pth"
    _restore_random(folder, names, ("python", "numpy", "cpu", f"{devices.kind()}"), data_rank)


def restore_accelerator_random(folder: str, data_rank: int) -> None:
    names = f"random_states_{data_rank}.pkl", "random_states_0.pkl"
    keys = "random_state", "numpy_random_seed", "torch_manual_seed"
    _restore_random(folder, names, (*keys, f"torch_{devices.kind()}_manual_seed"), data_rank)


def _numbered(stem: str, index: int) -> str:
    return f"{stem}_{index}" if index else stem


def _weights(folder: Path, index: int, model: nn.Module) -> dict[str, Any]:
    """safetensors keeps one name of each tied weight, so the others are added again."""
    file = folder / f"{_numbered('model', index)}.safetensors"
    other = folder / f"{_numbered('pytorch_model', index)}.bin"
    if not (file.exists() or other.exists()):
        raise CheckpointError(f"{str(folder)!r} has neither a manifest.json nor {file.name}")
    found = load_file(file) if file.exists() else torch.load(other, "cpu", weights_only=True)
    own = model.state_dict(keep_vars=True)
    tied = ties(own)
    by_first = {tied.get(name, name): value for name, value in found.items()}
    odd = {tied.get(name, name) for name in own} ^ by_first.keys()
    if odd:
        raise CheckpointError(f"{str(folder)!r} does not match the model, as in {min(odd)!r}")
    return {name: by_first[tied.get(name, name)] for name in own}


def load_accelerator_weights(folder: Path, models: list[nn.Module], optimizers: list[Any]) -> None:
    for index, model in enumerate(models):
        model.load_state_dict(_weights(folder, index, model))
    for index, optimizer in enumerate(optimizers):
        file = folder / f"{_numbered('optimizer', index)}.bin"
        optimizer.load_state_dict(torch.load(file, "cpu", weights_only=True))
