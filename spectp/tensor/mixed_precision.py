"""Casts for a compute dtype and for autocast, which leave a sharded weight ungathered.

Under a compute dtype, ops get parameters in that dtype, and products cast their other operands to
it. Inputs are not cast on entry, so a model can still read a timestep or a coordinate exactly.
"""

import copy
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spectp import _torch
from spectp.tensor.arguments import Args, Kwargs, OpLike, map_tensors, tensor_arguments
from spectp.tensor.lazy_view import lazy
from spectp.tensor.unshard import Unsharded, unsharded_view
from spectp.tensor.wrapper import Sharded

# As under autocast, these compute in the lower dtype, whatever else they are given.
_PRODUCTS = frozenset(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm baddbmm einsum _grouped_mm "
    "dot inner tensordot scaled_dot_product_attention "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell".split()
)
_IN_PRODUCT = ContextVar("in_product", default=False)


def _is_product(function: object) -> bool:
    return getattr(function, "__name__", "") in _PRODUCTS


def is_product_under_autocast(function: object) -> bool:
    return _is_product(function) and _torch.any_autocast() and not _IN_PRODUCT.get()


def with_lazy_casts(product: Callable[..., Any], *args: Any) -> Any:
    """Autocast's copy of a weight never leaves the product, so it can be a view that casts."""
    (context := copy_context()).run(_IN_PRODUCT.set, True)
    return context.run(product, *args)


def lazily_cast(view: Any, options: dict[str, Any]) -> Tensor | None:
    """What `_to_copy` makes of an unsharded view inside such a product; elsewhere, None."""
    source, meta, dtype = view._source, view._meta, options.get("dtype", False)
    is_cast = dtype and options.keys() <= {"dtype", "non_blocking"} and not meta.is_traced
    if not (is_cast and _IN_PRODUCT.get() and isinstance(source, Unsharded)):
        return None
    if meta.dtype != source.dtype:  # its chain reinterprets the bytes
        return None
    cast = copy.copy(source)
    cast.dtype = dtype
    return lazy(cast, view._chain, meta.replace(dtype=dtype))


class _Cast(torch.autograd.Function):
    """A sharded parameter in another dtype, still not gathered. Autograd casts the gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Sharded, dtype: torch.dtype) -> Tensor:
        return unsharded_view(parameter, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _compute_dtype(tensor: Tensor) -> torch.dtype | None:
    """The compute dtype of a parameter, or of the parameter behind a view."""
    if not isinstance(tensor, Sharded):
        return None
    source = getattr(tensor, "_source", None)
    return source.compute_dtype if isinstance(source, Unsharded) else tensor._compute_dtype


def in_compute_dtype(function: object, tensors: list[Tensor]) -> list[Tensor]:
    """The operands of `function`, if one is a parameter that has a compute dtype.

    An op that is no product and has a wider operand, such as a batch norm's float32 statistics,
    receives its weights in that dtype too.
    """
    dtype = next(filter(None, map(_compute_dtype, tensors)), None)
    if dtype is None:
        return tensors
    floating = [t for t in tensors if t.dtype.is_floating_point and t.ndim]
    is_product = _is_product(function)
    for tensor in () if is_product else floating:
        dtype = torch.promote_types(dtype, tensor.dtype)

    def cast(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Sharded) and tensor._compute_dtype:
            return tensor if tensor._meta.dtype == tensor.dtype else _Cast.apply(tensor, dtype)
        return tensor.to(dtype) if is_product and any(tensor is t for t in floating) else tensor

    return list(map(cast, tensors))


class _CastProducts(TorchFunctionMode):
    """For a product of a wide input and a narrow activation, in which no parameter takes part.

    It changes only calls that would otherwise fail for their mixed dtypes.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self, func: OpLike, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_product(func) and self._dtype in [t.dtype for t in tensor_arguments(args, kwargs)]:
            args, kwargs = map_tensors(self._cast, args, kwargs)
        return func(*args, **kwargs)

    def _cast(self, tensor: Tensor) -> Tensor:
        is_other = tensor.dtype.is_floating_point and tensor.dtype != self._dtype
        return tensor.to(self._dtype) if is_other else tensor


def begin_casting(inputs: object, dtype: torch.dtype) -> None:
    """Begins a pass. A function mode slows every op, so it is set only if an input is wide."""
    end_casting()  # an interrupted pass may have left its own
    tensors = (leaf for leaf in _torch.tree_leaves(inputs) if isinstance(leaf, Tensor))
    if any(tensor.dtype.is_floating_point and tensor.dtype != dtype for tensor in tensors):
        _CastProducts(dtype).__enter__()


def end_casting() -> None:
    _torch.remove_function_modes(_CastProducts)
