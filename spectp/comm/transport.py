"""What a transport must do.

Tensors are contiguous, and lists are indexed by rank along the axis. A collective starts when it is
called, and returns a function that waits for its results.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch

from spectp.comm.ordering import CollectiveOrder
from spectp.errors import MismatchError, different_calls

Wait = Callable[[], object]
PreparedSum = Callable[[torch.Tensor, bool], torch.Tensor]  # the flag lets it overwrite
REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
CALL_BYTES = MESSAGE_BYTES = 128
# Dtypes that torch stores but cannot add, and what to add them as.
_WIDER = {
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    **dict.fromkeys((torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), torch.float32),
}


class Call(NamedTuple):
    """What a rank is doing. It must be the same on all ranks of a collective."""

    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind}({self.detail}{self.detail and ', '}{list(self.shape)}, {self.dtype})"

    def encode(self) -> bytes:
        return str(self).encode()[:CALL_BYTES].ljust(CALL_BYTES)


encoded = lru_cache(maxsize=1024)(Call.encode)


def done() -> None:
    """The `Wait` of a collective that has ended already."""


def mismatch(ranks: Sequence[int], calls: Sequence[bytes]) -> MismatchError:
    texts = (call.decode(errors="replace").strip() for call in calls)
    return MismatchError(different_calls(dict(zip(ranks, texts, strict=True))))


def fold(pieces: Sequence[torch.Tensor], op: str, out: torch.Tensor | None = None) -> torch.Tensor:
    """Reduces in rank order, so that whoever does it gets the same bits."""
    combine, dtype = REDUCTIONS[op], pieces[0].dtype
    wider = _WIDER.get(dtype)
    if len(pieces) > 2 and dtype in (torch.float16, torch.bfloat16):
        wider = torch.float32  # round once, not once a rank
    if wider is not None:
        total = fold([piece.to(wider) for piece in pieces], op)
        return total.to(dtype) if out is None else out.copy_(total)
    out = combine(pieces[0], pieces[1], out=out)
    for piece in pieces[2:]:
        combine(out, piece, out=out)
    return out


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Transport(Protocol):
    name: str
    asynchronous: bool
    order: CollectiveOrder  # every collective goes through it

    def all_reduce(self, call: Call, tensor: torch.Tensor, op: str) -> Wait:
        """In place."""

    def prepare_sum(self, call: Call) -> PreparedSum | None:
        """A quicker way, if there is one, to repeat the same summing all-reduce."""

    def reduce_scatter(self, call: Call, pieces: Sequence[torch.Tensor], out: torch.Tensor) -> Wait:
        """`out` becomes the sum of the pieces that the ranks hold for this one."""

    def all_gather(self, call: Call, tensor: torch.Tensor, outs: Sequence[torch.Tensor]) -> Wait:
        """Fills `outs`, which is quickest where they lie one after another."""

    def all_to_all(
        self, call: Call, pieces: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]
    ) -> Wait: ...

    def broadcast(self, call: Call, tensor: torch.Tensor, source: int) -> Wait:
        """In place."""

    def exchange(self, call: Call, message: bytes) -> list[bytes]:
        """Every rank's short message; all have the same length."""

    def exchange_long(self, call: Call, data: bytes, lengths: Sequence[int]) -> list[bytes]:
        """Every rank's `data`, after an `exchange` of their `lengths`."""
