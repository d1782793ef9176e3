"""The progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Show: TypeAlias = Callable[[float, str], None]
"""Takes the share of the work that is done, and a note."""


@contextmanager
def progress_bar(wanted: Show | bool | None) -> Iterator[Show]:
    """Unless told, it draws only on a terminal or in a notebook. A function takes its place."""
    if callable(wanted):
        yield wanted
        return
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not wanted:
        yield lambda share, note: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    note = TextColumn("{task.description}", markup=False)
    columns = TextColumn("tuning"), BarColumn(), TimeElapsedColumn(), note
    # It is drawn between measurements only: a refreshing thread would disturb a CPU's timings.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("building the default", total=1.0)
        yield lambda share, note: bar.update(task, completed=share, description=note, refresh=True)
