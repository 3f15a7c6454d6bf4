"""Where ZeRO cuts a parameter."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from torch import Tensor

from spectp.comm.process_group import ProcessGroup
from spectp.quantized.parameter import QuantizedParameter
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout
from spectp.spec.mesh import EP
from spectp.tensor.placement import is_tied_by_memory, stored_layout
from spectp.tensor.wrapper import layout_of

_ROWS_A_RANK = 16  # with fewer, the remainder would unbalance the ranks


@dataclass(frozen=True, eq=False)
class Share:
    """A `layout` with a ZeRO split, and the `cut` that this makes in `dim` of a tensor shard."""

    layout: Layout
    dim: int
    cut: Cut

    @cached_property
    def longest(self) -> int:
        return max(self.cut.sizes)

    @cached_property
    def is_in_rank_order(self) -> bool:
        """Whether each rank owns one range of the dim, after that of the rank before it."""
        return self.cut.repeat == 1 and len(self.cut.segments) == 1

    @cached_property
    def is_uniform(self) -> bool:
        return self.is_in_rank_order and self.longest * self.cut.parts == self.cut.size


@lru_cache(maxsize=1024)  # it takes time in proportion to the ranks, and most shapes repeat
def with_zero_split(layout: Layout, shape: tuple[int, ...], pg: ProcessGroup, axis: str) -> Layout:
    """`layout`, split along `axis` in place of any ZeRO split. Scalars cannot be split."""
    layout, parts = layout.without_zero, pg.mesh.degree(axis)
    if not shape or 0 in shape:
        return layout
    dims = range(len(shape))
    if layout.on(EP) and (shape[0] % (parts * pg.mesh.ep) or 0 in layout.unsharded.dims):
        dims = dims[1:]  # whole experts would not share out evenly
    fair = (d for d in dims if shape[d] % parts == 0 or shape[d] >= _ROWS_A_RANK * parts)
    dim = next(fair, max(dims, key=shape.__getitem__))
    return stored_layout(layout, pg).split_evenly(axis, dim, shape[dim], parts)


def share_of(parameter: Tensor, pg: ProcessGroup, axis: str) -> Share | None:
    """How `parameter` is split along `axis`, or would be. None if it cannot be."""
    if is_tied_by_memory(parameter):
        return None
    layout = layout_of(parameter)
    if layout.on(axis) is None:
        layout = with_zero_split(layout, parameter.shape, pg, axis)
    if (split := layout.on(axis)) is None:
        return None
    return Share(layout, split.dim, layout.without_zero.local_cut(split, pg.mesh, pg.rank()))


def splittable(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that ZeRO-3 splits. Of a quantised weight, those are the parts that grow."""
    for parameter in parameters:
        if isinstance(parameter, QuantizedParameter):
            dims = parameter._place.format.dims
            yield from (part for name, part in parameter._parts().items() if name in dims)
        else:
            yield parameter
