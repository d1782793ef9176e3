"""The SQLite file of tuning records."""

from __future__ import annotations

import json
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from einsmith.runtime.codec import FormatError, digest, to_text
from einsmith.runtime.locks import Lock, file_lock
from einsmith.store.records import Record, dump_record, load_record

SCHEMA_VERSION = 1

_WAIT_SECONDS = 30
_HASH_DIGITS = 64
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
"""Our statements are fixed, so a plain error means that a table or a column has gone."""
_BODIES = "SELECT CAST(body AS BLOB) FROM records"
_INSPECTION = "SELECT * FROM pragma_integrity_check"
_INSPECTED_BYTES = 2**22
"""A larger file would delay a first call, so only a write or a full listing inspects it."""
_SEALED = re.compile(rb"([0-9a-f]{64}) (\{[ -~]*?\})\n")
_CREATE = (
    "CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, family TEXT NOT NULL, body BLOB)",
    "CREATE INDEX IF NOT EXISTS by_family ON records (family)",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


def seal(value: Any) -> bytes:
    """One line of JSON behind its own hash, so that damage shows."""
    text = to_text(value).encode()
    return digest(text).encode() + b" " + text + b"\n"


def unseal(line: object) -> Any:
    if isinstance(line, bytes):
        stated, text = line[:_HASH_DIGITS], line[_HASH_DIGITS + 1 : -1]
        if digest(text).encode() == stated:
            return json.loads(text)
    raise FormatError("its hash does not match")


class _Corrupt(FormatError):
    pass


class _Unmended(FormatError):
    """The file is corrupt, and no new one can be written."""


class Database:
    """No connection outlives an operation, so threads and forked children share none.

    Methods raise `OSError`, `sqlite3.Error` or `FormatError` where the file cannot serve.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self._warn = warn
        self._lock = Lock()
        self._is_inspected = False

    def read(self, family: str | None) -> list[Record]:
        if not self.path.exists():
            return []
        query = _BODIES + " WHERE family = ?" * (family is not None)
        try:
            rows = self._mending(query, [() if family is None else (family,)])
        except _Unmended as error:
            self._warn(f"{error}. Its intact tuning records are used as they are")
            return [record for record in _intact(self.path) if family in (None, record.family)]
        records = []
        for (body,) in rows:
            try:
                records.append(load_record(unseal(body)))
            except FormatError as error:
                self._warn(f"a tuning record in {self.path} is passed over: {error}")
        return [record for record in records if family in (None, record.family)]

    def write(self, records: Iterable[Record]) -> None:
        self._mending(*_insertion(records))

    def clear(self) -> None:
        if self.path.exists():
            self._mending("DELETE FROM records", [()])

    def _mending(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        """A rescue has the file to itself, or it would lose what others write meanwhile."""
        lock = self.path.with_suffix(".lock")
        with self._lock:
            with file_lock(lock, is_shared=True), suppress(_Corrupt):
                self._inspect(statement)
                return _execute(self.path, statement, rows)
            with file_lock(lock):
                try:  # another process may have done it
                    self._inspect(statement)
                    return _execute(self.path, statement, rows)
                except _Corrupt as error:
                    self._rescue(error)
                return _execute(self.path, statement, rows)

    def _inspect(self, statement: str) -> None:
        """Once in a process, since some damage raises no error, and only hides a record."""
        if self._is_inspected or not self.path.exists():
            return
        if "WHERE" in statement and self.path.stat().st_size > _INSPECTED_BYTES:
            return
        for (finding,) in _execute(self.path, _INSPECTION, [()]):
            if finding != "ok":
                raise _Corrupt(finding.splitlines()[-1])
        self._is_inspected = True

    def _rescue(self, damage: _Corrupt) -> None:
        """The corrupt file keeps its place until a new one holds every record that is intact."""
        path, saved = self.path, _intact(self.path)
        fresh, aside = (
            path.with_name(f"{path.name}.{kind}-{time.time_ns()}") for kind in ("new", "corrupt")
        )
        try:
            _execute(fresh, *_insertion(saved))
            shutil.copyfile(path, aside)
            path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
            os.replace(fresh, path)
        except (OSError, sqlite3.Error) as error:
            for unfinished in (fresh, aside):
                with suppress(OSError):
                    unfinished.unlink()
            cause = getattr(error, "strerror", None) or error
            raise _Unmended(f"{path} is corrupt ({damage}) and cannot be mended: {cause}") from None
        self._warn(
            f"{path} was corrupt ({damage}). It is kept as {aside.name}, "
            f"and {len(saved)} tuning record(s) were recovered from it"
        )


def _execute(path: Path, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    try:
        with closing(sqlite3.connect(path, _WAIT_SECONDS, isolation_level=None)) as link:
            return _transact(link, statement, rows)
    except UnicodeDecodeError:  # SQLite's complaint quotes the damaged bytes
        raise _Corrupt("its schema is damaged") from None
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(_DAMAGE):
            raise _Corrupt(str(error)) from None
        raise


def _transact(
    link: sqlite3.Connection, statement: str, rows: Sequence[tuple[Any, ...]]
) -> list[Any]:
    reads = statement.startswith("SELECT")
    if not reads:
        # A rescue finds the records that lie whole within a page, and no deleted ones.
        link.execute("PRAGMA page_size = 32768")
        link.execute("PRAGMA secure_delete = ON")
    link.execute("BEGIN" if reads else "BEGIN IMMEDIATE")
    (version,) = link.execute("PRAGMA user_version").fetchone()
    if version not in (0, SCHEMA_VERSION):
        raise FormatError(
            f"it has schema version {version}, and this Einsmith knows {SCHEMA_VERSION}"
        )
    if version == 0 and link.execute("SELECT * FROM sqlite_master").fetchone():
        raise _Corrupt("it has tables, but no version")
    if version == 0 and reads:
        return []
    for step in _CREATE if version == 0 else ():
        link.execute(step)
    found = [result for row in rows for result in link.execute(statement, row)]
    link.execute("COMMIT")
    return found


def _intact(path: Path) -> list[Record]:
    """The records in a corrupt file's bytes, and the longer ones that SQLite can still reach."""
    lines = [line[0] for line in _SEALED.finditer(path.read_bytes())]
    with suppress(sqlite3.Error, ValueError), closing(sqlite3.connect(path)) as link:
        for (body,) in link.execute(_BODIES):
            lines.append(body)
    records = []
    for line in lines:
        with suppress(FormatError):
            records.append(load_record(unseal(line)))
    newest = {record.key: record for record in sorted(records, key=lambda each: each.created)}
    return list(newest.values())


def _insertion(records: Iterable[Record]) -> tuple[str, list[tuple[Any, ...]]]:
    rows = [(record.key, record.family, seal(dump_record(record))) for record in records]
    return "INSERT OR REPLACE INTO records VALUES (?, ?, ?)", rows
