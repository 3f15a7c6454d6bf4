"""Every patch that these adapters make to another library. Each lasts for one context."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.subclasses import deferring_subclasses
from spectp.deferred.substitution import substituting
from spectp.deferred.tensors import still_building
from spectp.errors import CheckpointError, ShardError
from spectp.hf.lazy_files import LazySafetensors, lazy_torch_load
from spectp.hf.trl_head import SplitHead
from spectp.runtime.parallelize import Parallelizer
from spectp.tensor.classes import ShardedTensor

_WARMUPS = (
    ("transformers.modeling_utils", "caching_allocator_warmup"),
    ("diffusers.models.modeling_utils", "_caching_allocator_warmup"),
)
_GATHERS = ("gather", "gather_object", "pad_across_processes", "reduce")
_DISTRIBUTED_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")


def _patch(stack: ExitStack, owner: object, name: str, replacement: object) -> None:
    """Replaces an attribute until `stack` closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)


@contextmanager
def without_allocator_warmup() -> Iterator[None]:
    """Patches out the loaders' warm-up, which reserves room for the whole model on the GPU."""
    with ExitStack() as stack:
        for home, name in _WARMUPS:
            if home.partition(".")[0] in sys.modules:
                module = importlib.import_module(home)
                if getattr(module, name, None) is not None:
                    _patch(stack, module, name, lambda *_, **__: None)
        yield


@contextmanager
def deferring_weights() -> Iterator[None]:
    """Patches `safetensors.safe_open` and `torch.load` to give deferred tensors."""
    import safetensors.torch

    with (
        substituting(safetensors.safe_open, LazySafetensors),
        substituting(torch.load, lazy_torch_load),
        deferring_subclasses(),
        without_allocator_warmup(),
        still_building(),  # some models' initialisers run on loaded weights too
    ):
        yield


def _modules_of(trainer: object) -> list[Any]:
    return list(dict.fromkeys(sys.modules.get(kind.__module__) for kind in type(trainer).__mro__))


def imported_gathers(trainer: object) -> list[tuple[Any, str]]:
    """Where the trainer's code has imported accelerate's functions, which span all processes."""
    import accelerate.utils

    return [
        (module, name)
        for module in _modules_of(trainer)
        for name in _GATHERS
        if getattr(module, name, None) is getattr(accelerate.utils, name)
    ]


@contextmanager
def loading_into_shards(parallelizer: Parallelizer) -> Iterator[None]:
    """Patches TRL's `create_model_from_path`, so that each rank reads only its own shards."""

    def load(stock: Any, *args: Any, **options: Any) -> Any:
        everyone = parallelizer.commit().everyone
        with propagate_errors(everyone, "loading by name", CheckpointError), deferring_weights():
            model = stock(*args, **options | {"device_map": None})
        parallelizer.parallelize(model)
        return model

    stock = getattr(sys.modules.get("trl.trainer.utils"), "create_model_from_path", None)
    with substituting(stock, load) if stock else nullcontext():
        yield


@contextmanager
def evaluating_on_every_rank(trainer: object) -> Iterator[None]:
    """Patches sentence-transformers' `distributed_evaluation`, which gives ranks other batches."""
    with ExitStack() as stack:
        for module in _modules_of(trainer):
            if (stock := getattr(module, name := "distributed_evaluation", None)) is not None:
                _patch(
                    stack, module, name, lambda model, stock=stock, **_: stock(model, enabled=False)
                )
        yield


@contextmanager
def gathering_over_data_ranks(trainer: Any) -> Iterator[None]:
    """Patches `imported_gathers` to be the methods of the trainer's accelerator."""
    with ExitStack() as stack:
        for module, name in imported_gathers(trainer):
            method = getattr(trainer.accelerator, name)
            _patch(
                stack,
                module,
                name,
                partial(method, reduction="mean") if name == "reduce" else method,
            )
        yield


@contextmanager
def splitting_trl_head() -> Iterator[None]:
    """Patches `trl.trainer.utils._ChunkedLogProbFunction`, if TRL has been imported."""
    module, name = sys.modules.get("trl.trainer.utils"), "_ChunkedLogProbFunction"
    with ExitStack() as stack:
        if isinstance(stock := getattr(module, name, None), type):
            _patch(stack, module, name, SplitHead(stock))
        yield


def _refuse_rows(gather: Any, *args: Any, **options: Any) -> Any:
    given = inspect.signature(gather).bind(*args, **options).arguments
    tensor, group = list(given.values())[1], given.get("group")
    if group in (None, dist.group.WORLD) and tensor.ndim > 1 and tensor.is_floating_point():
        raise ShardError(
            "this loss gathers rows from all processes, and would take the copies on tensor and "
            "context ranks for other samples. Turn its gathering off (a tensor group has its whole "
            "batch already), gather over trainer.pg.dp_process_group(), or pass tp_degree=1"
        )
    return gather(*args, **options)


@contextmanager
def refusing_gathers_over_copies(pg: ProcessGroup) -> Iterator[None]:
    """Patches torch.distributed's all-gathers, where some processes have the same samples."""
    with ExitStack() as stack:
        for name in _DISTRIBUTED_GATHERS if pg.replica.size > 1 else ():
            if (gather := getattr(dist, name, None)) is not None:
                _patch(stack, dist, name, partial(_refuse_rows, gather))
        yield


@contextmanager
def with_addresses(model: nn.Module) -> Iterator[None]:
    """Patches `data_ptr` of each sharded parameter to give a number that tells it apart."""
    with ExitStack() as stack:
        for weight in (p for p in model.parameters() if isinstance(p, ShardedTensor)):
            stack.callback(vars(weight).pop, "data_ptr", None)
            vars(weight)["data_ptr"] = partial(id, weight)
        yield
