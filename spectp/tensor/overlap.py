"""Hides backward's all-reduces on the tensor axis behind the weights' gradients, as Megatron does.

The all-reduce of an input's gradient is started by one autograd node (`shared_input.py`), and
waited for by the next. The gradients of the weights around it have nodes of their own
(`ops/linear.py`). Of the nodes that are ready, autograd runs the one with the highest number, so
those get a number between the start's and the wait's. That changes only the order of the work.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.comm.transport import Wait
from spectp.spec.mesh import TP
from spectp.tensor.wrapper import stored

_LEAST_ELEMENTS = 2**16  # a smaller all-reduce takes less time than the further nodes
_MOST_DEFERRED = 8  # for one all-reduce: each keeps its input and its result's gradient alive


class _LatestSum(threading.local):
    """The all-reduce that this thread has recorded last, and so the next that backward starts."""

    number = 0  # for the nodes that run meanwhile
    room = 0  # for more of those


_latest = _LatestSum()


def is_worthwhile(tensor: Tensor, pg: ProcessGroup) -> bool:
    """Whether `tensor` is a large activation, whose collectives run beside the computation."""
    if pg.mesh.tp == 1 or pg.mesh.depth or _torch.is_traced(stored(tensor)):
        return False
    if tensor.shape.numel() < _LEAST_ELEMENTS or tensor.is_meta:
        return False
    return pg.axis(TP).transport(tensor).asynchronous


class _Wait(torch.autograd.Function):
    """Forward: nothing. Backward: waits for the all-reduces that the next node has started."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, waits: list[Wait]) -> Tensor:
        ctx.waits = waits
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        while ctx.waits:
            ctx.waits.pop()()
        return grad, None


_record_wait = _torch.applier(_Wait)


def waiting_in_backward(tensor: Tensor, waits: list[Wait]) -> Tensor:
    """`tensor`, behind a node whose backward calls what the node after it has put in `waits`."""
    node = (tensor := _record_wait(tensor, waits)).grad_fn
    _latest.number, _latest.room = _torch.node_number(node), _MOST_DEFERRED
    _torch.set_node_number(node, max(0, _latest.number - 1))
    return tensor


def defer(node: torch.autograd.graph.Node | None) -> None:
    """Has `node`'s backward run during the next all-reduce."""
    if _latest.room:
        _latest.room -= 1
        _torch.set_node_number(node, _latest.number)
