"""One parameter's gradient, on its way from each rank's own to the mean over the data ranks."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spectp import devices
from spectp.comm.buckets import BUCKET_ELEMENTS
from spectp.comm.pieces import place, resized
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.tensor.boundaries import gradient_layout, local_tensor
from spectp.tensor.redistribute import shard_of
from spectp.tensor.unshard import is_zero_sharded
from spectp.tensor.wrapper import assemble, order_of
from spectp.zero.partition import Share


@dataclass(eq=False)
class Policy:
    scatters: bool = False  # does each rank keep only its share of the mean?
    bucket: int = BUCKET_ELEMENTS // 4  # nothing is left to hide the last one behind
    lends: bool = False  # may other ranks need this one's weights until their backward has ended?
    paused: int = 0


class Gradient:
    def __init__(self, parameter: Tensor, policy: Policy, pg: ProcessGroup) -> None:
        self.parameter: Any = weakref.ref(parameter)
        self.policy, self._pg = policy, pg
        self.share: Share | None = None
        self.is_waiting = False
        self.is_torn = False  # from when it sets off to be averaged until this rank has the result
        self.averaged: weakref.ref[Tensor] | None = None
        self.stream: Any = None  # on which it was made
        # A mean that arrived when this rank had nothing to offer. It is part of its own gradient.
        self.carried: Tensor | None = None
        self._form: Any = None

    @property
    def scatters(self) -> bool:
        return self.policy.scatters and self.share is not None

    def offer(self) -> torch.layout | None:
        """The layout of the gradient that this rank has waiting, if any."""
        if not (self.is_waiting or self.is_torn) or self.policy.paused:
            return None
        grad = getattr(self.parameter(), "grad", None)
        if grad is not None and self.is_torn:
            self.refuse_leftover()
        return None if grad is None else torch.sparse_coo if grad.is_sparse else torch.strided

    def refuse_leftover(self) -> None:
        grad = self.parameter().grad
        if grad is not None and local_tensor(grad).any():
            raise ShardError(
                "a backward pass was interrupted before its gradients were averaged over the data "
                "ranks: call zero_grad() on all ranks, and run it again"
            )

    def _unscattered(self, piece: Tensor) -> Tensor:
        """A share of the mean as a gradient of this rank's own, which can be added to."""
        assert self.share is not None
        _, dim, cut = self.share
        whole = piece.new_zeros(resized(piece.shape, dim, cut.size))
        place(whole, dim, cut, self._pg.dp_local_rank(), piece * cut.parts)
        return whole

    def unscatter(self) -> None:
        grad = self.parameter().grad
        if self.share is not None and grad is not None and is_zero_sharded(grad):
            self._set(self._unscattered(local_tensor(grad)), is_share=False)

    def _set(self, local: Tensor, is_share: bool) -> None:
        parameter = self.parameter()
        layout = self.share.layout if is_share and self.share else gradient_layout(parameter)
        parameter.grad = assemble(local.to(self._form[1]), layout, self._pg, order_of(parameter))

    def zeros(self) -> Tensor:
        """Also for a parameter that is gone, which a routine may still name."""
        self._note_form()
        shape, dtype, device = self._form
        return torch.zeros(shape, dtype=dtype, device=device)

    def _note_form(self) -> None:
        if (parameter := self.parameter()) is not None:
            layout, shard = gradient_layout(parameter), local_tensor(parameter)
            shape = layout.local_shape(parameter.shape, self._pg.mesh, self._pg.rank())
            self._form = shape, shard.dtype, shard.device

    def own(self) -> Tensor:
        """This rank's tensor shard of its gradient, dense and plain; zeros if it has none."""
        self._note_form()
        parameter = self.parameter()
        if (grad := parameter.grad) is None:
            return self.zeros()
        self.unscatter()
        grad = grad.to_dense() if grad.is_sparse else parameter.grad
        shard = shard_of(grad, gradient_layout(parameter), self._pg)
        devices.take_over([shard], self.stream)
        return shard

    def take_carried(self, is_share: bool) -> None:
        if (carried := self.carried) is not None and self.parameter() is not None:
            self._set(self.own() + (self._unscattered(carried) if is_share else carried), False)
            self.is_waiting = True
        self.carried = None

    def hand_over(self, mean: Tensor, is_share: bool) -> None:
        if (parameter := self.parameter()) is None:
            return
        if mean.is_sparse:
            parameter.grad = mean
        elif is_share or parameter.grad is None or local_tensor(parameter.grad) is not mean:
            self._set(mean, is_share)
        self.stream = devices.stream_of(mean)
        self.averaged, self.is_waiting, self.is_torn = weakref.ref(parameter.grad), False, False
