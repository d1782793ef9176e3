"""The table of kernels that tuning shows."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from einsmith.kernel_cache.program_kernel import ProgramKernel
from einsmith.tune.report import TuningReport, duration

_log = logging.getLogger("einsmith.compile")


@dataclass
class _Row:
    status: str
    share: float = 0.0
    best: str = ""


class Board:
    def __init__(self, kernels: Sequence[ProgramKernel]) -> None:
        self.redraw: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._rows = {
            kernel: _Row("stored", 1.0, duration(record.seconds)) if record else _Row("waiting")
            for kernel in kernels
            for record in [kernel.record if kernel.is_tuned else None]
        }

    def begin(self, kernel: ProgramKernel) -> None:
        self._set(kernel, _Row("tuning"))

    def advance(self, kernel: ProgramKernel, share: float, note: str) -> None:
        self._set(kernel, _Row("tuning", share, note))

    def finish(self, kernel: ProgramKernel, report: TuningReport) -> None:
        best = duration(report.seconds)
        if report.default_seconds:
            best += f", {report.default_seconds / report.seconds:.2f}x the default"
        _log.info("%s: %s, of %d tried", kernel.title, best, len(report.trials))
        self._set(kernel, _Row("tuned", 1.0, best))

    def fail(self, kernel: ProgramKernel, reason: str) -> None:
        _log.warning("%s keeps its default: %s", kernel.title, reason)
        self._set(kernel, _Row("failed", 0.0, reason.partition("\n")[0]))

    def close(self) -> None:
        for row in self._rows.values():
            row.status = "default" if row.status in ("waiting", "tuning") else row.status

    def __rich__(self) -> Table:
        kernel = Column("kernel", ratio=3, no_wrap=True, overflow="ellipsis")
        best = Column("best time", ratio=2, no_wrap=True, overflow="ellipsis")
        uses = Column("uses", justify="right")
        table = Table(kernel, uses, "status", "progress", best, box=None, expand=True)
        for each, row in self._rows.items():
            bar = ProgressBar(1.0, row.share, width=10)
            table.add_row(Text(each.title), str(each.uses), row.status, bar, Text(row.best))
        return table

    def _set(self, kernel: ProgramKernel, row: _Row) -> None:
        with self._lock:
            self._rows[kernel] = row
            self.redraw()


@contextmanager
def tuning_board(kernels: Sequence[ProgramKernel], shown: bool | None) -> Iterator[Board]:
    """Unless told, it draws only on a terminal or in a notebook."""
    board = Board(kernels)
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if shown is None else shown):
        yield board
        return
    # It is drawn between measurements only: a refreshing thread would disturb a CPU's timings.
    with Live(board, console=console, auto_refresh=False) as live:
        board.redraw = live.refresh
        try:
            yield board
        finally:
            board.close()
