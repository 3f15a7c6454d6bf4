"""Notices when the data ranks' copies of a weight or a gradient have been changed differently."""

import math
import struct
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from spectp import _torch, devices
from spectp.comm.late_checksums import LateValues, device_checksum
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum
from spectp.errors import RankError
from spectp.quantized.finding import stored_tensors
from spectp.spec.mesh import DP, DP_REPLICATE, EP_COPIES
from spectp.tensor.wrapper import layout_of, stored
from spectp.zero.param_state import ParamState

_COPY_AXES = DP, DP_REPLICATE, EP_COPIES  # of whole tensors, ZeRO's shards, and experts
_SAMPLES = 64
_CHECKSUMS = struct.Struct("4I3d")


def checksums(tensors: Sequence[Tensor | None]) -> list[int | None]:
    """A checksum of each tensor's shard. Those on a device are computed there, and read at once."""
    found: list[int | None] = [None] * len(tensors)
    on_device: dict[int, Tensor] = {}
    for index, tensor in enumerate(tensors):
        parts = [] if tensor is None else [stored(part) for part in stored_tensors([tensor])]
        parts = [part.detach() for part in parts if _torch.is_ordinary(part) and part.numel()]
        parts = [part.to_dense() if part.is_sparse else part for part in parts]
        if parts and devices.is_accelerated(parts[0]):
            on_device[index] = device_checksum(parts).to(devices.own())
        elif tensor is not None:
            found[index] = sum(checksum(part) for part in parts if not part.is_meta)
    values = torch.stack(list(on_device.values())).tolist() if on_device else []
    for index, value in zip(on_device, values, strict=True):
        found[index] = value
    return found


def differing_copies(
    tensors: Sequence[Tensor | None], axis_name: str, pg: ProcessGroup
) -> list[bool]:
    """A collective. For each tensor, whether it differs between the ranks that have one."""
    found = pg.axis(axis_name).exchange_json("compare copies", checksums(tensors))
    return [len(set(column) - {None}) > 1 for column in zip(*found, strict=True)]


def refuse_drifted_weights(states: Sequence[ParamState], pg: ProcessGroup) -> None:
    """A collective. A weight's old value is gone, so different writes cannot be merged."""
    names = []
    for axis in _COPY_AXES[: 2 + (pg.mesh.ep > 1)]:
        alike = [state for state in states if state.copy_axis == axis]
        tensors = [state.parameter if state.is_alive else None for state in alike]
        for state, differs in zip(alike, differing_copies(tensors, axis, pg), strict=True):
            if differs:
                names.append(state.name)
            elif state.is_alive:
                state.mark_copies_equal()
    if found := next(filter(None, pg.everyone.exchange_json("drifted weights", names[:1])), None):
        raise RankError(
            f"the data ranks have written different values to the parameter {found[0]}, so they "
            "no longer train one model. If a module writes to it in forward, as an Embedding with "
            "max_norm does, use zero_stage=3, which merges such writes. Otherwise write the same "
            "values on all ranks, or call init_module again, which gives all the first rank's"
        )


class GradientChecksums:
    """Tells whether reduced gradients were since edited in ways that differ between their copies.

    On the CPU that is known before the step, which can then average the edits. Reading from a
    device would make the host wait, so there the norms are compared once they have arrived.
    """

    def __init__(self, pg: ProcessGroup) -> None:
        self._pg = pg
        self._start_over()

    def _start_over(self) -> None:
        self._late, self._count, self._norms = LateValues(), 0, [0.0] * len(_COPY_AXES)

    def wait(self) -> None:
        self._late.wait()

    def pack(self, states: Sequence[ParamState]) -> bytes:
        """This rank's message about the gradients of `states`, for `differ` to compare."""
        sums = dict.fromkeys(_COPY_AXES, 0)
        on_device = {axis: list[Tensor]() for axis in _COPY_AXES}
        for state in states if self._pg.mesh.dp > 1 else ():
            if (grad := state.grad) is None or state.is_unreduced():
                continue
            if self._pg.mesh.degree(axis := layout_of(grad).copy_axis) == 1:
                continue
            local = grad.coalesce().values() if grad.is_sparse else stored(grad).detach()
            if not local.is_cpu:
                sums[axis] = zlib.crc32(bytes([is_edited := state.is_edited()]), sums[axis])
                on_device[axis] += [local] * is_edited
            elif state.is_edited():
                sums[axis] = checksum(local, sums[axis])
            else:  # a write through `.data` bumps no version, so a sample is always compared
                sums[axis] = checksum(local.flatten()[:: local.numel() // _SAMPLES + 1], sums[axis])
        for arrived in self._late.arrived():
            self._count, self._norms = (self._count + 1) % 2**32, arrived.tolist()
        if edited := next(filter(None, on_device.values()), None):
            zero = edited[0].new_zeros((), dtype=torch.float32)
            norms = [_torch.total_norm(some) if some else zero for some in on_device.values()]
            self._late.add(torch.stack(norms))
        return _CHECKSUMS.pack(self._count, *sums.values(), *self._norms)

    def differ(self, messages: Sequence[bytes]) -> bool:
        """`messages` has what `pack` gave on each rank."""
        if len(set(messages)) == 1:
            return False
        mesh, rows, found = self._pg.mesh, [_CHECKSUMS.unpack(one) for one in messages], False
        for column, axis in enumerate(_COPY_AXES, 1):
            for first, *others in ([rows[rank] for rank in line] for line in mesh.lines(axis)):
                found |= any(row[column] != first[column] for row in others)
                norms = (row[column + len(_COPY_AXES)] for row in others if row[0] == first[0])
                if any(_are_apart(norm, first[column + len(_COPY_AXES)]) for norm in norms):
                    self._start_over()
                    raise RankError(
                        "before an earlier step, the data ranks changed their gradients in place "
                        "and in different ways, so their weights now differ. Assign new gradients "
                        "instead (p.grad = p.grad + own), which a step averages, and restart "
                        "from a checkpoint"
                    )
        return found


def _are_apart(first: float, second: float) -> bool:
    """Beyond the rounding of different kernels. A GradScaler leaves norms that are not finite."""
    return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=1e-5)
