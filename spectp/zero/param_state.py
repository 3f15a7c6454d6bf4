"""The engine's record of one parameter: how it is stored, and what has become of its gradient.

The true gradient is always the mean of the ranks' *own* gradients, over the data and context ranks.
A reduced gradient is a valid own gradient too, so reducing again changes nothing. Whatever
interrupts the engine, all of a gradient is in `.grad`, where `zero_grad` finds it.

    state      `.grad` holds                            leaves it by
    REDUCED    the mean, its shard, or None             backward, or an assignment found by a step
    HELD       own gradients, kept back by `no_sync`    more accumulation, or the next full sync
    READY      own gradients from this backward pass    the launch of its bucket
    IN_FLIGHT  what was sent, until the mean arrives    the wait for its bucket

After a failed backward pass, a gradient that is not REDUCED is refused until it has been zeroed.
"""

import enum
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from spectp import _torch, devices
from spectp.comm.buckets import BUCKET_ELEMENTS
from spectp.comm.pieces import place, resized
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.spec.mesh import LOCAL
from spectp.tensor.boundaries import for_own_experts, leaf_gradient_layout, local_tensor
from spectp.tensor.classes import SpecParameter
from spectp.tensor.data_operands import mark_gradient
from spectp.tensor.meta import in_order
from spectp.tensor.offload import DOWNLOADS, is_offloaded
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import Composite, assemble, layout_of, meta_for, order_of, stored, wrap
from spectp.zero.partition import Share, share_of


class GradState(enum.Enum):
    REDUCED = enum.auto()
    HELD = enum.auto()
    READY = enum.auto()
    IN_FLIGHT = enum.auto()


class Sync(enum.IntEnum):
    """How far backward reduces gradients."""

    NONE = 0
    WITHIN_COPY = 1  # reduce-scatter, without hybrid sharding's all-reduce between the copies
    FULL = 2


@dataclass(eq=False)
class ZeroSettings:
    """What the parameters of one model have in common."""

    stage: int = 0
    compute_dtype: torch.dtype | None = None
    # Buckets are small because the last reduction cannot overlap with backward.
    bucket_elements: int = BUCKET_ELEMENTS // 4
    offload: bool = False
    sync: Sync = Sync.FULL
    has_experts: bool = False  # that are split over expert ranks

    @property
    def intercepts(self) -> bool:
        """Whether ops get the parameters through views that gather or cast them."""
        return self.stage == 3 or self.casts_or_offloads or self.has_experts

    @property
    def casts_or_offloads(self) -> bool:
        """Whether the engine has work to do even without other data ranks."""
        return self.compute_dtype is not None or self.offload

    def covers(self, other: "ZeroSettings") -> bool:
        has_dtype = self.compute_dtype is not None or other.compute_dtype is None
        return self.stage >= other.stage and has_dtype and self.offload >= other.offload


def is_sharded(tensor: Tensor) -> bool:
    """Whether ZeRO really splits `tensor` over several ranks."""
    split = layout_of(tensor).zero_split
    return split is not None and split.axis != LOCAL


