"""How a sharded tensor enters and leaves a compiled graph: as its shard, and a description.

The compiler compares descriptions to decide whether a graph can be used again, and may keep them
on disk. So they hold only values, and where they can, they say how a dim is cut without saying how
long it is: then one graph serves every batch size and length.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

import torch

from spectp import _torch, progress
from spectp.comm.process_group import GROUPS, ProcessGroup
from spectp.errors import ShardError
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split, batch_splits
from spectp.spec.mesh import DEPTH, ROW, Mesh
from spectp.spec.specs import ComputeSpec
from spectp.tensor import backends, unshard
from spectp.tensor.aliasing import overlap
from spectp.tensor.boundaries import full_tensor, gradient_layout
from spectp.tensor.lazy_view import Link, Source, lazy
from spectp.tensor.meta import Meta, describe
from spectp.tensor.redistribute import shard_of
from spectp.tensor.rules import USER_RULES
from spectp.tensor.wrapper import CLASSES, Sharded, layout_of, meta_for, stored, wrap

# The group's key, each split as (axis, dim, how it is cut), the axes of a partial sum, the device
# and the compute spec.
Description = tuple[str, tuple[Any, ...], tuple[str, ...], torch.device, ComputeSpec | None]


def _by_name(size: int, axis: str, mesh: Mesh) -> dict[str, Cut]:
    cuts = {"even": Cut.even(size, mesh.degree(axis))}
    if axis in (DEPTH, ROW) and (split := batch_splits(size, mesh).on(axis)):
        cuts["batch"] = split.cut
    return cuts


def _is_same(first: Cut, second: Cut) -> bool:
    pairs = zip_longest(sum(first.runs, ()), sum(second.runs, ()), fillvalue=-1)
    return all(_torch.statically_known_true(a == b) for a, b in pairs)  # `==` would add guards


def _described(meta: Meta, is_final: bool) -> Description:
    """With `is_final`, a cut that has no such description is fixed to its present sizes."""
    splits, mesh = [], meta.pg.mesh
    for axis, dim, cut in meta.layout.splits:
        named = (
            _by_name(meta.shape[dim], axis, mesh) if _torch.guard_or_false(cut.repeat == 1) else {}
        )
        runs = cut.runs
        how = next((name for name, known in named.items() if _is_same(known, cut)), None)
        if how is None and is_final:
            runs = tuple((owner, int(length)) for owner, length in runs)
        splits.append((axis, dim, how or (runs, not named)))
    return meta.pg.key, tuple(splits), tuple(sorted(meta.layout.partial)), meta.device, meta.compute


_remembered = lru_cache(maxsize=4096)(_described)  # the compiler's guards ask on every call


def _layout(description: Description, shape: Sequence[int]) -> Layout:
    group, cuts, summands, *_ = description
    mesh, splits = GROUPS[group].mesh, []
    for axis, dim, how in cuts:
        if isinstance(how, str):
            cut = _by_name(shape[dim], axis, mesh)[how]
        else:
            cut = Cut.from_runs(mesh.degree(axis), how[0])
            cut = cut.tiled(shape[dim] // cut.size) if how[1] else cut
        _torch.require(cut.size == shape[dim])
        splits.append(Split(axis, dim, cut))
    return Layout.of(splits, summands)


_compiling = partial(progress.clock, "compiling")


def flatten(tensor: Any) -> tuple[list[str], tuple[Any, ...]]:
    """`__tensor_flatten__`: the name of the inner tensor, and the values that describe the rest."""
    meta = tensor._meta
    is_final = meta.is_traced and _torch.is_functionalized(stored(tensor))
    description = _described(meta, is_final) if meta.is_traced else _remembered(meta, False)
    if not meta.is_lazy:
        return ["_local"], (description, tensor._compute_dtype)
    chain = [(link.op.name(), *link[1:]) for link in tensor._chain]
    chain = _torch.tree_map_only(torch.SymInt, int, chain) if is_final else chain
    return ["_root"], (description, meta.dtype, getattr(tensor._source, "dtype", None), chain)


def _meta_from(
    description: Description,
    pg: ProcessGroup,
    shape: Sequence[int],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    on: torch.device,
    traced: bool,
) -> Meta:
    device = description[-2] if on.type == "cpu" else on  # an offloaded shard is on the host
    layout = _layout(description, shape)
    return describe(pg, shape, strides, dtype, device, layout, description[-1], traced, False, 1)


_remembered_meta = lru_cache(maxsize=4096)(_meta_from)  # for each result of each call of a graph


def unflatten(
    cls: type, inner: dict[str, Any], context: Any, shape: Sequence[int], strides: Sequence[int]
) -> Any:
    """`__tensor_unflatten__`: the inverse of `flatten`, for real tensors and for traced ones."""
    (data,), (description, dtype, *view) = inner.values(), context
    pg, traced = GROUPS[description[0]], _torch.is_traced(stored(data))
    fields = pg, tuple(shape), tuple(strides), dtype if view else data.dtype, data.device, traced
    meta = (_meta_from if traced else _remembered_meta)(description, *fields)
    if not traced and _torch.in_function_forward():
        _torch.map_incoming_gradients(_coercible)
    if view:
        source = unshard.Unsharded(data, view[0]) if view[0] else Source(data)
        chain = tuple(Link(_torch.op_named(name), *rest) for name, *rest in view[1])
        return lazy(source, chain, meta)
    if traced:
        _torch.around_compiling(_compiling)
    for size, expected in zip(data.shape, meta.local_shape, strict=True) if traced else ():
        _torch.require(size == expected)  # the compiler gives the shard symbols of its own
    tensor = wrap(data, meta, cls)
    if dtype is not None:
        tensor._compute_dtype = dtype
    return tensor


def refuse_aliased_inputs(asked: Sharded, inputs: list[tuple[Any, bool]]) -> None:
    """Raises if a graph writes to overlapping inputs. torch compares only wrappers' storages."""
    if asked is not next((one for one, _ in inputs if isinstance(one, Sharded)), None):
        return  # the first sharded input checks for all
    by_storage = defaultdict(list)
    for one, is_written in inputs:
        if isinstance(one, torch.Tensor) and _torch.is_ordinary(shard := stored(one)):
            by_storage[_torch.storage_id(shard)].append((one, is_written))
    pairs = (pair for group in by_storage.values() for pair in combinations(group, 2))
    for (first, writes_first), (second, writes_second) in pairs:
        is_ours = isinstance(first, Sharded) or isinstance(second, Sharded)
        if is_ours and (writes_first or writes_second):
            views = [_torch.example_view(stored(one)) for one in (first, second)]
            with _torch.no_dispatch_modes():  # Comparing views with gaps needs real tensors.
                do_overlap = overlap(*views)
            # A rank that holds nothing of one view raises too, as the ranks that hold it may.
            if do_overlap or bool(views[0].numel()) != bool(views[1].numel()):
                raise ShardError(
                    "this compiled function writes to a sharded input that shares memory with "
                    "another input, which torch cannot compile: pass one tensor and take the view "
                    "inside the function, or pass a clone()"
                )


