"""The hooks through which torch.distributed.checkpoint saves and loads a sharded tensor.

To it, a rank holds boxes of the whole tensor. A shard is one box, or several if a dim is cut in
pieces, as that of a fused projection is. It drops the boxes that several ranks have by itself.
"""

from itertools import accumulate, product
from typing import Any

import torch
from torch import Size, Tensor

from spectp.errors import CheckpointError
from spectp.spec.layout import ranges_of
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.wrapper import Sharded, is_lazy, stored


def _pieces(tensor: Sharded) -> list[dict[int, slice]]:
    """For each dim: where each of this rank's pieces starts in the whole, and lies in the shard."""
    meta, pieces = tensor._meta, []
    if is_lazy(tensor) or meta.layout.partial:
        raise CheckpointError(
            f"no rank holds a part of this tensor of shape {list(meta.shape)}, which is a view or "
            "a sum across the shards: pass the tensor it comes from, or spectp.full_tensor of it"
        )
    if not meta.shape.numel():
        return [{0: slice(0, size)} for size in meta.shape]
    for pairs in ranges_of(meta.shape, meta.layout, meta.pg.mesh, meta.pg.rank()):
        ends = zip(pairs, accumulate(length for _, length in pairs), strict=True)
        pieces.append({start: slice(end - length, end) for (start, length), end in ends})
    return pieces


def _boxes(tensor: Sharded) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata  # it takes a second to import

    return [
        ChunkStorageMetadata(
            Size(start for start, _ in box), Size(s.stop - s.start for _, s in box)
        )
        for box in product(*(one.items() for one in _pieces(tensor)))
    ]


def boxes_to_load(tensor: Sharded) -> list[Any]:
    torch.autograd.graph.increment_version([tensor, stored(tensor)])
    return _boxes(tensor)


def boxes_to_save(tensor: Sharded, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties(tensor._meta.dtype)
    return [
        WriteItem(
            MetadataIndex(name, box.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(box, properties, tensor._meta.shape),
        )
        for box in _boxes(tensor)
    ]


def box_at(tensor: Sharded, index: Any) -> Tensor:
    place = (pieces[start] for pieces, start in zip(_pieces(tensor), index.offset, strict=True))
    return local_tensor(tensor).detach()[tuple(place)]
