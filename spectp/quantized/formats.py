"""What spectp must know about a way of quantising a matrix."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spectp.spec.layout import Ranges

Parts = dict[str, Tensor]

FORMATS: dict[type, type["QuantizedFormat"]] = {}


class QuantizedFormat:
    """Subclass it to have a quantised tensor class split: `class Mine(QuantizedFormat, of=Class)`.

    An instance holds one weight's settings, and no tensors. For a stack of experts' matrices, the
    attributes `dims` and `steps` count three dims.

    Args:
        shape: The shape of the matrix.
        settings: Any further settings, which become attributes. They are compared and saved by
            their `repr`.
    """

    # For each dim of each part, the dim of the matrix that it runs along, or None. A part that is
    # k times shorter has one entry for each block of k. Parts that are not listed stay whole.
    dims: Mapping[str, Sequence[int | None]] = {}
    # Cuts of rows and of columns must also be multiples of these. None forbids cutting columns,
    # for arithmetic that looks at the input as a whole. The sequence is then not cut either.
    steps: tuple[int | None, ...] = (1, 1)
    passes_gradients = True  # to the input
    _is_differentiable = True  # in its library
    _treats_tokens_apart = False  # known to, even though it needs their rows whole
    _parameter_class: ClassVar[Any] = None

    def __init_subclass__(cls, of: type | tuple[type, ...] = ()) -> None:
        FORMATS.update(dict.fromkeys(of if isinstance(of, tuple) else (of,), cls))

    def __init__(self, shape: Sequence[int], **settings: Any) -> None:
        self.shape = tuple(shape)
        vars(self).update(settings)

    @classmethod
    def take(cls, weight: Any, module: nn.Module) -> tuple["QuantizedFormat", Parts] | None:
        """Takes a quantised weight apart. A subclass must define it.

        Args:
            weight: An instance of the quantised class.
            module: The module that holds it.

        Returns:
            The weight's format and its plain parts by name, such as codes and scales, which must be
            views. None leaves the weight whole.
        """
        raise NotImplementedError(f"{cls.__name__} must define take()")

    def build(self, parts: Parts, ranges: Ranges) -> Tensor:
        """Puts a shard of the weight together. A subclass must define it.

        Args:
            parts: The shard of each part that `take` has named.
            ranges: For each dim of the matrix, the (start, length) pairs that the shard covers.

        Returns:
            An instance of the quantised class.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build()")

    def linear(self, x: Tensor, shard: Any, bias: Tensor | None, is_inference: bool) -> Tensor:
        """Multiplies by a shard. Override it if `F.linear` is not the way to do that.

        Args:
            x: This rank's input.
            shard: What `build` has returned.
            bias: This rank's part of the bias, if any.
            is_inference: Whether a kernel that is only for inference may be used.

        Returns:
            The result of the linear layer.
        """
        return F.linear(x, shard, bias)

    def dequantize(self, shard: Any) -> Tensor:
        """Turns a shard into floats, for the input's gradient. Override it with a faster way.

        Args:
            shard: What `build` has returned.

        Returns:
            The plain matrix.
        """
        identity = torch.eye(shard.shape[1], dtype=shard.dtype, device=shard.device)
        return self.linear(identity, shard, None, False).t()

    def as_operand(self, parts: Parts) -> Tensor:
        """What any other op gets in place of the weight. The parts may be sharded.

        :meta private:
        """
        return self.build(parts, self.everything)

    def _forward(self, module: nn.Module) -> Any:
        """What `module` must run instead of its own forward, if that never calls `F.linear`."""
        return None

    def _float_dtype(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def _float_forward(self, module: nn.Module) -> None:
        """Has `module` work with a weight of floats, for the span of a trial."""

    def _parts_in(self, state: Mapping[str, Tensor]) -> Parts:
        """From the state dict of the library's layer, as checkpoints of format 1 hold it."""
        return {}

    def _recoders(self, encoding: str) -> dict[str, Callable[[Tensor], Tensor]]:
        """How to convert whole parts that were saved in another `encoding`, if no bit is lost."""
        return {}

    @property
    def _needs_all_tokens(self) -> bool:
        """Arithmetic that looks at a whole row of the input may look at the other rows too."""
        return self.steps[1] is None and not self._treats_tokens_apart

    @property
    def everything(self) -> Ranges:
        """The ranges that cover the whole matrix.

        :meta private:
        """
        return [[(0, size)] for size in self.shape]

    @cached_property
    def description(self) -> str:
        """All settings. How the parts may be cut is left out: it depends on the machine.

        :meta private:
        """
        public = sorted(key for key in vars(self).keys() - {"dims", "steps"} if key[0] != "_")
        return f"{type(self).__name__}({', '.join(f'{k}={vars(self)[k]!r}' for k in public)})"

    @property
    def encoding(self) -> str:
        """Checkpoints keep this text, and open only in a model that gives the same."""
        return self.description
