"""Decides along which axis the engine stores each parameter, and takes in new parameters."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from spectp.comm.process_group import ProcessGroup
from spectp.quantized.finding import stored_tensors
from spectp.spec.layout import Layout
from spectp.spec.mesh import EP, LOCAL
from spectp.tensor.aliasing import memory_ties
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import is_tied_by_memory, placement, set_layout
from spectp.tensor.wrapper import Composite, layout_of
from spectp.zero.engine import Engine
from spectp.zero.param_state import ZeroSettings, is_sharded
from spectp.zero.partition import splittable, with_zero_split
from spectp.zero.placing import make_equal


def mark_memory_ties(tensors: Mapping[str, Tensor]) -> None:
    for name in memory_ties(tensors):
        if isinstance(tensor := tensors[name], SpecParameter):
            tensor._is_tied_by_memory = True


def _has_master(tensor: Tensor, settings: ZeroSettings) -> bool:
    """Whether ops compute with a copy of `tensor`: a narrower one, or one on the device."""
    dtype = settings.compute_dtype or tensor.dtype
    is_narrowed = tensor.is_floating_point() and dtype.itemsize < tensor.element_size()
    return is_narrowed or (settings.offload and tensor.requires_grad)


def mark_offloaded(parameters: Iterable[Tensor], settings: ZeroSettings) -> None:
    """Has their master weights go to host memory when they are next laid out, or moved."""
    for parameter in parameters if settings.offload else ():
        is_plain = isinstance(parameter, SpecParameter) and not isinstance(parameter, Composite)
        if is_plain and _has_master(parameter, settings) and not is_tied_by_memory(parameter):
            parameter._offloads = True  # type: ignore[attr-defined]


def storage_layout(
    tensor: Tensor, layout: Layout, pg: ProcessGroup, settings: ZeroSettings, is_part: bool
) -> Layout:
    """`layout` with the ZeRO split that `settings` ask for. `is_part` is of a quantised weight.

    A parameter that is only cast or offloaded gets a split over the LOCAL axis. That divides
    nothing, but makes it a tensor whose ops spectp sees.
    """
    axis, dtype = layout.data_axes(pg.mesh).shard, settings.compute_dtype
    # At stages 1 and 2 a rank holds its shard of a master weight, and a whole copy to compute with.
    has_master = not is_part and _has_master(tensor, settings)
    shards = settings.stage == 3 or (settings.stage > 0 and has_master) or is_sharded(tensor)
    if shards and pg.mesh.degree(axis) > 1 and not is_tied_by_memory(tensor):
        return with_zero_split(layout, tensor.shape, pg, axis)
    is_cast = dtype is not None or has_master or layout_of(tensor).zero_split is not None
    if is_cast and not layout.on(EP):  # spectp sees the ops on experts anyway
        return with_zero_split(layout, tensor.shape, pg, LOCAL)
    return layout.without_zero


def storage_layouts(
    parameters: Iterable[Tensor],
    planned: Mapping[Tensor, Layout],
    pg: ProcessGroup,
    settings: ZeroSettings,
) -> dict[Tensor, Layout]:
    """For each tensor that can be split. One that is not `planned` keeps its tensor layout."""
    layouts: dict[Tensor, Layout] = {}
    for parameter in parameters:
        for tensor in splittable([parameter]):
            if isinstance(tensor, SpecParameter):
                layout = planned.get(tensor, placement(tensor)[1])
                is_part = tensor is not parameter
                layouts[tensor] = storage_layout(tensor, layout, pg, settings, is_part)
    return layouts


def adopt_parameters(
    new: dict[Tensor, str], pg: ProcessGroup, settings: ZeroSettings, may_split: bool = True
) -> None:
    """A collective. Gives these named parameters the first rank's values, and manages them."""
    mark_memory_ties({str(index): tensor for index, tensor in enumerate(new)})
    for tensor in stored_tensors(new):
        make_equal(tensor, pg, pg.everyone)
    mark_offloaded(new, settings)
    for tensor, layout in storage_layouts(new if may_split else (), {}, pg, settings).items():
        if layout.zero_split and layout != layout_of(tensor):
            set_layout(tensor, pg, layout, placement(tensor)[2])
    Engine.of(pg).manage(new, settings)
