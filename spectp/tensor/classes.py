"""The tensor classes.

* `SpecTensor` and `SpecParameter` are what users see. As such they are replicated: ordinary storage
  that remembers a spec, with no dispatch and no cost.
* `ShardedTensor` and `ShardedParameter` are their split forms: wrappers that report the whole shape
  and hold this rank's shard in `_local`. Setting a spec moves a tensor between the two forms.
* A `LazyView` is a view that no layout can express. It gathers when read and writes back.

`_meta` and `_local` are private to the package, not to one file.
"""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any, NoReturn

import torch
from numpy.typing import DTypeLike, NDArray
from torch import nn
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from spectp import _torch, call_stack
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.mesh import LOCAL, Mesh
from spectp.spec.specs import ComputeSpec, DistSpec, ReplicaSpec, spec_of
from spectp.tensor import (
    boundaries,
    data_operands,
    dcp,
    dispatch,
    flattening,
    lazy_view,
    placement,
    unshard,
)
from spectp.tensor.arguments import Args, Kwargs, OpLike
from spectp.tensor.incompatible_wrappers import refuse_incompatible_wrappers
from spectp.tensor.meta import TensorSpec
from spectp.tensor.wrapper import CLASSES, Sharded, stored

# Attributes that belong to one tensor object and are not copied to another.
_OWN_STATE = (
    "_meta _local _declared _holders _param_source _compute_dtype _source _chain _uses _viewed "
    "_guarded_shape _data_counter _is_tied_by_memory"
)


def _empty_on_device_of(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False), _torch.no_dispatch_modes():
        return torch.empty(0, device=stored(tensor).device)


