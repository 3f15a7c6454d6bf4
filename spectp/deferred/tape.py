"""Records ops in place of running them, and later replays those that one tensor needs.

A *cell* is a storage that does not exist yet, with the list of recorded ops that write it. Random
ops form a chain: each starts from the generator state that the one before it leaves. To replay one,
those before it are replayed too, one at a time, and only their final states are kept.
"""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from spectp import _torch
from spectp.comm.raw_memory import memory_of
from spectp.tensor.arguments import Args, Kwargs

_UNLIKELY_SEED = 0x5EC7 << 40
_clock = itertools.count()


@dataclass(eq=False)
class Cell:
    nbytes: int
    device: torch.device
    writers: list["Node"] = field(default_factory=list)
    is_weight: bool = False  # a parameter, or computed from one after the model was built
    real: torch.Tensor | None = None  # its bytes, once they exist for good


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor within a cell. `like` is a meta tensor with its shape, strides, offset and dtype."""

    cell: Cell
    like: torch.Tensor

    @property
    def fills_cell(self) -> bool:
        return self.like.nbytes == self.cell.nbytes and _torch.is_dense(self.like)

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        like = self.like
        tensor = memory.new_empty(0, dtype=like.dtype)
        return tensor.set_(
            memory.untyped_storage(), like.storage_offset(), like.shape, like.stride()
        )


@dataclass(eq=False)
class Node:
    """One recorded op."""

    op: Callable[..., Any]
    arguments: Any  # (args, kwargs), with Slots for lazy tensors
    reads: list[Cell]
    results: list[Slot | None]
    replaces: list[Cell]  # cells of which nothing earlier survives this op
    generator: torch.Generator | None = None
    before: "Node | torch.Tensor | None" = None  # the generator's state, or the op that leaves it
    after: torch.Tensor | None = None
    time: int = field(default_factory=lambda: next(_clock))

    @property
    def slots(self) -> list[Slot]:
        leaves = (*_torch.tree_leaves(self.arguments), *self.results)
        return [leaf for leaf in leaves if isinstance(leaf, Slot)]


class _Token(NamedTuple):
    device: torch.device
    seed: int
    checksum: int


# A recorded op does not advance its generator properly. It leaves a state that stands for "after
# this op", so that seeding, saving and restoring in between all keep their meaning.
_pending: dict[_Token, Node] = {}


def _token(generator: torch.Generator) -> _Token:
    return _Token(
        generator.device, generator.initial_seed(), zlib.crc32(memory_of(generator.get_state()))
    )


def chain(node: Node, generator: torch.Generator) -> None:
    node.generator = generator
    node.before = _pending.get(_token(generator)) or generator.get_state()
    generator.manual_seed(_UNLIKELY_SEED + _token(generator).checksum)
    _pending[_token(generator)] = node


def catch_up(generator: torch.Generator) -> None:
    """Gives `generator` the state that it would have if the recorded ops had run."""
    node = _pending.get(_token(generator))
    if node is not None:
        generator.set_state(_state_after(node))


def forget_pending() -> None:
    _pending.clear()


def _state_after(node: Node) -> torch.Tensor:
    missing: list[Node] = []
    earlier: Node | torch.Tensor | None = node
    while isinstance(earlier, Node) and earlier.after is None:
        missing.append(earlier)
        earlier = earlier.before
    for step in reversed(missing):
        _replay([*needed(step.reads, step.time), step], keep=set())
    assert node.after is not None
    return node.after


def needed(cells: list[Cell], time: float = float("inf")) -> list[Node]:
    """The ops, in order, that give `cells` the values they had at `time`."""
    nodes: set[Node] = set()
    wanted = [(cell, time) for cell in cells]
    while wanted:
        cell, until = wanted.pop()
        for node in (node for node in reversed(cell.writers) if node.time < until):
            if node not in nodes:
                nodes.add(node)
                wanted += [(read, node.time) for read in node.reads]
            if cell in node.replaces:
                break
    return sorted(nodes, key=lambda node: node.time)


def evaluate(slot: Slot) -> torch.Tensor:
    if slot.cell.real is not None:
        return slot.within(slot.cell.real)
    return evaluate_all([slot])[0]


def evaluate_all(slots: list[Slot]) -> list[torch.Tensor]:
    """Computes several slots' values, and runs the ops that they share only once."""
    cells = [slot.cell for slot in slots if slot.cell.real is None]
    nodes = needed(cells)
    with _torch.no_dispatch_modes(), torch.no_grad():
        for node in nodes:  # first, so that their memory is free again before ours is taken
            if isinstance(node.before, Node) and node.before not in nodes:
                _state_after(node.before)
        memories = _replay(nodes, keep=set(cells))
        return [slot.within(memories.get(slot.cell, slot.cell.real)) for slot in slots]  # type: ignore[arg-type]


def _replay(nodes: list[Node], keep: set[Cell]) -> dict[Cell, torch.Tensor]:
    """Runs `nodes` in order. Each cell's memory is freed after its last use, unless in `keep`."""
    memories: dict[Cell, torch.Tensor] = {}
    last_use = {slot.cell: node for node in nodes for slot in node.slots}

    def tensor(slot: Slot) -> torch.Tensor:
        cell = slot.cell
        if cell not in memories:
            memories[cell] = torch.empty(cell.nbytes, dtype=torch.uint8, device=cell.device)
        return slot.within(memories[cell])

    for node in nodes:
        args, kwargs = _torch.tree_map_only(Slot, tensor, node.arguments)
        for slot, result in zip(
            node.results, _torch.tree_leaves(_run(node, args, kwargs)), strict=False
        ):
            if slot is not None and slot.fills_cell and result.stride() == slot.like.stride():
                memories[slot.cell] = result
            elif slot is not None:
                tensor(slot).copy_(result)
        args = kwargs = result = None
        for cell in {slot.cell for slot in node.slots} - keep:
            if last_use[cell] is node:
                del memories[cell]
    return memories


def _run(node: Node, args: Args, kwargs: Kwargs) -> Any:
    if node.generator is None or node.before is None:
        return node.op(*args, **kwargs)
    start = _state_after(node.before) if isinstance(node.before, Node) else node.before
    present = node.generator.get_state()
    node.generator.set_state(start)
    try:
        result = node.op(*args, **kwargs)
        node.after = node.generator.get_state()
    finally:
        node.generator.set_state(present)
    return result
