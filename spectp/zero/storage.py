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
from spectp.tensor.wrapper import layout_of
from spectp.zero.engine import Engine
from spectp.zero.param_state import ZeroSettings, is_sharded
from spectp.zero.partition import splittable, with_zero_split
from spectp.zero.placing import make_equal


def mark_memory_ties(tensors: Mapping[str, Tensor]) -> None:
    for name in memory_ties(tensors):
        if isinstance(tensor := tensors[name], SpecParameter):
            tensor._is_tied_by_memory = True


def storage_layout(
    tensor: Tensor, layout: Layout, pg: ProcessGroup, settings: ZeroSettings, is_part: bool
) -> Layout:
    """`layout` with the ZeRO split that `settings` ask for. `is_part` is of a quantised weight.

    A parameter that is only cast gets a split over the LOCAL axis. That divides nothing, but makes
    it a tensor whose ops spectp sees.
    """
    axis, dtype = layout.data_axes(pg.mesh).shard, settings.compute_dtype
    # At stages 1 and 2 a rank then holds its float32 shard and a half-precision whole.
    is_narrowed = dtype is not None and tensor.is_floating_point() and not is_part
    is_narrowed = is_narrowed and dtype is not None and dtype.itemsize < tensor.element_size()
    shards = settings.stage == 3 or (settings.stage > 0 and is_narrowed) or is_sharded(tensor)
    if shards and pg.mesh.degree(axis) > 1 and not is_tied_by_memory(tensor):
        return with_zero_split(layout, tensor.shape, pg, axis)
    is_cast = dtype is not None or layout_of(tensor).zero_split is not None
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
    for tensor, layout in storage_layouts(new if may_split else (), {}, pg, settings).items():
        if layout.zero_split and layout != layout_of(tensor):
            set_layout(tensor, pg, layout, placement(tensor)[2])
    Engine.of(pg).manage(new, settings)