class SpecTensor(torch.Tensor):
    """A tensor that acts as the whole, although this rank may store only a shard of it.

    Args:
        tensor: The whole value, which must be the same on every rank.
        spec: How to split it. By default it stays as it is.

    Raises:
        ShardError: The spec does not fit the tensor's shape or the group.

    Example:
        >>> spec = TensorSpec(ProcessGroup(), ShardSpec([0], [2]))
        >>> x = SpecTensor(torch.ones(9, 4), spec)  # rank 0 stores 5 rows, and rank 1 stores 4
    """

    __torch_function__ = _torch.disabled_torch_function
    # As last set. Unlike a Meta's layout, this one keeps splits over a single rank.
    _declared = placement.NOWHERE
    _public_name = "SpecTensor"
    # Writes through `.data` bump the version of this empty tensor. See `count_data_writes`.
    _data_counter: torch.Tensor | None = None

    def __new__(cls, tensor: torch.Tensor, spec: TensorSpec | None = None) -> Any:
        return placement.as_spec_tensor(tensor, spec)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @staticmethod
    def from_local(local: torch.Tensor, spec: TensorSpec, shape: tuple[int, ...]) -> SpecTensor:
        """Makes a tensor from the ranks' shards, without communication. It is differentiable.

        Args:
            local: This rank's shard.
            spec: How the tensor is split.
            shape: The shape of the whole tensor.

        Returns:
            The tensor of which `local` is a shard.

        Raises:
            ShardError: `local` does not have the shape that `spec` gives this rank.
        """
        return placement.from_shard(local, spec, shape)

    @property
    def pg(self) -> ProcessGroup | None:
        """The group that holds the tensor, or None if it has not been given one."""
        return placement.placement(self)[0]

    @property
    def dist_spec(self) -> DistSpec:
        """The ShardSpec or ReplicaSpec that says how the tensor is stored."""
        pg, layout, _ = placement.placement(self)
        return spec_of(layout.without(LOCAL), self.ndim, pg.mesh if pg else Mesh(1))

    @property
    def compute_spec(self) -> ComputeSpec | None:
        """How ops on this tensor compute, if it is a split weight."""
        return placement.placement(self)[2]

    def redistribute(self, dist_spec: DistSpec, pg: ProcessGroup | None = None) -> SpecTensor:
        """Splits the same value in another way. Every rank must call it. It is differentiable.

        Args:
            dist_spec: The new split.
            pg: The new group. By default the tensor's own.

        Returns:
            A tensor with the same value and the new spec.
        """
        return placement.as_spec_tensor(
            self, TensorSpec(pg or self.pg or ProcessGroup(), dist_spec)
        )

    def to_replicate(self) -> SpecTensor:
        """Returns the same value, whole on every rank. Every rank must call it."""
        return self.redistribute(ReplicaSpec())

    def set_dist_spec(self, dist_spec: DistSpec) -> None:
        """Redistributes a leaf tensor in place. Its hooks, its gradient and its ties stay.

        Args:
            dist_spec: The new split.
        """
        self.set_tensor_spec(dist_spec, self.compute_spec)

    def set_tensor_spec(
        self,
        dist_spec: DistSpec | None,
        compute_spec: ComputeSpec | None = None,
        pg: ProcessGroup | None = None,
    ) -> None:
        """Sets both specs of a leaf tensor, in place. Every rank must call it.

        Args:
            dist_spec: The new split, or None to keep the present one.
            compute_spec: How ops on the tensor compute.
            pg: The new group. By default the tensor's own.

        Raises:
            ShardError: The tensor is not a leaf, or the spec does not fit it.
        """
        dist_spec = self.dist_spec if dist_spec is None else dist_spec
        spec = TensorSpec(pg or self.pg or ProcessGroup(), dist_spec, compute_spec)
        placement.set_layout(
            self, spec.pg, dist_spec.resolve(self.shape, spec.pg.mesh), compute_spec
        )

    @property
    def data(self) -> torch.Tensor:
        with _torch.no_torch_function():
            data = _torch.get_data(self)
        if self._data_counter is None or is_dynamo_compiling() or isinstance(self, Sharded):
            return data
        is_countable = self._data_counter.device == data.device and not data.is_inference()
        return _torch.with_version_of(data, self._data_counter) if is_countable else data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(self, ShardedParameter):
            refuse_incompatible_wrappers()
        vars(self).pop("_viewed", None)
        if data_operands.is_sharded_gradient(self):
            value = data_operands.averaged(value, self.pg)  # type: ignore[arg-type]
        if not unshard.assign_in_model(self, value):
            placement.set_data(self, value)
        if self._data_counter is not None:
            self._count_assignment()

    @_torch.hidden_from_compiler
    def _count_assignment(self) -> None:
        assert self._data_counter is not None
        counter, writes = self._data_counter, _torch.version(self._data_counter)
        if counter.device != stored(self).device:
            self._data_counter = counter = _empty_on_device_of(self)
        torch.autograd.graph.increment_version([counter] * (writes + 1 - _torch.version(counter)))

    @_torch.hidden_from_compiler
    def detach(self) -> torch.Tensor:
        alias: Any = super().detach()
        if call_stack.is_called_by(nn.Parameter.__new__, within=1):  # It insists on the same class.
            alias.__class__, alias._declared = type(self), self._declared
        return alias

    def __coerce_same_metadata_as_tangent__(
        self, context: Any, kind: object = None
    ) -> torch.Tensor:
        return flattening.coerce_gradient(self, context)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = duplicate = placement.duplicate(self)
            for key in vars(self).keys() - _OWN_STATE.split():
                vars(duplicate)[key] = copy.deepcopy(vars(self)[key], memo)
            if isinstance(self, SpecParameter):
                holders = (memo.get(id(module)) for module in self.shared_param_modules)
                duplicate._holders = [weakref.ref(one) for one in holders if one is not None]
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.detach()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(plain, self.requires_grad).__reduce_ex__(protocol)
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self._public_name}({self.detach()!r}, {self.dist_spec})"


