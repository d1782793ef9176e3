"""The SQLite file of tuning records."""

from __future__ import annotations

import json
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from einsmith.runtime.codec import FormatError, digest, to_text
from einsmith.runtime.locks import Lock
from einsmith.runtime.records import Record, dump_record, load_record

SCHEMA_VERSION = 1

_WAIT_SECONDS = 30
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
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
    if not isinstance(line, bytes) or digest(line[65:-1]).encode() != line[:64]:
        raise FormatError("its hash does not match")
    return json.loads(line[65:-1])


class Database:
    """No connection outlives an operation, so threads and forked children share none.

    Methods raise `OSError`, `sqlite3.Error` or `FormatError` where the file cannot serve.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self._warn = warn
        self._lock = Lock()

    def read(self, family: str | None) -> list[Record]:
        if not self.path.exists():
            return []
        query = "SELECT body FROM records" + " WHERE family = ?" * (family is not None)
        records = []
        for (body,) in self._mending(query, [() if family is None else (family,)]):
            try:
                records.append(load_record(unseal(body)))
            except FormatError as error:
                self._warn(f"a tuning record in {self.path} is passed over: {error}")
        return records

    def write(self, records: Iterable[Record]) -> None:
        self._mending(*_insertion(records))

    def clear(self) -> None:
        if self.path.exists():
            self._mending("DELETE FROM records", [()])

    def _mending(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self._lock:
            try:
                return self._execute(statement, rows)
            except sqlite3.DatabaseError as error:
                if not getattr(error, "sqlite_errorname", "").startswith(_DAMAGE):
                    raise
                self._rescue(error)
                return self._execute(statement, rows)

    def _execute(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        reads = statement.startswith("SELECT")
        with closing(sqlite3.connect(self.path, _WAIT_SECONDS, isolation_level=None)) as link:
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
            if version == 0 and reads:
                return []
            for step in _CREATE if version == 0 else ():
                link.execute(step)
            found = [result for row in rows for result in link.execute(statement, row)]
            link.execute("COMMIT")
            return found

    def _rescue(self, error: sqlite3.DatabaseError) -> None:
        """Sets a corrupt file aside, and starts a new one with every record that is intact."""
        aside = self.path.with_name(f"{self.path.name}.corrupt-{time.time_ns()}")
        try:
            os.rename(self.path, aside)
        except FileNotFoundError:
            return  # another process has done it
        saved = []
        for line in _SEALED.finditer(aside.read_bytes()):
            with suppress(FormatError):
                saved.append(load_record(unseal(line[0])))
        self._execute(*_insertion(sorted(saved, key=lambda record: record.created)))
        self._warn(
            f"{self.path} was corrupt ({error}). It is kept as {aside.name}, "
            f"and {len(saved)} tuning record(s) were recovered from it"
        )


def _insertion(records: Iterable[Record]) -> tuple[str, list[tuple[Any, ...]]]:
    rows = [(record.key, record.family, seal(dump_record(record))) for record in records]
    return "INSERT OR REPLACE INTO records VALUES (?, ?, ?)", rows
