"""Views that need the sequence whole, such as one position of it, or its chunks.

Such a view is lazy, so that writes reach its base. But it reads from a copy of the base that is cut
by heads or channels instead. All views of the base share that copy, so a loop over the positions
makes one all-to-all, and then computes on each rank's own channels.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.spec.layout import Layout
from spectp.spec.mesh import CP
from spectp.tensor.lazy_view import Link, Source, defer_from, follow
from spectp.tensor.meta import Meta
from spectp.tensor.redistribute import resolve_lazy, with_layout
from spectp.tensor.rules import Reshape, View
from spectp.tensor.solver import trades
from spectp.tensor.view_solver import Solved, solve_view
from spectp.tensor.wrapper import Sharded

# The copies live as long as the shard's memory does. A view keeps that alive, so all ranks find
# the same ones here.
_COPIES = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, tuple[int, Tensor]]]()
# The shards that `local_tensor` has handed out, each with its bytes when its copies were made.
_EXPOSED = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor | None]()


def _bytes_behind(shard: Tensor) -> Tensor:
    with _torch.no_dispatch_modes():
        return shard.new_empty(0, dtype=torch.uint8).set_(shard.untyped_storage())


def note_exposed(tensor: Sharded) -> None:
    """From now on, NumPy or a raw kernel may write to the shard without bumping its version."""
    meta, shard = tensor._meta, tensor._local
    if meta.layout.on(CP) and not (meta.is_traced or shard.is_meta):
        storage = shard.untyped_storage()
        if storage not in _EXPOSED:
            _EXPOSED[storage] = _bytes_behind(shard).clone() if storage in _COPIES else None


def _drop_stale_copies(shard: Tensor) -> None:
    if (storage := shard.untyped_storage()) in _EXPOSED:
        now, then = _bytes_behind(shard), _EXPOSED[storage]
        if then is None or not now.equal(then):
            _EXPOSED[storage] = now.clone()
            _COPIES.pop(storage, None)


def _is_chunking(old: Meta, solved: Solved) -> bool:
    """Whether a reshape divides the sequence into chunks, which a scan will then go through."""
    before, after = old.layout.on(CP), solved[0][0].layout.on(CP)
    assert before is not None and after is not None
    return before.dim < len(old.shape) - 1 and after.cut.period < before.cut.period


def layout_for(rule: View | Reshape, meta: Meta, results: Any, solved: Solved | None) -> Any:
    """The layout from which a view should read, or None if that is the one in `meta`."""
    if not meta.layout.on(CP) or meta.is_traced or meta.layout.partial or 0 in meta.shape:
        return None
    if solved and not (isinstance(rule, Reshape) and _is_chunking(meta, solved)):
        return None
    layouts = [meta.layout.plus(split) for split in trades(meta.layout, meta.shape)]
    if solved:  # The chunks could stay as they are cut, so only a cut by heads is a gain.
        layouts = [one for one in layouts if 0 < one.on(CP).dim < len(meta.shape) - 1]  # type: ignore[union-attr]
    elif isinstance(rule, View):  # A loop must gather once even where nothing can be traded.
        layouts.append(meta.layout.without(CP))
    return next(
        (one for one in layouts if solve_view(rule, meta.replace(layout=one), results)), None
    )


class _Traded(Source):
    """The source of views that read from a copy of their base, which is cut as `layout` says."""

    def __init__(self, tensor: Sharded, layout: Layout) -> None:
        super().__init__(tensor)
        self._layout = layout

    def _copy(self, layout: Layout) -> Tensor:
        meta, shard = self.tensor._meta, self.tensor._local
        if shard.is_inference():  # which does not count its writes
            return with_layout(self.tensor, layout, meta.pg)
        _drop_stale_copies(shard)
        copies = _COPIES.setdefault(shard.untyped_storage(), {})
        key, version = (meta, shard.storage_offset(), layout), _torch.version(shard)
        if key not in copies or copies[key][0] != version:
            with torch.inference_mode(False), torch.no_grad():
                copies[key] = version, with_layout(self.tensor, layout, meta.pg)
        return copies[key][1]

    def _view(self, chain: tuple[Link, ...], layout: Layout) -> Tensor:
        with _torch.no_torch_function():
            return resolve_lazy(follow(self._copy(layout), chain))

    def view(self, chain: tuple[Link, ...]) -> Tensor:
        view = self._view(chain, self._layout)
        if isinstance(view, Sharded) and chain[0].op is not torch.ops.aten.view.default:
            # Each step may need its slice on all ranks, as a scan needs what its channels share.
            view._uncut = partial(self._view, chain, self._layout.without(CP))
        return view


def defer(op: _torch.Op, layout: Layout, base: Sharded, /, *rest: Any, **kwargs: Any) -> Any:
    if op is torch.ops.aten._unsafe_view.default:  # Nothing else refers to this base.
        return op(with_layout(base, layout, base._meta.pg), *rest)
    return defer_from(_Traded(base, layout).pin(), (), op, base, rest, kwargs)
