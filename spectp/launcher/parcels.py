"""How arguments and results travel between a `remote` handle and its ranks.

A value is pickled with its tensors taken out, so that sharded ones can be gathered later, and all
are copied as raw bytes. Objects that must stay in their own process travel as numbers.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from spectp.comm.raw_memory import memory_of
from spectp.tensor.classes import SpecTensor
from spectp.tensor.wrapper import Composite


class RawTensor(NamedTuple):
    """A dense tensor as bytes, which pickle without torch's shared memory."""

    data: bytearray
    dtype: torch.dtype
    shape: tuple[int, ...]
    was_on_device: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "RawTensor":
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return cls(bytearray(memory_of(dense)), dense.dtype, tuple(dense.shape), not tensor.is_cpu)

    def tensor(self) -> Tensor:
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        memory_of(result)[:] = self.data
        return result


def _is_dense(value: object) -> bool:
    is_known = type(value) in (Tensor, nn.Parameter) or isinstance(value, SpecTensor | Composite)
    if not (is_known and isinstance(value, Tensor)):
        return False
    is_special = value.is_meta or value.is_quantized or value.is_nested
    return value.layout is torch.strided and not is_special


def _tensor_number(number: int, is_parameter: bool, requires_grad: bool) -> Any:
    raise NotImplementedError("only `unpack` reads a parcel")


def _object_number(number: int) -> Any:
    raise NotImplementedError("only `unpack` reads a parcel")


def pack(value: Any, number_of: Callable[[Any], int | None]) -> tuple[bytes, list[Tensor]]:
    """The pickle and its tensors. `number_of` gives None for an object that may be copied."""
    tensors: list[Tensor] = []

    def reduced(one: Any) -> Any:
        if _is_dense(one):
            tensors.append(one)
            is_trained_leaf = one.requires_grad and one.is_leaf
            return _tensor_number, (
                len(tensors) - 1,
                isinstance(one, nn.Parameter),
                is_trained_leaf,
            )
        return None if (number := number_of(one)) is None else (_object_number, (number,))

    _Pickler(file := io.BytesIO(), reduced).dump(value)
    return file.getvalue(), tensors


def unpack(data: bytes, tensors: Sequence[Tensor], object_of: Callable[[int], Any]) -> Any:
    def tensor_of(number: int, is_parameter: bool, requires_grad: bool) -> Tensor:
        if is_parameter:
            return nn.Parameter(tensors[number], requires_grad)
        return tensors[number].requires_grad_(requires_grad)

    return _Unpickler(data, {"_tensor_number": tensor_of, "_object_number": object_of}).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, reduced: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._reduced = reduced

    def reducer_override(self, value: Any) -> Any:
        return self._reduced(value) or super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, readers: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._readers = readers

    def find_class(self, module: str, name: str) -> Any:
        return self._readers[name] if module == __name__ else super().find_class(module, name)
