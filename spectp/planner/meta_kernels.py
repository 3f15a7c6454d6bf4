"""Makes a run on meta tensors go as a real one would: the same kernels, and the same branches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch
from spectp.ops import grouped
from spectp.tensor.arguments import Args, Kwargs, map_tensors, tensor_arguments, written_tensors
from spectp.tensor.wrapper import Sharded

aten = torch.ops.aten
_MOST_ELEMENTS = 1 << 22
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class KnownValues(_torch.TorchDispatchMode):
    """Models ask about their masks and positions. So integers that follow from the inputs are
    computed on the side. A number that depends on the weights is taken to be zero."""

    def __init__(self) -> None:
        super().__init__()
        self._values = WeakIdKeyDictionary()

    def on_meta(self, tensor: Tensor) -> Tensor:
        self._values[placeholder := tensor.to("meta")] = tensor
        return placeholder

    def __torch_dispatch__(
        self, op: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if any(issubclass(kind, Sharded) for kind in types):
            return NotImplemented  # the ops on its shards come back here
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs `op` on meta tensors, and on their known values too if it makes a small index."""
        tensors = tensor_arguments(args, kwargs)
        is_known = all(tensor in self._values or not tensor.is_meta for tensor in tensors)
        if is_known and _READ_VALUES.intersection(op.tags) and any(t.is_meta for t in tensors):
            return _torch.tree_map_only(Tensor, self.on_meta, self._on_cpu(op, args, kwargs))
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        result = op(*args, **kwargs)
        is_integer = isinstance(result, Tensor) and not result.is_floating_point()
        is_small = is_integer and result.is_meta and result.numel() <= _MOST_ELEMENTS
        if is_known and is_small and "empty" not in op.__name__:
            self._values[result] = self._on_cpu(op, args, kwargs)
        else:
            for tensor in written_tensors(op, args, kwargs):
                self._values.pop(tensor, None)
        return result

    def _on_cpu(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = map_tensors(lambda tensor: self._values.get(tensor, tensor), args, kwargs)
        return op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))


def _attention(
    on_gpu: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Attention that allocates as the fused kernels do, which keep no scores.

    The CPU's fused kernel supports neither dropout nor values narrower than the keys.
    """
    lacking = query.shape[-1] - value.shape[-1]
    is_fused = query.ndim == 4 and (lacking >= 0 if on_gpu else not (dropout_p or lacking))
    if not is_fused or (attn_mask is not None and attn_mask.requires_grad):
        args = query, key, value, attn_mask, dropout_p, is_causal
        return _torch.decompose(aten.scaled_dot_product_attention.default, *args, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    padded = F.pad(value, (0, lacking)) if lacking else value
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, padded, attn_mask=attn_mask)[0][..., : value.shape[-1]]


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if p and train else x


@contextmanager
def real_kernels(on_gpu: bool) -> Iterator[None]:
    kernels: Any = {"scaled_dot_product_attention": partial(_attention, on_gpu)}
    kernels["_grouped_mm"] = grouped.on_meta
    with _torch.meta_composites(kernels | ({"dropout": _dropout} if on_gpu else {})):
        yield
