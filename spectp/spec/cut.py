"""Which rank owns each index of one dim.

A *run* is a stretch of indices with one owner. A *cut* is a list of runs, repeated. Uneven heads
are one run a rank; fused q|k|v repeats that three times; batch and heads folded into one dim repeat
it once a sample. Cuts are kept in their shortest form, so equal ownership means equal cuts.

Under torch.compile, lengths and repeats may be symbolic, so this is arithmetic and comparison only.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

Run = tuple[int, int]  # (owner, length)


def even_sizes(size: int, parts: int) -> tuple[int, ...]:
    """`size` in `parts` pieces, the longer ones first; some are empty if `size < parts`."""
    return tuple((size + parts - 1 - rank) // parts for rank in range(parts))


def _joined(runs: Iterable[Run]) -> tuple[Run, ...]:
    joined: list[Run] = []
    for owner, length in runs:
        if length and joined and joined[-1][0] == owner:
            joined[-1] = (owner, joined[-1][1] + length)
        elif length:
            joined.append((owner, length))
    return tuple(joined)


def _between(runs: Iterable[Run], start: int, stop: int) -> Iterator[Run]:
    position = 0
    for owner, length in runs:
        if position >= stop:
            return
        yield owner, max(0, min(stop, position + length) - max(start, position))
        position += length


@dataclass(frozen=True)
class Cut:
    """`runs`, `repeat` times over, shared among `parts` ranks. Build it with the class methods."""

    parts: int
    runs: tuple[Run, ...]
    repeat: int = 1

    @classmethod
    def from_runs(cls, parts: int, runs: Iterable[Run], repeat: int = 1) -> "Cut":
        runs = _joined(runs) if repeat else ()
        if len(runs) <= 1:
            return cls(parts, tuple((owner, length * repeat) for owner, length in runs))
        period = sum(length for _, length in runs)
        for times in range(len(runs) // 2, 1, -1):
            if period % times == 0:
                unit = _joined(_between(runs, 0, period // times))
                if _joined(unit * times) == runs:
                    return cls(parts, unit, repeat * times)
        return cls(parts, runs, repeat)

    @classmethod
    def from_segments(cls, segments: Sequence[Sequence[int]], repeat: int = 1) -> "Cut":
        """Each segment lists how many of its indices go to rank 0, rank 1 and so on."""
        runs = (run for sizes in segments for run in enumerate(sizes))
        return cls.from_runs(len(segments[0]), runs, repeat)

    @classmethod
    def even(cls, size: int, parts: int, repeat: int = 1) -> "Cut":
        cut = cls.from_segments([even_sizes(size // repeat, parts)], repeat)
        return cut.of_size(size // repeat * repeat)

    @classmethod
    def rotated(cls, size: int, parts: int, turn: int) -> "Cut":
        """As `even`, but rank `turn` is the first to get an index that is left over."""
        sizes = even_sizes(size, parts)
        return cls.from_segments([[sizes[(rank - turn) % parts] for rank in range(parts)]])

    @classmethod
    def concatenated(cls, cuts: Sequence["Cut"]) -> "Cut":
        joined = cls.from_runs(cuts[0].parts, (run for cut in cuts for run in cut.all_runs))
        return joined.of_size(sum(cut.size for cut in cuts))

    @cached_property
    def period(self) -> int:
        return sum(length for _, length in self.runs)

    @cached_property
    def size(self) -> int:
        return self.period * self.repeat

    def of_size(self, size: int) -> "Cut":
        """Tells a new cut its size. The compiler cannot see that symbolic lengths add up to it."""
        if type(size) is not int:
            vars(self).update(size=size, period=size // self.repeat)
        return self

    @property
    def all_runs(self) -> tuple[Run, ...]:
        return self.runs * self.repeat

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many indices each rank owns."""
        sizes = [0] * self.parts
        for owner, length in self.runs:
            sizes[owner] += length * self.repeat
        return tuple(sizes)

    @property
    def fullest(self) -> int:
        """The first of the ranks that own most."""
        return self.sizes.index(max(self.sizes))

    @property
    def segments(self) -> tuple[tuple[int, ...], ...]:
        """One period, as `from_segments` takes it."""
        segments, last = [[0] * self.parts], -1
        for owner, length in self.runs:
            if owner <= last:
                segments.append([0] * self.parts)
            segments[-1][owner], last = length, owner
        return tuple(map(tuple, segments))

    @cached_property
    def _spans_by_owner(self) -> list[list[tuple[int, int]]]:
        spans, position = [list[tuple[int, int]]() for _ in range(self.parts)], 0
        for owner, length in self.runs:
            spans[owner].append((position, length))
            position += length
        return spans

    def spans(self, rank: int) -> list[tuple[int, int]]:
        """The (start, length) pairs that `rank` owns within one period."""
        return list(self._spans_by_owner[rank])

    def ranges(self, rank: int) -> list[tuple[int, int]]:
        """The (start, length) pairs that `rank` owns in the whole dim."""
        spans = self.spans(rank)
        return [(i * self.period + start, n) for i in range(self.repeat) for start, n in spans]

    def window(self, start: int, stop: int, step: int = 1) -> "Cut":
        """The cut of `dim[start:stop:step]`."""
        runs, position = [], 0
        for owner, length in _between(self.all_runs, start, stop):
            runs.append((owner, -(-(position + length) // step) - -(-position // step)))
            position += length
        return Cut.from_runs(self.parts, runs)

    def restricted(self, ranges: Iterable[tuple[int, int]]) -> "Cut":
        """The cut of the dim that is left when only the ascending `ranges` are kept."""
        kept, runs = [], iter(self.all_runs)
        owner = end = 0
        for start, length in ranges:
            stop = start + length
            while start < stop:
                while end <= start:
                    owner, run = next(runs)
                    end += run
                kept.append((owner, min(stop, end) - start))
                start = min(stop, end)
        return Cut.from_runs(self.parts, kept)

    def subdivided(self, parts: int) -> "Cut":
        """The cut along another axis that splits each owner's indices evenly over `parts` ranks."""
        runs: list[Run] = []
        seen = [0] * self.parts
        for owner, length in self.all_runs:
            shares = Cut.even(self.sizes[owner], parts)
            runs += shares.window(seen[owner], seen[owner] + length).all_runs
            seen[owner] += length
        return Cut.from_runs(parts, runs)

    def scaled(self, factor: int) -> "Cut":
        """Every index becomes `factor` neighbours."""
        runs = ((owner, length * factor) for owner, length in self.runs)
        return Cut.from_runs(self.parts, runs, self.repeat).of_size(self.size * factor)

    @property
    def unit(self) -> "Cut":
        """One period."""
        return Cut(self.parts, self.runs).of_size(self.period)

    def tiled(self, times: int) -> "Cut":
        return Cut.from_runs(self.parts, self.runs, self.repeat * times).of_size(self.size * times)

    def coarsened(self, factor: int) -> "Cut | None":
        """The inverse of `scaled`, or None if some `factor` neighbours have several owners."""
        if any(length % factor for _, length in self.runs):
            return None
        runs = ((owner, length // factor) for owner, length in self.runs)
        return Cut.from_runs(self.parts, runs, self.repeat).of_size(self.size // factor)
