"""Each workload as an index program, and as the PyTorch that a user would write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from benchmarks.suite import fused, library, mapped, memory
from benchmarks.suite.workload import Scale, Workload


class _Grouped(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def group(self) -> str: ...


_Row = TypeVar("_Row", bound=_Grouped)


def workloads(scale: str, dtype: str | None = None) -> list[Workload]:
    """`gpu` is full size, mostly in 16-bit floats; `cpu` is float32 at sizes that fit two cores;
    `small` is tiny and ragged. `dtype` replaces the float types that the scale would choose."""
    sizes = Scale.named(scale, dtype)
    return [row for group in (library, mapped, fused, memory) for row in group.workloads(sizes)]


def select(rows: Sequence[_Row], names: Sequence[str]) -> list[_Row]:
    """The rows with these names or groups, in the order asked for. No names means all."""
    chosen = {} if names else {row.name: row for row in rows}
    for name in names:
        matches = {row.name: row for row in rows if name in (row.name, row.group)}
        if not matches:
            known = [*dict.fromkeys(row.group for row in rows), *(row.name for row in rows)]
            raise ValueError(f"no workload or group is called {name}; there are {' '.join(known)}")
        chosen |= matches
    return list(chosen.values())
