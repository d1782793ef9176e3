"""The store: tuning records, and a cache of builds. A call never fails because it does."""

from __future__ import annotations

import os
import sqlite3
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from einsmith import settings
from einsmith.backends.driver import Binary
from einsmith.errors import Error, StoreWarning
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import (
    FormatError,
    decoding,
    digest,
    dump_artifact,
    load_artifact,
    require_version,
)
from einsmith.store.database import Database, seal, unseal
from einsmith.store.eviction import cached_files, note_use, note_written
from einsmith.store.records import Record, dump_records, load_records, with_reserve

_Entry = TypeVar("_Entry")
_FAILURES = (OSError, sqlite3.Error, FormatError)
_BUILD_VERSION = 1


class StoreError(Error):
    """An operation that was asked of the store itself failed."""


@dataclass(frozen=True)
class Usage:
    records: int
    artifacts: int
    binaries: int
    bytes: int


class DiskStore:
    """Safe to share among threads and processes."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._database = Database(self.folder / "records.sqlite", self.warn)
        self._unsaved: dict[str, Record] = {}
        self._warned: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, StoreWarning, stacklevel=2)

    def pass_over(self, subject: str, problem: str, is_for_good: bool) -> None:
        """Says why a tuning record is not used."""
        verdict = (
            f"is kept, but no longer used: {problem}. Tune again to replace it"
            if is_for_good
            else f"is not used until it can be checked: {problem}"
        )
        self.warn(f"the tuning record for {subject} {verdict}")

    def records(self, family: str | None = None) -> list[Record]:
        """Oldest first."""
        try:
            found = self._database.read(family)
        except _FAILURES as error:
            self.warn(f"cannot read the tuning records in {self.folder}: {_cause(error)}")
            found = []
        if self._unsaved:
            merged = {record.key: record for record in found} | self._unsaved
            found = [record for record in merged.values() if family in (None, record.family)]
        return sorted(found, key=lambda record: record.created)

    def put_record(self, record: Record) -> None:
        try:
            self._write_records([record])
        except StoreError as error:
            self._unsaved[record.key] = record
            self.warn(f"{error}. They will last only as long as this process")
        else:
            self._unsaved.pop(record.key, None)

    def record_like(self, record: Record) -> Record | None:
        """The stored one with the same key."""
        return next((each for each in self.records(record.family) if each.key == record.key), None)

    def offer_record(self, record: Record, measured: Collection[str]) -> None:
        """Stores a winner, unless a faster one is on record whose config was not `measured`."""
        old = self.record_like(record)
        if old and not old.problem and old.seconds < record.seconds and old.config not in measured:
            if not old.stamp or old.stamp != record.stamp:
                self.put_record(with_reserve(old, record))
        else:
            self.put_record(record if record.stamp else with_reserve(record, old))

    def export_records(self, path: Path) -> int:
        try:  # or an earlier export would be replaced by an empty one
            self._database.read(None)
        except _FAILURES as error:
            problem = f"cannot read the tuning records in {self.folder}: {_cause(error)}"
            raise StoreError(problem) from None
        records = self.records()
        try:
            Path(path).write_text(dump_records(records), encoding="utf-8")
        except OSError as error:
            raise StoreError(f"cannot write {path}: {_cause(error)}") from None
        return len(records)

    def import_records(self, path: Path) -> int:
        """Takes the file's records, but for those that one of ours beats, and counts them.

        Each is checked against the reference before its first use.
        """
        try:
            arrived = load_records(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise StoreError(f"cannot read {path}: {_cause(error)}") from None
        ours = {record.key: record for record in self.records() if not record.problem}
        taken = {}
        for record in sorted(arrived, key=lambda record: record.seconds):
            old = ours.get(record.key)
            if old is None or record.seconds < old.seconds:
                unchecked = replace(record, stamp="", problem="", reserve=None)
                ours[record.key] = taken[record.key] = with_reserve(unchecked, old)
        self._write_records(taken.values())
        return len(taken)

    def binary(self, key: str) -> Binary | None:
        def load(entry: Any) -> Binary:
            require_version(entry["version"], _BUILD_VERSION, "its entry")
            code = self._blob(entry["binary"])
            if digest(code) != entry["binary"]:
                raise FormatError(f"the file with the hash {entry['binary']} is damaged")
            return Binary(code, entry["facts"])

        return self._load("builds", key, load)

    def put_binary(self, key: str, binary: Binary) -> None:
        name = digest(binary.code)
        entry = {"version": _BUILD_VERSION, "binary": name, "facts": dict(binary.facts)}
        self._save("builds", key, entry, [(name, binary.code)])

    def artifact(self, key: str) -> Artifact | None:
        if settings.debug_dir():
            return None  # its stages are wanted, so it is generated again; its builds are reused
        return self._load("artifacts", key, lambda entry: load_artifact(entry, self._blob))

    def put_artifact(self, key: str, artifact: Artifact) -> None:
        manifest, blobs = dump_artifact(artifact)
        self._save("artifacts", key, manifest, blobs.items())

    def fusion(self, key: str) -> Any:
        """What the planner said of a part of a graph. Its key holds the compiler's version."""
        return self._load("fusions", key, lambda entry: entry["kernels"])

    def put_fusion(self, key: str, kernels: Any) -> None:
        self._save("fusions", key, {"kernels": kernels}, ())

    def usage(self) -> Usage:
        counts, size = Counter[str](), 0
        with suppress(OSError):
            for path, status in cached_files(self.folder):
                counts[path.parent.name] += 1
                size += status.st_size
            size += self._database.path.stat().st_size
        return Usage(len(self.records()), counts["artifacts"], counts["builds"], size)

    def clear(self, records: bool = False) -> None:
        """Deletes what can be built again, and on request the tuning records too."""
        try:
            for path, _ in list(cached_files(self.folder)):
                path.unlink(missing_ok=True)
            if records:
                self._unsaved.clear()
                self._database.clear()
        except _FAILURES as error:
            raise StoreError(f"cannot clear {self.folder}: {_cause(error)}") from None

    def _write_records(self, records: Iterable[Record]) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._database.write(records)
        except _FAILURES as error:
            problem = f"cannot save tuning records in {self.folder}: {_cause(error)}"
            raise StoreError(problem) from None

    def _blob(self, name: str) -> bytes:
        return self._read("blobs", name)

    def _read(self, kind: str, name: str) -> bytes:
        data = (path := self.folder / kind / name).read_bytes()
        note_use(path)
        return data

    def _load(self, kind: str, key: str, load: Callable[[Any], _Entry]) -> _Entry | None:
        try:
            with decoding("its entry"):
                entry = unseal(self._read(kind, key))
                if entry.get("key") != key:
                    raise FormatError("its entry was written for another key")
                return load(entry)
        except FormatError as error:
            self.warn(f"a kernel in {self.folder} will be built again: {error}")
        except OSError:
            pass  # absent, or out of reach: saving it will say which
        return None

    def _save(self, kind: str, key: str, entry: Any, blobs: Iterable[tuple[str, bytes]]) -> None:
        files = {self.folder / "blobs" / name: data for name, data in blobs}
        files[self.folder / kind / key] = seal({**entry, "key": key})
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            for path, data in files.items():
                write_by_rename(path, data)
            note_written(self.folder, map(len, files.values()))
        except OSError as error:
            self.warn(
                f"cannot save kernels in {self.folder}: {_cause(error)}. "
                "Set EINSMITH_CACHE_DIR to a folder that can be written"
            )


def write_by_rename(path: Path, data: bytes | memoryview, *more: bytes | memoryview) -> None:
    """No reader sees a part of the file, and a process that has the old one mapped keeps it."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{threading.get_ident()}-{os.urandom(4).hex()}")
    try:
        partial.write_bytes(data)
        if more:
            with partial.open("ab") as file:
                file.writelines(more)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def default_store() -> DiskStore:
    return _store_at(settings.cache_dir())


@lru_cache(maxsize=8)
def _store_at(folder: Path) -> DiskStore:
    return DiskStore(folder)