class ParamState:
    """The record of one parameter, which it does not keep alive. Ranks refer to it by `index`."""

    def __init__(
        self, index: int, parameter: Tensor, pg: ProcessGroup, settings: ZeroSettings
    ) -> None:
        self.index, self.pg = index, pg
        self._parameter = weakref.ref(parameter)
        self.name = f"of shape {list(parameter.shape)}"  # for messages
        self.hooks: list[RemovableHandle] = []
        self.grad_state = GradState.REDUCED
        self.stream: object = None  # on which the gradient was made
        # A mean that arrived when this rank had nothing to send. It is part of its own gradient.
        self.carried: Tensor | None = None
        self.is_stepping_on_shard = False
        self._reduced: tuple[weakref.ref[Tensor], int] | None = None  # and its version then
        self.configure(settings)

    @property
    def is_alive(self) -> bool:
        return self._parameter() is not None

    @property
    def parameter(self) -> Tensor:
        parameter = self._parameter()
        assert parameter is not None
        return parameter

    @property
    def grad(self) -> Tensor | None:
        parameter = self._parameter()
        return None if parameter is None else parameter.grad

    def configure(self, settings: ZeroSettings) -> None:
        """Reads the parameter's present form. Its copies must be equal at this point."""
        parameter, mesh = self.parameter, self.pg.mesh
        self.settings, self._form = settings, (parameter.shape, layout_of(parameter))
        self.axes, self.is_sharded = layout_of(parameter).data_axes(mesh), is_sharded(parameter)
        can_shard = isinstance(parameter, SpecParameter) and not isinstance(parameter, Composite)
        is_wanted = settings.stage > 0 and can_shard and mesh.degree(self.axes.shard) > 1
        self.share: Share | None = None
        if is_wanted or self.is_sharded:
            self.share = share_of(parameter, self.pg, self.axes.shard)
        # Under hybrid sharding only shards may cross between copies, so stage 1 scatters too.
        wants_shards = self.is_sharded or settings.stage > 1 or mesh.dp_replicate > 1
        self.scatters = self.share is not None and wants_shards
        self.copy_axis = layout_of(parameter).copy_axis
        self.has_copies = mesh.degree(self.copy_axis) > 1
        if self.has_copies and can_shard:
            parameter.count_data_writes()  # type: ignore[attr-defined]
        self._note_gradient_form()
        self.mark_copies_equal()

    def has_changed_form(self, parameter: Tensor) -> bool:
        is_same = self._form == (parameter.shape, layout_of(parameter))
        return not (is_same or self.is_stepping_on_shard)

    def _write_count(self) -> int:
        parameter = self.parameter
        through_data = parameter.data_writes() if isinstance(parameter, SpecParameter) else 0
        return _torch.version_or_zero(stored(parameter)) + through_data

    def mark_copies_equal(self) -> None:
        self._known_writes = self._write_count() if self.has_copies else 0

    def may_have_drifted(self) -> bool:
        """Whether anything but an optimizer's step has written to this rank's copy."""
        return self.has_copies and self.is_alive and self._write_count() != self._known_writes

    @property
    def is_syncing(self) -> bool:
        """Whether backward sends this gradient now."""
        saves_memory = self.scatters or self.settings.offload
        return self.settings.sync >= (Sync.WITHIN_COPY if saves_memory else Sync.FULL)

    def is_unreduced(self) -> bool:
        """Whether `.grad` is this rank's own: from `no_sync`, or assigned by hand."""
        if (grad := self.grad) is None:
            return False
        is_ours = self._reduced is not None and self._reduced[0]() is grad
        return self.grad_state is not GradState.REDUCED or not (is_ours or is_sharded(grad))

    def is_edited(self) -> bool:
        """Whether `.grad` has changed since it was reduced, as clipping changes it."""
        if (grad := self.grad) is None or self._reduced is None:
            return grad is not None
        return self._reduced[0]() is not grad or self._reduced[1] != _torch.version(stored(grad))

    def refuse_leftover(self) -> None:
        if (grad := self.grad) is not None and local_tensor(grad).any():
            raise ShardError(
                "a backward pass was interrupted before its gradients were averaged over the data "
                "ranks: call zero_grad() on all ranks, and run it again"
            )

    def _note_gradient_form(self) -> None:
        if (parameter := self._parameter()) is not None:
            layout, shard = leaf_gradient_layout(parameter), stored(parameter)
            self._device = parameter._meta.device if is_offloaded(parameter) else shard.device
            self._shape = layout.local_shape(parameter.shape, self.pg.mesh, self.pg.rank())
            with _torch.no_torch_function():
                self.dtype = parameter.grad_dtype or shard.dtype

    def zeros(self) -> Tensor:
        """Also works once the parameter is gone, since a prefetch trace may still name it."""
        self._note_gradient_form()
        return torch.zeros(self._shape, dtype=self.dtype, device=self._device)

    def own_gradient(self) -> Tensor:
        """This rank's tensor shard of its own gradient, dense and plain; zeros if it has none."""
        self._note_gradient_form()
        self.unshard_gradient()
        if (grad := self.grad) is None:
            return self.zeros()
        grad = grad.to_dense() if grad.is_sparse else grad
        layout = leaf_gradient_layout(self.parameter)
        shard = shard_of(for_own_experts(grad, layout, self.pg), layout, self.pg)
        devices.take_over([shard], self.stream)
        return shard

    def _as_own(self, shard: Tensor) -> Tensor:
        """An own gradient whose mean over the ranks has `shard` as this rank's shard."""
        assert self.share is not None
        dim, cut = self.share.dim, self.share.cut
        if shard.dtype == torch.float16:  # in which the product below could overflow
            shard, self.parameter.grad_dtype = shard.float(), None
        whole = shard.new_zeros(resized(shard.shape, dim, cut.size))
        place(whole, dim, cut, self.pg.coordinate(self.axes.shard), shard * cut.parts)
        return whole

    def unshard_gradient(self) -> None:
        """Makes `.grad` a whole own gradient, which backward can add to."""
        if (grad := self.grad) is None or not (layout_of(grad).zero_split or is_offloaded(grad)):
            return
        layout = leaf_gradient_layout(self.parameter)
        if is_sharded(grad) and self.share is not None:
            self._set_grad(self._as_own(shard_of(grad, self.share.layout, self.pg)), layout)
        else:
            self._set_grad(shard_of(grad, layout, self.pg), layout)

    def _set_grad(self, local: Tensor, layout: Layout) -> None:
        self.parameter.grad = assemble(local, layout, self.pg, order_of(self.parameter))

    def _download_grad(self, local: Tensor, layout: Layout) -> None:
        local = in_order(local, order := order_of(self.parameter))
        self.parameter.grad = wrap(DOWNLOADS.start(local), meta_for(local, layout, self.pg, order))

    def add_carried(self, is_shard: bool) -> None:
        assert self.carried is not None
        carried = self._as_own(self.carried) if is_shard else self.carried
        self._set_grad(self.own_gradient() + carried, leaf_gradient_layout(self.parameter))
        self.carried = None

    def set_mean(self, mean: Tensor, is_shard: bool) -> None:
        parameter, grad = self.parameter, self.grad
        layout = self.share.layout if is_shard and self.share else layout_of(parameter)
        if mean.is_sparse:
            parameter.grad = mean
        elif is_offloaded(parameter):
            self._download_grad(mean.to(self.dtype), layout)
        elif layout.zero_split or grad is None or stored(grad) is not mean:
            self._set_grad(mean.to(self.dtype), layout)
        grad = parameter.grad
        assert grad is not None
        mark_gradient(grad)
        self.stream = devices.stream_of(mean)
        self._reduced = weakref.ref(grad), _torch.version(stored(grad))
