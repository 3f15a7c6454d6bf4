"""Records the dataflow of one forward pass, and leaves the model as it found it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch
from spectp.deferred import tape
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import ShardError, expect
from spectp.planner.restoring import restoring
from spectp.tensor.arguments import (
    Args,
    Kwargs,
    map_tensors,
    tensor_arguments,
    tensors_in,
    written_tensors,
)
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.rules import Level, Relation, entry_for

_ADDRESSES = torch.Tensor.data_ptr, torch.Tensor.__dlpack__
_FUSED_LOSS = getattr(F, "linear_cross_entropy", None)  # from torch 2.13
_SMALL = 1 << 16  # a missing tensor of up to this many elements is replaced by a real one


class Value(NamedTuple):
    """One tensor at one time: an op that writes in place makes a new value."""

    id: int
    shape: tuple[int, ...]


class Event(NamedTuple):
    """One op of a trace, with what the registry says of its dims."""

    op: Any
    inputs: list[Value]
    outputs: list[Value]
    rule: Relation | None
    in_place: bool

    @property
    def is_idle(self) -> bool:
        """It makes nothing, as in an expert that got no tokens."""
        return bool(self.outputs) and all(0 in output.shape for output in self.outputs)

    @property
    def name(self) -> str:
        return _torch.op_name(self.op) if isinstance(self.op, _torch.Op) else ""


@dataclass
class Trace:
    parameters: dict[int, str] = field(default_factory=dict)  # names by value id
    events: list[Event] = field(default_factory=list)


def _relation(op: Any, args: Args, kwargs: Kwargs, level: Level | None = None) -> Relation | None:
    """What the dispatcher's registry says of the op's dims."""
    entry = entry_for(op)
    if entry is None or level not in (None, entry.level):
        return None
    answer = entry.answer(op, *args, **kwargs)
    return answer if isinstance(answer, Relation) else None


class _Recorder(_torch.TorchDispatchMode):
    """A dispatch mode that adds each ATen op to the trace."""

    def __init__(self) -> None:
        super().__init__()
        self.trace, self.paused = Trace(), False
        self.placeholders: dict[int, torch.Tensor] = {}  # storages that stand for missing weights
        self.protected: dict[int, torch.Tensor] = {}
        self.backups: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.failed_call: tuple[Args, Kwargs] | None = None
        self._values, self._count = WeakIdKeyDictionary(), 0
        self._generator = torch.Generator().manual_seed(0)

    def value(self, tensor: torch.Tensor, new: bool = False) -> Value:
        if new or tensor not in self._values:
            self._count += 1
            self._values[tensor] = self._count
        return Value(self._values[tensor], tuple(tensor.shape))

    def note(self, op: Any, args: Args, kwargs: Kwargs, rule: Relation | None, run: Any) -> Any:
        inputs = [self.value(tensor) for tensor in tensor_arguments(args, kwargs)]
        result = run()
        outputs = [self.value(tensor, new=True) for tensor in tensors_in([result])]
        in_place = isinstance(op, _torch.Op) and bool(_torch.written_arguments(op))
        self.trace.events.append(Event(op, inputs, outputs, rule, in_place))
        return result

    def __torch_dispatch__(
        self, op: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return self.run(op, args, kwargs)
        with _torch.no_torch_function_or_modes():
            return self.note(
                op, args, kwargs, _relation(op, args, kwargs), lambda: self.run(op, args, kwargs)
            )

    def placeholder_like(self, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.ones((), dtype=like.dtype, device="cpu")
        self.placeholders[_torch.storage_id(tensor)] = tensor
        return tensor.expand(like.shape).detach()

    def is_placeholder(self, tensor: torch.Tensor) -> bool:
        return bool(self.placeholders) and _torch.storage_id(tensor) in self.placeholders

    def noise_like(self, like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape, generator=self._generator, device="cpu").to(like.dtype)

    def run(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs `op`. If a placeholder takes part, the result is made up from its shape."""
        written = written_tensors(op, args, kwargs) if isinstance(op, _torch.Op) else []
        for tensor in written:
            if (owner := self.protected.pop(_torch.storage_id(tensor), None)) is not None:
                self.backups.append((owner, owner.detach().clone()))
        args, kwargs = map_tensors(_value_if_deferred, args, kwargs)
        tensors = tensor_arguments(args, kwargs)
        if not any(map(self.is_placeholder, tensors)) or torch.Tag.data_dependent_output in getattr(
            op, "tags", ()
        ):
            return op(*args, **kwargs)
        if written:
            return written[0]
        args, kwargs = map_tensors(
            lambda t: torch.empty_like(t, device="meta", memory_format=torch.contiguous_format),
            args,
            kwargs,
        )
        shapes = op(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        weights_only = all(self.is_placeholder(t) or not t.ndim for t in tensors)

        def invent(like: torch.Tensor) -> torch.Tensor:
            is_large = weights_only and like.numel() > _SMALL
            return self.placeholder_like(like) if is_large else self.noise_like(like)

        return _torch.tree_map_only(torch.Tensor, invent, shapes)


class _Composites(TorchFunctionMode):
    """Records the functions that run whole on shards as single events."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        try:
            return self._record(function, args, kwargs or {})
        except Exception:
            self._recorder.failed_call = args, kwargs or {}
            raise

    def _record(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Records a function that has a rule of its own as one event, and hides its ATen ops."""
        recorder = self._recorder
        if function is _FUSED_LOSS:  # torch's chunked op would hide the linear layer
            kwargs = kwargs | {"options": None}
        if function in (F.multi_head_attention_forward, _FUSED_LOSS):
            with self:
                return _torch.without_override_check(function)(*args, **kwargs)
        if function in _ADDRESSES:  # for a kernel that torch does not see
            value = recorder.value(args[0])
            recorder.trace.events.append(Event("a raw kernel", [value], [value], None, False))
            if recorder.is_placeholder(args[0]):
                raise ShardError("a raw kernel reads a weight that is not there yet")
        rule = _relation(function, args, kwargs, Level.FUNCTION)
        if rule is None and function is not F.cross_entropy:
            return function(*args, **kwargs)

        def run() -> Any:
            local = getattr(rule, "local", None)
            if local and any(map(recorder.is_placeholder, tensor_arguments(args, kwargs))):
                with _torch.no_dispatch_modes():
                    return recorder.run(local, args, kwargs)
            with _torch.no_dispatch_modes() if _torch.is_higher_order(function) else nullcontext():
                return function(*args, **kwargs)

        recorder.paused = True
        try:
            return recorder.note(function, args, kwargs, rule, run)
        finally:
            recorder.paused = False


def _value_if_deferred(tensor: torch.Tensor) -> torch.Tensor:
    """A lazy buffer's value, unless that takes random draws, which could mean the whole model's."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    if any(node.generator for node in tape.needed([tensor.slot.cell])):
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tape.evaluate(tensor.slot).cpu()


def _is_missing(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DeferredTensor | ShardedTensor) or tensor.is_meta


def call(module: nn.Module, inputs: object) -> Any:
    """Calls `module` on a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        return module(**inputs)
    return module(*inputs) if isinstance(inputs, tuple | list) else module(inputs)


class Tracer:
    """Adds runs of a model, or of its parts, to one trace. `tracing` makes it."""

    def __init__(self, weightless: bool) -> None:
        self.recorder, self._weightless = _Recorder(), weightless
        self.trace = self.recorder.trace
        self.reached: set[str] = set()
        self.progress = 0  # how many ops the last run got through

    def substitute(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, DeferredTensor) and not isinstance(tensor, nn.Parameter):
            return _value_if_deferred(tensor)
        if _is_missing(tensor):
            if not tensor.is_floating_point():
                return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            is_small = tensor.numel() <= _SMALL
            return (self.recorder.noise_like if is_small else self.recorder.placeholder_like)(
                tensor
            )
        return tensor.detach().cpu() if self._weightless else tensor.detach()

    def run(self, module: nn.Module, inputs: object, is_part: bool = False) -> None:
        """A run that fails leaves no events. What a part returns is taken to be needed whole."""
        forms = torch.Tensor | tuple | list | Mapping
        expect(inputs, forms, "example_inputs must be a tensor, a tuple or a dict")
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        inputs = _torch.tree_map_only(torch.Tensor, lambda t: self.substitute(t).clone(), inputs)
        recorder, events, start = self.recorder, self.trace.events, len(self.trace.events)
        recorder.failed_call = None
        try:
            with restoring(module, inputs), _Composites(recorder), recorder:
                output = call(module, inputs)
        except Exception:
            self.progress = len(events) - start
            del events[start:]
            raise
        self._note_reached(events[start:])
        if is_part:
            results = [t for t in _torch.tree_leaves(output) if isinstance(t, torch.Tensor)]
            values = list(map(recorder.value, results))
            events.append(Event("its module's caller", values, values[:1], None, False))

    def _note_reached(self, events: list[Event]) -> None:
        """A parameter counts once it, or what is made of parameters alone, has met some data."""
        origins = {value: {name} for value, name in self.trace.parameters.items()}
        for event in events:
            found = [origins[value.id] for value in event.inputs if value.id in origins]
            if found and len(found) == len(event.inputs):
                origins.update(dict.fromkeys((v.id for v in event.outputs), set().union(*found)))
            elif not event.is_idle:
                self.reached.update(*found)


def drop_our_hooks(module: nn.Module) -> None:
    """For a trial run, within `restoring`."""
    _torch.drop_hooks(module, lambda hook: getattr(hook, "__module__", "").startswith("spectp."))


@contextmanager
def tracing(root: nn.Module) -> Iterator[Tracer]:
    """Within the context, `root` is in eval mode, and placeholders replace its weights."""
    tracer = Tracer(any(map(_is_missing, root.parameters())))
    recorder = tracer.recorder
    with (
        restoring(root) as held,
        _torch.compiler_off(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        recorder.protected |= {_torch.storage_id(tensor): tensor for tensor in held}
        substitutes: dict[int, torch.Tensor] = {}
        for name, parameter in root.named_parameters():
            value = tracer.substitute(parameter)
            substitutes[id(parameter)] = nn.Parameter(value, parameter.requires_grad)
            recorder.trace.parameters[recorder.value(substitutes[id(parameter)]).id] = name
            recorder.protected[_torch.storage_id(value)] = value
        for sub in root.modules():
            sub.training = False
            drop_our_hooks(sub)
            for table in _torch.tensor_tables(sub):
                for key, tensor in table.items():
                    if tensor is not None and id(tensor) not in substitutes:
                        substitutes[id(tensor)] = tracer.substitute(tensor).clone()
                    table[key] = tensor if tensor is None else substitutes[id(tensor)]
        try:
            yield tracer
        finally:
            for tensor, backup in recorder.backups:
                tensor.data.copy_(backup)
