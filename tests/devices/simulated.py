"""A second device, "sim", that behaves like a GPU where spectp can tell the difference.

Its memory is the host's and its kernels are the CPU's. But an op that mixes devices fails, whatever
would make the host wait for a GPU is logged, backward runs in a thread of its own, and its
collectives look like NCCL's. It counts the memory that it holds, a copy to the host on a second
stream arrives only when it is waited for, and it refuses what CUDA is known to refuse.

Call `install()` in a new process, before any backward pass.
"""

import os
import threading
import traceback
import types
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from spectp._torch import hidden_from_compiler

aten, KEY, CPU = torch.ops.aten, "PrivateUse1", torch._C.DispatchKey.CPU
waits = []  # for each time that the host would have waited: the op, and the file that called it
_READ_VALUES = "_local_scalar_dense equal nonzero masked_select _unique2 unique_dim "
_READ_VALUES += "unique_consecutive bincount"
_TAKE_HOST_INDICES = "index", "index_put_", "_index_put_impl_"
_libraries = []
chosen = []  # the devices that have been set
collectives = []  # the name of each
_communicators = set()  # each group, with each collective that it has run
_pinned = weakref.WeakSet()  # of storages
_thread = threading.local()
_FUSED = "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"


class Memory:
    """The bytes that tensors on the device hold. What they free stays in torch's cache."""

    def __init__(self):
        self.held = self.peak = 0
        self.has_cache, self._users = False, Counter()

    def allocate(self, storage, address, nbytes):
        self._users[address] += 1
        self.held += nbytes * (self._users[address] == 1)
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._free, address, nbytes).atexit = False

    def _free(self, address, nbytes):
        self._users[address] -= 1
        if not self._users[address]:
            del self._users[address]
            self.held, self.has_cache = self.held - nbytes, True

    def empty_cache(self):
        self.has_cache = False


memory = Memory()


def _refuse_in_capture(what):
    if module.is_capturing:
        raise RuntimeError(f"{what} is not permitted while a stream is being captured")


def _set_device(index):
    _thread.has_device = True
    chosen.append(index)


class Stream(torch.Stream):
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __new__(cls):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=0)

    def __init__(self):
        self.awaited, self.recorded, self.is_stuck = [], [], False
        self.copies = []  # to the host, which have not arrived yet

    def wait_stream(self, other):
        self.awaited.append(other)

    wait_event = wait_stream


class Event:
    """Is done from the second time that it is asked, so that nothing can rely on the first."""

    def __init__(self, *_, **__):
        self.stream, self.was_asked = None, False

    def record(self, stream=None):
        self.stream, self.was_asked = stream or module.current_stream(), False

    def query(self):
        is_new_thread = threading.current_thread().name.startswith("spectp")
        if is_new_thread and not getattr(_thread, "has_device", False):
            raise RuntimeError("this thread has set no device, and makes a context on device 0")
        was_asked, self.was_asked = self.was_asked, True
        return self.stream is None or (was_asked and not self.stream.is_stuck)

    def synchronize(self):
        _note_wait("an event")
        self.was_asked = True
        while self.stream is not None and self.stream.copies:
            target, value = self.stream.copies.pop(0)
            target.data.copy_(value)


class Generator:
    """Like Philox, a seed and an offset."""

    seed = offset = 0
    device = "sim"

    def manual_seed(self, seed):
        _refuse_in_capture("reseeding a generator")
        self.seed, self.offset = seed % 2**63, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset

    def get_state(self):
        return torch.tensor([self.seed, self.offset], device="cpu").view(torch.uint8)

    def set_state(self, state):
        self.seed, self.offset = state.view(torch.int64).tolist()

    @contextmanager
    def drawing(self):
        kept = torch.get_rng_state()
        torch.default_generator.manual_seed(hash((self.seed, self.offset)) % 2**31)
        self.offset += 4
        try:
            yield
        finally:
            torch.set_rng_state(kept)


@contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


