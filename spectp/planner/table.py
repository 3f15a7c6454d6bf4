"""A plan as a table for people, with repeated layers folded into one row."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

_HEAD = ("parameter", "n", "shape", "spec", "most a rank", "collectives; notes")
# What one use of a weight in each role costs, forward and backward.
_COLLECTIVES = {
    "col": "all-reduce in backward, shared by one input's uses",
    "col+gather": "all-gather; all-reduce in backward",
    "row": "all-reduce",
    "grid": "SUMMA broadcasts and reductions",
}


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def plan_table(plan: Any) -> str:
    lines = in_columns([_HEAD, *_rows(plan)])
    whole = sum(entry.itemsize * prod(entry.shape) for entry in plan.values())
    fullest = max(plan.bytes_by_rank())
    share = f" ({fullest / whole:.0%})" if whole else ""
    stored = f"{human_bytes(fullest)} of {human_bytes(whole)}{share}"
    return "\n".join([*lines, f"{plan.tp_degree} ranks; the fullest stores {stored}"])


def _rows(plan: Any) -> Iterator[tuple[str, ...]]:
    """One row for all the parameters that differ only in their layers' numbers."""
    folded: dict[tuple[Any, ...], list[str]] = {}
    for name, entry in plan.items():
        pattern = ".".join("*" if part.isdecimal() else part for part in name.split("."))
        folded.setdefault((pattern, entry.shape, entry.role, entry.note), []).append(name)
    for (pattern, shape, role, note), names in folded.items():
        totals = map(sum, zip(*map(plan.bytes_by_rank, names), strict=True))
        yield (
            names[0] if len(names) == 1 else pattern,
            str(len(names)),
            "x".join(map(str, shape)),
            _spec_in_words(plan, names[0]),
            human_bytes(max(totals)),
            "; ".join(filter(None, [_COLLECTIVES.get(role), note])),
        )


def _spec_in_words(plan: Any, name: str) -> str:
    parts = []
    for _, dim, cut in plan.layout(name).splits:
        sizes = "/".join(map(str, cut.sizes)) if cut.parts <= 4 else f"up to {max(cut.sizes)}"
        segments = cut.repeat * len(cut.segments)
        parts.append(f"dim {dim}: {sizes}" + (f" in {segments} segments" if segments > 1 else ""))
    return " ".join([plan[name].role, ", ".join(parts)]).strip()
