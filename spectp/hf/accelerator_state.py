"""An Accelerator's `save_state` and `load_state`.

Models and optimizers go to a spectp checkpoint. accelerate writes the rest, in its own files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
from torch import Tensor, nn

from spectp import _torch, checkpoint
from spectp.checkpoint.blocks import bare_optimizer
from spectp.checkpoint.folder import MANIFEST, read_manifest
from spectp.checkpoint.library_format import is_newer_than_checkpoint, showing, weight_files
from spectp.comm.process_group import ProcessGroup
from spectp.hf.sample_order import loader_state, resume_loader
from spectp.hf.stock_checkpoints import load_accelerator_weights, restore_accelerator_random
from spectp.quantized.finding import stored_tensors
from spectp.runtime import data_ranks, random_state
from spectp.tensor.boundaries import full_tensor, local_tensor, redistribute
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.wrapper import layout_of
from spectp.zero.wrapper_module import unwrapped


def _on_host(tensor: Tensor) -> Tensor:
    return full_tensor(tensor.detach()).cpu()


class _Registered:
    """A registered object, such as an EMA, whose sharded tensors are whole in accelerate's file."""

    def __init__(self, inner: Any, is_writer: bool) -> None:
        self._inner, self._is_writer = inner, is_writer

    def state_dict(self) -> Any:
        def gathered(tensor: Tensor) -> Tensor | None:
            whole = _on_host(tensor)
            return whole if self._is_writer else None

        state = self._inner.state_dict()
        return _torch.tree_map_only(ShardedTensor, gathered, state) if _sharded(state) else state

    def load_state_dict(self, state: object) -> None:
        present = _sharded(self._inner.state_dict())

        def laid_out(path: Any, value: Any) -> Any:
            like = present.get(path)
            if like is None or getattr(value, "shape", None) != like.shape:
                return value
            return redistribute(value.to(like.device), layout_of(like), like._meta.pg)

        self._inner.load_state_dict(
            _torch.tree_map_with_path(laid_out, state) if present else state
        )


def _sharded(state: object) -> dict[Any, ShardedTensor]:
    leaves = _torch.tree_leaves_with_path(state)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, ShardedTensor)}


class SavingState(accelerate.Accelerator):
    """The part of `Accelerator` that saves and loads."""

    @property
    def pg(self) -> ProcessGroup:
        raise NotImplementedError

    @contextmanager
    def _hiding_weights(self, **hooks: Any) -> Iterator[None]:
        """accelerate sees no models or optimizers meanwhile, and only the given tables of hooks."""
        data_ranks.barrier(self.pg)
        objects = [_Registered(one, self.is_local_main_process) for one in self._custom_objects]
        shown = {"_models": [], "_optimizers": [], "_custom_objects": objects} | hooks
        before = {name: vars(self)[name] for name in shown}
        self.__dict__.update(shown)
        try:
            yield
        finally:
            self.__dict__.update(before)

    def _as_one_model(self) -> nn.Module:
        inner = list(dict.fromkeys(map(unwrapped, self._models)))
        return inner[0] if len(inner) == 1 else nn.ModuleList(inner)

    def save_state(self, output_dir: Any = None, *args: Any, **options: Any) -> Any:
        """As accelerate's. All ranks must call it. Hooks see whole weights in state dicts."""
        models, optimizers, model = self._models, self._optimizers, self._as_one_model()
        hooks = list(self._save_model_state_pre_hook.values())

        def save(_: Any, __: Any, folder: str) -> None:
            extra = {"loaders": list(map(loader_state, self._dataloaders))}
            checkpoint.save(folder, model, optimizers, extra=extra)
            if hooks:
                # A hook usually writes on the main process alone, where it could not gather.
                with _whole_state_dicts(model):
                    given, weights = list(models), [unwrapped(one).state_dict() for one in models]
                    for hook in hooks:
                        hook(given, weights, folder)

        with self._hiding_weights(_save_model_state_pre_hook={0: save}):
            folder = super().save_state(output_dir, *args, **options)
        self.wait_for_everyone()
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **options: Any) -> None:
        """Takes what `save_state` wrote, or accelerate's own, on any number of ranks."""
        models, optimizers, model = self._models, self._optimizers, self._as_one_model()
        hooks, loaded = list(self._load_model_state_pre_hook.values()), dict[str, Any]()

        def load(_: Any, folder: str) -> None:
            remaining = list(models)
            for hook in hooks:
                hook(remaining, folder)
            if _is_stock(Path(folder)):
                load_accelerator_weights(Path(folder), list(map(unwrapped, remaining)), optimizers)
                restore_accelerator_random(folder, self.pg.dp_local_rank())
                data_ranks.seed_apart(self.pg)
                loaded["extra"] = {"loaders": []}
            else:
                with _keeping([one for one in models if one not in remaining]):
                    loaded["extra"] = _load(folder, model, optimizers)
            loaded["random"] = random_state.capture()

        with self._hiding_weights(_load_model_state_pre_hook={0: load}):
            super().load_state(input_dir, *args, **options)
        # accelerate has restored a state by process index, which may not fit this mesh.
        random_state.restore(loaded["random"])
        for loader, state in zip(self._dataloaders, loaded["extra"]["loaders"], strict=False):
            resume_loader(loader, state)


@contextmanager
def _whole_state_dicts(model: nn.Module) -> Iterator[None]:
    tensors = stored_tensors([*model.parameters(), *model.buffers()])
    wholes = {id(one): _on_host(one) for one in tensors if isinstance(one, ShardedTensor)}
    with showing(model, lambda tensor: wholes.get(id(tensor), tensor.detach())):
        yield


@contextmanager
def _keeping(models: list[nn.Module]) -> Iterator[None]:
    """A hook pops the models that it has loaded itself, so their weights must stay as they are."""
    tensors = [t for one in models for t in stored_tensors([*one.parameters(), *one.buffers()])]
    kept = [local_tensor(tensor).to("cpu", copy=True) for tensor in tensors]
    yield
    for tensor, shard in zip(tensors, kept, strict=True):
        local_tensor(tensor).detach().copy_(shard)


def _is_stock(folder: Path) -> bool:
    is_newer = is_newer_than_checkpoint(folder.glob("optimizer*.bin"), folder)
    return is_newer or (bool(weight_files(folder)) and not (folder / MANIFEST).exists())


def _load(folder: str, model: nn.Module, optimizers: list[Any]) -> dict[str, Any]:
    if not isinstance(read_manifest(Path(folder))["extra"], list):
        return dict(checkpoint.load(folder, model, optimizers))
    # An older save_state kept the first optimizer that fits the model, and a list of other states.
    own, bare = set(map(id, model.parameters())), list(map(bare_optimizer, optimizers))
    fits = (o for o in bare if all(id(p) in own for g in o.param_groups for p in g["params"]))
    first = next(fits, None)
    states = checkpoint.load(folder, model, first)
    for other, state in zip((one for one in bare if one is not first), states, strict=True):
        other.load_state_dict(state)
    return {"loaders": []}
