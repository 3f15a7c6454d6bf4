"""Collectives for ranks that share a GPU, which NCCL refuses: the data goes through the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spectp.comm.transport import Call, Transport, Wait, done


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty_like(tensor, device="cpu") for tensor in tensors]


def _copy_back(targets: Sequence[Tensor], hosts: Sequence[Tensor]) -> Wait:
    for target, host in zip(targets, hosts, strict=True):
        target.copy_(host)
    return done


class Staged:
    asynchronous = False

    def __init__(self, inner: Transport) -> None:
        self._inner, self.name, self.order = inner, inner.name, inner.order
        self.exchange = inner.exchange

    def prepare_sum(self, call: Call) -> None:
        return None

    def all_reduce(self, call: Call, tensor: Tensor, op: str) -> Wait:
        self._inner.all_reduce(call, host := tensor.cpu(), op)()
        return _copy_back([tensor], [host])

    def reduce_scatter(self, call: Call, pieces: Sequence[Tensor], out: Tensor) -> Wait:
        hosts = _on_host([out])
        self._inner.reduce_scatter(call, [piece.cpu() for piece in pieces], hosts[0])()
        return _copy_back([out], hosts)

    def all_gather(self, call: Call, tensor: Tensor, outs: Sequence[Tensor]) -> Wait:
        self._inner.all_gather(call, tensor.cpu(), hosts := _on_host(outs))()
        return _copy_back(outs, hosts)

    def all_to_all(self, call: Call, pieces: Sequence[Tensor], outs: Sequence[Tensor]) -> Wait:
        self._inner.all_to_all(call, [piece.cpu() for piece in pieces], hosts := _on_host(outs))()
        return _copy_back(outs, hosts)

    def broadcast(self, call: Call, tensor: Tensor, source: int) -> Wait:
        self._inner.broadcast(call, host := tensor.cpu(), source)()
        return _copy_back([tensor], [host])