_generator, _streams = Generator(), [Stream()]
module = types.ModuleType("torch.sim")
vars(module).update(
    Event=Event,
    Stream=Stream,
    default_generators=(_generator,),
    is_capturing=False,
    stream=_on_stream,
    current_stream=lambda device=None: _streams[-1],
    is_current_stream_capturing=lambda: module.is_capturing,
    manual_seed_all=_generator.manual_seed,
    get_rng_state=lambda device=None: _generator.get_state(),
    set_rng_state=lambda state, device=None: _generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    synchronize=lambda device=None: _note_wait("synchronize"),
    is_available=lambda: True,
    is_initialized=lambda: bool(chosen),
    set_device=_set_device,
    empty_cache=memory.empty_cache,
    **dict.fromkeys(("init", "_is_in_bad_fork"), lambda: None),
    get_device_properties=lambda index: types.SimpleNamespace(uuid=module.uuid or os.getpid()),
    uuid=None,  # set it to make the ranks share one device
    current_device=lambda: 0,
    device_count=lambda: 1,
)


def _note_wait(what):
    _refuse_in_capture(what)
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    callers = (file for file in files if file != __file__ and "/torch/" not in file)
    waits.append((what, next(callers, "backward")))


def _on_device(host):
    own = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), torch.device("sim", 0), own.nbytes()
    )
    storage.host = own
    memory.allocate(storage, own.data_ptr(), own.nbytes())
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), storage, host)


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset._op_dk(CPU, tensor, storage, *place)
    return tensor


def _on_host(tensor):
    if tensor.device.type != "sim":
        return tensor
    storage = tensor.untyped_storage()
    own = storage.host if storage.nbytes() else torch.UntypedStorage(0, device="cpu")
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(own, tensor.storage_offset(), tensor.shape, tensor.stride())


def _check(op, name, args, tensors):
    checked = [args[0], *args[2:3]] if name in _TAKE_HOST_INDICES else tensors
    if any(isinstance(t, torch.Tensor) and t.is_cpu and t.ndim for t in checked):
        raise RuntimeError(f"{op}: expected all tensors to be on one device, found sim and cpu")
    for row in zip(*filter(None, args[:3]), strict=True) if name in _FUSED else ():
        if (
            len({tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n != 1) for t in row})
            > 1
        ):
            raise RuntimeError(f"{op}: params, grads and state must have the same strides")
    if name in ("_scaled_mm", "_int_mm") and any(size % 16 for size in args[1].shape):
        raise RuntimeError(f"{op}: the weight's sizes must be multiples of 16")
    has_mask = name in _TAKE_HOST_INDICES and any(
        index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1]
    )
    if has_mask or name in _READ_VALUES.split() or op is aten.repeat_interleave.Tensor:
        _note_wait(name)