def _coercible(grad: torch.Tensor) -> torch.Tensor:
    """`grad` as one of our classes, the only kind that torch can convert for a sharded result."""
    return grad if isinstance(grad, Sharded) else grad.as_subclass(CLASSES["SpecTensor"])


def _wrapped(local: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """Wraps even an unsplit `local`, since torch expects a wrapper's gradient to be a wrapper."""
    return wrap(local, meta_for(local, layout, pg))


def expected_gradient(result: Sharded) -> torch.Tensor:
    """A fake gradient for `result`, with which the compiler traces backward."""
    layout, pg = gradient_layout(result), result._meta.pg
    if layout == result._meta.layout and not result._meta.is_lazy:
        return result
    shape = layout.local_shape(result.shape, pg.mesh, pg.rank())
    local = stored(result).new_empty(shape, dtype=result.dtype, device=result._meta.device)
    return _wrapped(local, layout, pg)


def coerce_gradient(grad: torch.Tensor, context: Any) -> torch.Tensor:
    """`grad` in the layout that backward was traced with; a context of None stands for plain."""
    if context is None:
        return full_tensor(grad)
    layout, pg = _layout(context[0], grad.shape), GROUPS[context[0][0]]
    local = shard_of(grad if layout_of(grad) else full_tensor(grad), layout, pg)
    return _wrapped(local.contiguous(), layout, pg)


@cache
def source_checksum() -> int:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


@_torch.run_while_tracing
def group_cache_key(group: str) -> str:
    """All that shapes this rank's graph besides its inputs, for the compiler's shared disk cache.

    An op that makes collectives of plain inputs takes this as an argument.
    """
    pg = GROUPS[group]
    rules = [(getattr(op, "__qualname__", str(op)), rule) for op, rule in USER_RULES.items()]
    settings = unshard.in_model(), backends.settings(), rules, source_checksum()
    return repr((pg.rank(), settings, pg.device_groups()))


def cache_key(tensor: Sharded) -> str:
    """What a sharded input adds to the key of its graph."""
    meta, shard = tensor._meta, stored(tensor)
    own = flatten(tensor)[1], meta.shape, meta.strides, shard.shape, shard.stride(), shard.device
    kind = type(tensor), tensor.requires_grad, meta.dtype, meta.device, shard.storage_offset()
    return repr((own, kind, group_cache_key(meta.pg.key)))