class SpecParameter(SpecTensor, nn.Parameter):
    """A SpecTensor that is a module's parameter. `init_module` turns parameters into these.

    Args:
        data: The whole value, which must be the same on every rank.
        requires_grad: Whether the parameter is trained.
        spec: How to split it. By default it stays as it is.
    """

    _public_name = "SpecParameter"
    _holders: list[weakref.ref[nn.Module]] = []  # noqa: RUF012  (replaced, never appended to)
    _steps_taken = 0  # by the optimizers whose first parameter this is
    _is_independent = False  # of the other data ranks' copies, by `zero_stage=None`
    _offloads = False  # on a device, a shard with a data-parallel split goes to host memory
    _is_tied_by_memory = False  # so it must stay whole, and where it is

    def __new__(
        cls,
        data: torch.Tensor | None = None,
        requires_grad: bool = True,
        spec: TensorSpec | None = None,
    ) -> Any:
        return placement.as_parameter(torch.empty(0) if data is None else data, requires_grad, spec)

    @property
    def shared_param_modules(self) -> list[nn.Module]:
        """The modules that hold this parameter. There are several if it is tied."""
        holders = (holder() for holder in self._holders)
        return [
            module
            for module in holders
            if module is not None and any(p is self for p in module.parameters(recurse=False))
        ]

    def count_data_writes(self) -> None:
        """From now on, `data_writes` counts the writes that autograd's version does not.

        :meta private:
        """
        if self._data_counter is None:
            self._data_counter = _empty_on_device_of(self)

    def data_writes(self) -> int:
        """How many writes have gone through `.data`.

        :meta private:
        """
        return 0 if self._data_counter is None else _torch.version(self._data_counter)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """With one tensor, as parametrizations call it, this assigns `.data` and keeps the spec."""
        if kwargs or len(args) != 1 or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)
        if args[0] is not self:
            self.data = args[0]
        return self

    def note_holder(self, module: nn.Module) -> None:
        """Adds `module` to `shared_param_modules`.

        :meta private:
        """
        if not any(holder() is module for holder in self._holders):
            self._holders = [*self._holders, weakref.ref(module)]


class _NoAddressError(ShardError, NotImplementedError):
    """What code that only compares addresses, as peft's merge does, expects if there is none."""


def _exposure(what: str) -> str:
    return (
        f"{what} would expose one shard of a sharded tensor as the whole. To save a model use "
        "spectp.checkpoint.save, spectp.checkpoint.export or spectp.full_state_dict; for one "
        "tensor, spectp.full_tensor (on all ranks) or spectp.local_tensor"
    )


