"""Gathers ZeRO-3's parameters when an op reads them, and keeps only the last few."""

import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.agreement import dissenters
from spectp.comm.process_group import ProcessGroup
from spectp.errors import RankError
from spectp.spec.mesh import DP
from spectp.tensor import data_axis
from spectp.tensor.wrapper import assemble
from spectp.zero.partition import buckets, share_of, start_gather

BUNDLE_ELEMENTS = 2**18  # smaller parameters travel together, up to this many elements
_KEPT_BUNDLES = 2


def identity(value: object) -> tuple[int, object]:
    """Equal only for the same object, even if a later one gets its id. It keeps nothing alive."""
    return id(value), weakref.ref(value)


class Gatherer:
    def __init__(
        self, parameters: Sequence[Any], pg: ProcessGroup, dtype: torch.dtype | None
    ) -> None:
        self._pg, self._axis = pg, pg.axis(DP)
        self._buckets = list(buckets(parameters, lambda parameter: parameter, BUNDLE_ELEMENTS))
        self._shares: list[Any] = [[share_of(p, pg) for p in bucket] for bucket in self._buckets]
        # Large parameters apart from bundles, which serve many layers and must stay longer.
        self._kept: list[OrderedDict[int, Any]] = [OrderedDict(), OrderedDict()]
        self._ahead: tuple[int, Any, Callable[[], list[Tensor]]] | None = None
        self._successors: dict[tuple[int, bool], int] = {}
        self._last, self._history, self._task = -1, 0, -1
        for index, bucket in enumerate(self._buckets):
            for position, parameter in enumerate(bucket):
                parameter._gatherer = partial(self.read, index, position)
                parameter._compute_dtype = dtype if parameter.is_floating_point() else None

    def _state(self, index: int) -> Any:
        return [(identity(p._local), _torch.version(p._local)) for p in self._buckets[index]]

    def _start(self, index: int) -> Callable[[], list[Tensor]]:
        pieces = [p._local.to(p._compute_dtype or p._meta.dtype) for p in self._buckets[index]]
        return start_gather(pieces, self._shares[index], self._axis, f"weights {index}")

    def read(self, index: int, position: int, dtype: torch.dtype) -> Tensor:
        parameter = self._buckets[index][position]
        if data_axis.forward.depth > 0 or _torch.in_backward():
            local = self._fetch(index)[position]
        else:
            share = self._shares[index][position]
            local = self._axis.all_gather(parameter._local, share.dim, share.cut)
        meta = parameter._meta
        return assemble(
            local.to(dtype), meta.layout.without(DP), self._pg, meta.order, meta.compute
        )

    def _fetch(self, index: int) -> list[Tensor]:
        if _torch.in_backward() and self._task != _torch.graph_task():
            self._task = _torch.graph_task()
            _torch.after_backward(self.release)
        is_bundle = len(self._buckets[index]) > 1
        kept, state = self._kept[is_bundle], self._state(index)
        if index not in kept or kept[index][0] != state:
            while len(kept) >= (_KEPT_BUNDLES if is_bundle else 1):
                kept.popitem(last=False)
            kept[index] = state, self._gather(index, state)
        kept.move_to_end(index)
        return kept[index][1]

    def _gather(self, index: int, state: Any) -> list[Tensor]:
        self._history = zlib.crc32(index.to_bytes(4, "big"), self._history)
        ahead, self._ahead = self._ahead, None
        arrived = ahead[2]() if ahead else []
        wholes = arrived if ahead and ahead[:2] == (index, state) else self._start(index)()
        backward = _torch.in_backward()
        self._successors[self._last, backward], self._last = index, index
        following = self._successors.get((index, backward))
        # NCCL may deadlock if the tensor axis communicates while this gather is under way.
        may_overlap = wholes[0].is_cpu or self._pg.mesh.tp == 1
        if following is not None and may_overlap and self._axis.transport(wholes[0]).asynchronous:
            self._ahead = following, self._state(following), self._start(following)
        return wholes

    def forget(self) -> None:
        for kept in self._kept:
            kept.clear()
        self._ahead, self._history, self._last, self._task = None, 0, -1, -1

    def release(self) -> None:
        """Ends a pass. Over torch.distributed, this is where ranks that diverged find out."""
        if self._ahead:
            self._ahead[2]()
        history = self._history
        self.forget()
        found = self._axis.exchange("the end of a ZeRO-3 pass", history.to_bytes(4, "big"))
        if others := dissenters(self._axis, found):
            raise RankError(
                f"{others} and rank {self._axis.ranks[0]} used different parameters. ShardedModel "
                "needs the same on every data rank; ShardedDataParallel does not"
            )