def _run(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    _check(op, name, args, tensors)
    hosts = {id(tensor): _on_host(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda t: hosts[id(t)], (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    with torch.autocast("cpu", enabled=False), torch._C._DisableTorchDispatch():
        if torch.Tag.nondeterministic_seeded in op.tags:
            with _generator.drawing():
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
    originals = {id(hosts[id(tensor)]): tensor for tensor in tensors}
    for tensor in tensors:
        if tensor.shape != (host := hosts[id(tensor)]).shape:  # out= has been resized
            _point(tensor, _on_device(host).untyped_storage(), host)
    return tree_map_only(
        torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else _on_device(t), result
    )


def _copy(source, target, non_blocking=False):
    if source.device.type != target.device.type and not non_blocking and target.numel():
        _note_wait(f"a copy to {target.device.type}")
    if non_blocking and target.is_pinned() and (stream := _streams[-1]) is not _streams[0]:
        stream.copies.append((target, _on_host(source).clone()))
        target.data.fill_(torch.nan)
    else:
        _on_host(target).copy_(_on_host(source))
    return target


def _converted(tensor, non_blocking=False, **options):
    """As torch's own, but that one asks for pinned memory."""
    result = torch.empty_like(tensor, **options | {"pin_memory": None})
    return result.copy_(tensor, non_blocking)


def _empty_strided(*args, pin_memory=False, stock=torch.empty_strided, **options):
    """torch has no allocator of pinned memory for this device."""
    tensor = stock(*args, **options)
    if pin_memory:
        _pinned.add(tensor.untyped_storage())
    return tensor


def _record_stream(tensor, stream):
    module.current_stream().recorded.append(tensor.untyped_storage().data_ptr())


def _collective(op):
    def run(*args, **kwargs):
        originals, name = {}, op._schema.name.partition("::")[2]
        group = next(one for one in args if isinstance(one, torch.ScriptObject))
        key = torch.distributed.ProcessGroup.unbox(group).group_name, name
        if key not in _communicators and memory.has_cache:
            raise RuntimeError(f"{op}: NCCL needs buffers, and torch's cache may hold all memory")
        _communicators.add(key)
        collectives.append(name)

        def on_host(tensor):
            assert tensor.device.type == "sim" and tensor.is_contiguous(), f"{op}: a bad buffer"
            host = _on_host(tensor)
            originals[id(host)] = tensor, host
            return host

        result = op(*tree_map_only(torch.Tensor, on_host, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda host: originals[id(host)][0], result)

    return run


def _lowering(op):
    def lowered(tensor):
        return tensor.to(torch.get_autocast_dtype("sim")) if tensor.is_floating_point() else tensor

    def run(*args, **kwargs):
        with torch.autocast("sim", enabled=False):
            return op(*tree_map_only(torch.Tensor, lowered, args), **kwargs)

    return run


def _lstm_cell(of_input, of_hidden, cell, *biases):
    gates = of_input + of_hidden + sum(bias for bias in biases if bias is not None)
    into, kept, new, out = gates.chunk(4, 1)
    cell = kept.sigmoid() * cell + into.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, gates


def _deepcopy(tensor, memo, stock=torch.Tensor.__deepcopy__):
    """torch would copy the storage, for which this device has no allocator."""
    return tensor.detach().clone() if tensor.device.type == "sim" else stock(tensor, memo)


def _unseen(kernel):
    """Modes and subclasses see none of what a real kernel does."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return kernel(*args, **kwargs)

    return hidden_from_compiler(run)


def _register(namespace, kernels, key=KEY):
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    for op, kernel in kernels.items():
        library.impl(op, _unseen(kernel) if key == KEY else kernel, key)


def install():
    _setup_privateuseone_for_python_backend("sim", module)
    _libraries.append(fallback := torch.library.Library("_", "IMPL"))
    fallback.fallback(_unseen(_run), KEY)
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    views = [
        view.default for view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold)
    ]
    views.append(aten.set_.source_Storage_storage_offset)
    kernels = {op: partial(op._op_dk, CPU) for op in views}
    kernels |= {aten._copy_from.default: _copy, aten._to_copy.default: _converted}
    kernels[aten.is_set_to.default] = lambda a, b: _on_host(a).is_set_to(_on_host(b))
    kernels[aten.record_stream.default] = _record_stream
    _register("aten", kernels)
    products = aten.linear, aten.matmul, aten.addmm, aten.scaled_dot_product_attention
    _register("aten", {p.default: _lowering(p.default) for p in products}, "AutocastPrivateUse1")
    _register("aten", {aten._thnn_fused_lstm_cell.default: _lstm_cell}, "AutogradPrivateUse1")
    torch.Tensor.__deepcopy__, torch.empty_strided = _deepcopy, _empty_strided
    torch.Tensor.is_pinned = lambda tensor: tensor.is_cpu and tensor.untyped_storage() in _pinned
    torch.distributed.Backend.default_device_backend_map["sim"] = "gloo"
    names = "allreduce_ _allgather_base_ _reduce_scatter_base_ alltoall_base_ broadcast_ reduce_"
    ops = [getattr(torch.ops.c10d, name).default for name in names.split()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # these replace kernels that would ask for a real back end
        _register("c10d", {op: _collective(op) for op in ops})
        # `Module.to` then keeps its parameter objects, as it does between the CPU and CUDA.
        compatible = {
            aten._has_compatible_shallow_copy_type.default: lambda a, b: a.layout == b.layout
        }
        _register("aten", compatible, "CompositeImplicitAutograd")