def _refuse(what: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ShardError(_exposure(what))

    return refuse


class ShardedTensor(Sharded, SpecTensor):
    """A SpecTensor that is really split. Every op on it goes through `dispatch.py`."""

    @classmethod
    @_torch.hidden_from_compiler
    def __torch_function__(
        cls, func: OpLike, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if len(types) > 1 and not _OURS.issuperset(types):
            return dispatch.call_with_others(func, set(types) - _OURS, args, kwargs or {})
        return dispatch.call(func, args, kwargs or {})

    @classmethod
    @_torch.hidden_from_compiler
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Op, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return dispatch.run(func, args, kwargs or {})

    __tensor_flatten__ = _torch.hidden_from_compiler(flattening.flatten)
    __tensor_unflatten__: Any = _torch.UnflattenMethod(
        _torch.hidden_from_compiler(flattening.unflatten)
    )
    _stable_hash_for_caching = flattening.cache_key
    __coerce_tangent_metadata__ = flattening.expected_gradient
    __create_write_items__ = dcp.boxes_to_save
    __create_chunk_list__ = dcp.boxes_to_load
    __get_tensor_shard__ = dcp.box_at

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        with _torch.no_torch_function():
            torch.Tensor.requires_grad_(self, requires_grad)
            if requires_grad and self.is_leaf and not self._meta.is_traced:
                boundaries.hook_leaf(self, self._meta.pg)
        return self

    requires_grad = property(_torch.requires_grad, requires_grad_)

    def untyped_storage(self) -> torch.UntypedStorage:
        """Raises, except for the compiler, which only tells tensors apart by the empty storage."""
        if not _torch.compiler_is_running():
            raise ShardError(_exposure("Its storage"))
        flattening.refuse_aliased_inputs(self, call_stack.inputs_checked_for_aliases())
        return super().untyped_storage()

    def tolist(self) -> Any:
        return boundaries.full_tensor(self.detach()).tolist()

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        array = boundaries.full_tensor(self).numpy(force=force)
        array.flags.writeable = False  # it is a copy: a write would be lost
        return array

    def __array__(self, dtype: DTypeLike | None = None) -> NDArray[Any]:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def data_ptr(self) -> int:
        if call_stack.is_called_by(nn.RNNBase.flatten_parameters, within=6):
            return 0
        raise _NoAddressError(
            f"{_exposure('data_ptr()')}. For a raw kernel, such as Triton's, pass example_inputs= "
            "to init_module, which then keeps its arguments whole, or use spectp.register_op"
        )

    const_data_ptr = data_ptr
    storage = share_memory_ = _refuse("Its storage")
    __dlpack__ = _refuse("DLPack")
    __reduce_ex__ = _refuse("Pickling (torch.save)")

    def __repr__(self) -> str:  # type: ignore[override]
        shard = "" if isinstance(self, LazyView) else f", local={self._local!r}"
        return f"{self._public_name}(shape={list(self.shape)}, {self.dist_spec}{shard})"


class ShardedParameter(ShardedTensor, SpecParameter):
    """A SpecParameter that is really split, or whose ops the data-parallel engine must see."""

    grad = _torch.own_property("grad", on_set=data_operands.mark_gradient)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        if not is_dynamo_compiling():
            refuse_incompatible_wrappers()
        return self._meta.device

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """While a model with a compute dtype runs, the dtype that it computes in."""
        lowered = self._compute_dtype is not None and unshard.in_model()
        return self._compute_dtype if lowered else self._meta.dtype  # type: ignore[return-value]


class LazyView(ShardedTensor):
    _source: lazy_view.Source
    _chain: tuple[lazy_view.Link, ...]
    _root = property(lambda self: self._source.root)


def _fast_method(name: str, reported: str) -> Any:
    """Enters the dispatcher as torch would, under the `reported` name, but without its search."""
    native, function = getattr(torch.Tensor, name), getattr(torch.Tensor, reported)

    @_torch.hidden_from_compiler
    @functools.wraps(native, ("__name__", "__doc__"))
    def method(*args: Any, **kwargs: Any) -> Any:
        if _torch.torch_function_enabled() and not _torch.function_modes_enabled():
            return dispatch.call(function, args, kwargs, native)
        return native(*args, **kwargs)

    return method


def _check_data_assignment(target: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(value, ShardedTensor) and not isinstance(target, SpecTensor):
        raise ShardError(
            "a plain tensor cannot take a sharded one as its .data: use copy_(), or assign "
            "spectp.full_tensor(value)"
        )


_VIEWS = "view reshape transpose permute unsqueeze expand chunk split contiguous __getitem__"
_OPERATORS = dict(__add__="add", __sub__="sub", __mul__="mul", __truediv__="div", __neg__="neg")
for _name in (*_VIEWS.split(), *_OPERATORS):
    setattr(ShardedTensor, _name, _fast_method(_name, _OPERATORS.get(_name, _name)))
_FORMS = SpecTensor, SpecParameter, ShardedTensor, ShardedParameter
_OURS = {*_FORMS, LazyView, torch.Tensor}
CLASSES.update({kind.__name__: kind for kind in (*_FORMS, LazyView)})
_torch.allow_foreach(*_FORMS)
_torch.check_data_assignments(_check_data_assignment)
