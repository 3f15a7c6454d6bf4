"""Collectives for ranks that share a GPU, which NCCL refuses: the data goes through the host."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from spectp import devices
from spectp.comm.transport import Call, Transport, Wait, done
from spectp.errors import ShardError


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"spectp cannot use NCCL, because {cause}. All ranks' collectives go through the host, "
        "which is many times slower. Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES",
        stacklevel=2,
    )


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty_like(tensor, device="cpu") for tensor in tensors]


def _copy_back(targets: Sequence[Tensor], hosts: Sequence[Tensor]) -> Wait:
    for target, host in zip(targets, hosts, strict=True):
        target.copy_(host)
    return done


class Staged:
    """A `Transport` that copies a device's tensors to the host, and uses `inner` there."""

    asynchronous = False

    def __init__(self, inner: Transport, cause: str) -> None:
        self._inner, self.name, self.order, self._cause = inner, inner.name, inner.order, cause
        self.exchange, self.exchange_long = inner.exchange, inner.exchange_long

    def _to_host(self, tensor: Tensor) -> Tensor:
        if devices.is_capturing():
            raise ShardError(
                "a CUDA graph cannot capture collectives that go through the host, as they do "
                f"because {self._cause}. Give each rank a GPU of its own, or use torch.compile"
            )
        _warn_once(self._cause)
        return tensor.cpu()

    def prepare_sum(self, call: Call) -> None:
        return None

    def all_reduce(self, call: Call, tensor: Tensor, op: str) -> Wait:
        self._inner.all_reduce(call, host := self._to_host(tensor), op)()
        return _copy_back([tensor], [host])

    def reduce_scatter(self, call: Call, pieces: Sequence[Tensor], out: Tensor) -> Wait:
        hosts = _on_host([out])
        self._inner.reduce_scatter(call, list(map(self._to_host, pieces)), hosts[0])()
        return _copy_back([out], hosts)

    def all_gather(self, call: Call, tensor: Tensor, outs: Sequence[Tensor]) -> Wait:
        self._inner.all_gather(call, self._to_host(tensor), hosts := _on_host(outs))()
        return _copy_back(outs, hosts)

    def all_to_all(self, call: Call, pieces: Sequence[Tensor], outs: Sequence[Tensor]) -> Wait:
        self._inner.all_to_all(call, list(map(self._to_host, pieces)), hosts := _on_host(outs))()
        return _copy_back(outs, hosts)

    def broadcast(self, call: Call, tensor: Tensor, source: int) -> Wait:
        self._inner.broadcast(call, host := self._to_host(tensor), source)()
        return _copy_back([tensor], [host])
