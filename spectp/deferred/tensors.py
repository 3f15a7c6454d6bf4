"""Tensors that have a shape, a dtype and a device, and a record of ops in place of data."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from spectp import _torch, devices
from spectp.deferred import tape
from spectp.deferred.tape import Cell, Node, Slot
from spectp.errors import ShardError
from spectp.tensor.arguments import Args, Kwargs, map_tensors, tensor_arguments, written_tensors
from spectp.tensor.classes import SpecParameter

aten = torch.ops.aten
_OVERWRITING = frozenset("normal_ uniform_ zero_ fill_ copy_ bernoulli_ exponential_".split())
_NOT_YET = (
    "this model is lazy: its weights do not exist until it is materialised. Call "
    "spectp.init_module(model) or spectp.checkpoint.load(path, model) before using it"
)


class DeferredTensor(torch.Tensor):
    """A tensor without data. `slot` says where on the tape its value comes from."""

    __torch_function__ = _torch.disabled_torch_function
    slot: Slot

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return _record(func, args, kwargs or {}, building=DeferringMode.depth > 0)

    @property
    def data(self) -> torch.Tensor:
        return _torch.get_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, DeferredTensor):
            value = deferred(value.detach, value, value.device)
        _torch.set_data(self, value)
        self.slot = value.slot

    def _value(self) -> torch.Tensor:
        if DeferringMode.depth == 0 and _is_weight(self):
            raise ShardError(_NOT_YET)
        return tape.evaluate(self.slot)

    def tolist(self) -> Any:
        return self._value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        value = self._value()
        with _torch.no_dispatch_modes():
            return value.numpy(force=force)

    def untyped_storage(self) -> Any:
        """Libraries find ties by comparing addresses, so this has one that no memory has."""
        cell = self.slot.cell
        return SimpleNamespace(data_ptr=lambda: (1 << 62) + id(cell), nbytes=lambda: cell.nbytes)

    def data_ptr(self) -> int:
        offset = self.slot.like.storage_offset() * self.itemsize
        return int(self.untyped_storage().data_ptr() + offset)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardError(_NOT_YET)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        clone.__class__ = type(self)
        state = vars(self).items()
        vars(clone).update(
            {k: copy.deepcopy(v, memo) for k, v in state if k not in ("slot", "_holders")}
        )
        return clone

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


class DeferredParameter(DeferredTensor, SpecParameter):
    def note_holder(self, module: nn.Module) -> None:
        super().note_holder(module)
        self.slot.cell.is_weight = True


class DeferringMode(_torch.TorchDispatchMode):
    """Defers every new tensor."""

    depth = 0

    def __enter__(self) -> Any:
        DeferringMode.depth += 1
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        DeferringMode.depth -= 1
        super().__exit__(*error)

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return _record(func, args, kwargs or {}, building=True)


@contextmanager
def still_building() -> Iterator[None]:
    """Deferred weights may be read and computed with, but new tensors are real."""
    DeferringMode.depth += 1
    try:
        yield
    finally:
        DeferringMode.depth -= 1


def refuse_inside_lazy_context() -> None:
    if DeferringMode.depth:
        raise ShardError("plan and split the model after the lazy ShardInitContext, not inside it")


def _is_weight(tensor: torch.Tensor) -> bool:
    is_parameter = isinstance(tensor, nn.Parameter)
    return isinstance(tensor, DeferredTensor) and (is_parameter or tensor.slot.cell.is_weight)


def _wrap(slot: Slot) -> DeferredTensor:
    like = slot.like
    tensor: DeferredTensor = _torch.make_wrapper(
        DeferredTensor,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=slot.cell.device,
    )
    tensor.slot = slot
    return tensor


def _new_slot(like: torch.Tensor, device: torch.device, is_weight: bool = False) -> Slot:
    return Slot(Cell(like.untyped_storage().nbytes(), device, is_weight=is_weight), like)


def deferred(
    load: Callable[[], torch.Tensor], like: torch.Tensor, device: torch.device
) -> DeferredTensor:
    """A lazy tensor with the value of `load()`, which is copied unless `like` is meta."""
    with _torch.no_dispatch_modes():
        slot = _new_slot(torch.empty(like.shape, dtype=like.dtype, device="meta"), device)
    op = load if like.is_meta else lambda: load().clone()
    slot.cell.writers.append(Node(op, ((), {}), [], [slot], [slot.cell]))
    return _wrap(slot)


def make_real(tensor: torch.Tensor, value: torch.Tensor | None = None) -> None:
    """Turns a lazy tensor into an ordinary one in place, with `value` or else its own."""
    slot = vars(tensor).pop("slot")
    if value is None:
        slot.cell.real = value = tape.evaluate(slot)  # so that views of one cell stay views
    kind = SpecParameter if isinstance(tensor, nn.Parameter) else torch.Tensor
    kind = getattr(tensor, "stands_for", kind)
    _torch.swap_contents(tensor, _torch.make_subclass(kind, value, tensor.requires_grad))


def _run_now(op: _torch.Op, args: Args, kwargs: Kwargs, generator: torch.Generator | None) -> Any:
    """Runs an op that cannot be deferred, because it reads values or writes to a real tensor."""
    originals = {}

    def value(tensor: torch.Tensor) -> torch.Tensor:
        real = tape.evaluate(tensor.slot) if isinstance(tensor, DeferredTensor) else tensor
        originals[id(real)] = tensor
        return real

    real_args, real_kwargs = map_tensors(value, args, kwargs)
    if generator is not None:
        tape.catch_up(generator)
    result = op(*real_args, **real_kwargs)
    for real in written_tensors(op, real_args, real_kwargs):
        target = originals[id(real)]
        if isinstance(target, DeferredTensor) and target.slot.cell.real is None:
            _record(aten.copy_.default, (target, real), {}, building=True)
    return originals.get(id(result), result)


def _record(op: _torch.Op, args: Args, kwargs: Kwargs, building: bool) -> Any:
    """Puts an op on the tape, and returns deferred results. One that cannot wait runs now."""
    tensors, written = tensor_arguments(args, kwargs), written_tensors(op, args, kwargs)
    lazies = [tensor for tensor in tensors if isinstance(tensor, DeferredTensor)]
    device = torch.device(
        kwargs.get("device")
        or max((t.device for t in tensors), key=lambda d: d.type != "cpu", default="cpu")
    )
    if device.index is None and device.type == devices.kind():
        device = devices.own()
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if device.type == "meta" or (tensors and not lazies and not is_random):
        args, kwargs = map_tensors(
            lambda t: t.slot.like if isinstance(t, DeferredTensor) else t, args, kwargs
        )
        return op(*args, **kwargs)
    generator = (
        (kwargs.get("generator") or devices.default_generator(device)) if is_random else None
    )
    weights = any(map(_is_weight, lazies))
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    meets_data = any(not isinstance(t, DeferredTensor) and t.ndim for t in tensors) and not written
    if not building and weights and (reads_values or meets_data):
        raise ShardError(_NOT_YET)
    if (
        reads_values
        or kwargs.get("generator") is not None  # a generator of the user's must really advance
        or not all(isinstance(tensor, DeferredTensor) for tensor in written)
        or any(tensor.slot.cell.real is not None for tensor in lazies)
        or (not building and meets_data)
    ) and not op.is_view:
        return _run_now(op, args, kwargs, generator)
    meta_args, meta_kwargs = map_tensors(_placeholder, args, kwargs)
    if "device" in kwargs or not tensors:
        meta_kwargs = meta_kwargs | {"device": "meta"}
    try:
        shapes = op(*meta_args, **meta_kwargs)
    except NotImplementedError:
        return _run_now(op, args, kwargs, generator)
    if op.is_view:
        cell = lazies[0].slot.cell
        return _torch.tree_map_only(torch.Tensor, lambda like: _wrap(Slot(cell, like)), shapes)
    if torch.Tag.inplace_view in op.tags:
        _torch.restride_wrapper(args[0], shapes.shape, shapes.stride())
        args[0].slot = Slot(args[0].slot.cell, shapes)
        return args[0]
    return _append(op, args, kwargs, shapes, device, generator, weights and not building)


def _placeholder(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.slot.like.detach() if isinstance(tensor, DeferredTensor) else tensor.to("meta")


def _append(
    op: _torch.Op,
    args: Args,
    kwargs: Kwargs,
    shapes: Any,
    device: torch.device,
    generator: torch.Generator | None,
    is_weight: bool,
) -> Any:
    """Adds the node for an op that is no view. `shapes` is its result on meta tensors."""
    written, name = written_tensors(op, args, kwargs), _torch.op_name(op)
    read = [t for t in tensor_arguments(args, kwargs) if isinstance(t, DeferredTensor)]
    replaces = []
    if name in _OVERWRITING and args[0].slot.fills_cell:
        replaces, read = [args[0].slot.cell], read[1:]
    elif name.endswith("_like") or name.startswith("new_"):
        read = []
    made: list[Slot | None] = []

    def lazy(like: torch.Tensor) -> DeferredTensor:
        made.append(slot := _new_slot(like, device, is_weight))
        return _wrap(slot)

    if not written:
        result = _torch.tree_map_only(torch.Tensor, lazy, shapes)
    elif isinstance(shapes, torch.Tensor):
        result = written[0]
    else:
        result = None if shapes is None else tuple(written)
    created = [slot.cell for slot in made if slot is not None]
    arguments = map_tensors(
        lambda t: t.slot if isinstance(t, DeferredTensor) else t.clone(), args, kwargs
    )
    node = Node(op, arguments, [tensor.slot.cell for tensor in read], made, replaces + created)
    for cell in {*created, *(tensor.slot.cell for tensor in written)}:
        cell.writers.append(node)
    if generator is not None:
        tape.chain(node, generator)
    return result
