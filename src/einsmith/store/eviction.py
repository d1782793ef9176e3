"""Holds the store's built kernels to a size, by deleting the files that were used longest ago.

It needs no lock. Files are replaced whole, and a reader that misses one builds the kernel again.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from einsmith import settings

CACHES = ("artifacts", "builds", "blobs", "fusions")
"""The store's folders of what can be built again. Nothing else is ever evicted."""

_HASH = re.compile(r"[0-9a-f]{64}")
_SEALED = re.compile(rb'[0-9a-f]{64} {"')
_PARTIAL = re.compile(r"\.\d+-\d+-[0-9a-f]{8}")
"""What `write_by_rename` calls a file until it is whole."""
_ABANDONED_SECONDS = 3600
_BLOCK = 4096
_TALLY = "written"
"""Has a byte for each block that any process has written since the last eviction."""
_SLACK = 0.1
"""The share of the limit that is written between evictions, each of which visits every file."""


def cached_files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Only files that we wrote, since the user may keep others in the same folders."""
    for kind in CACHES:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder / kind) as found:
            for file in found:
                with suppress(OSError):
                    if file.is_file(follow_symlinks=False) and _is_ours(file):
                        yield Path(file.path), file.stat()


def _is_ours(file: os.DirEntry[str]) -> bool:
    if _HASH.fullmatch(file.name) or _PARTIAL.fullmatch(file.name):
        return True
    with open(file, "rb") as content:
        return _SEALED.match(content.readline(100)) is not None


def note_use(path: Path) -> None:
    with suppress(OSError):  # the store may be read-only
        os.utime(path)


def note_written(folder: Path, sizes: Iterable[int]) -> None:
    """Counts new files, and evicts when they have used up the slack."""
    limit, blocks = settings.cache_bytes() // _BLOCK, sum(map(_blocks, sizes))
    slack = int(limit * _SLACK)
    with suppress(OSError), (folder / _TALLY).open("ab", buffering=0) as tally:
        earlier = tally.tell()  # with no tally yet, nothing is known of the store's size
        if not earlier or earlier + blocks > slack:
            tally.truncate(0)
            _evict(folder, limit - slack)
            blocks = 1
        tally.write(bytes(blocks))


def _evict(folder: Path, room: int) -> None:
    files = sorted(cached_files(folder), key=lambda file: file[1].st_mtime_ns)
    excess = sum(_blocks(status.st_size) for _, status in files) - room
    for path, status in files:
        is_abandoned = time.time() - status.st_mtime > _ABANDONED_SECONDS
        if is_abandoned if _PARTIAL.fullmatch(path.name) else excess > 0:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                excess -= _blocks(status.st_size)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
