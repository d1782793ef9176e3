"""Small text files that are kept by name beside the store: committed sources, and AutoRT's ops."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from einsmith import settings
from einsmith.store.store import StoreError, write_by_rename


@dataclass(frozen=True)
class TextFolder:
    kind: str

    @property
    def folder(self) -> Path:
        return settings.cache_dir() / self.kind

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("[!.]*"))

    def read(self, name: str) -> str | None:
        try:
            return (self.folder / name).read_text(encoding="utf-8", errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StoreError(f"cannot read {self.folder / name}: {error.strerror}") from None

    def write(self, name: str, text: str) -> Path:
        try:
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_by_rename(self.folder / name, text.encode())
        except OSError as error:
            raise StoreError(f"cannot write {self.folder / name}: {error.strerror}") from None
        return self.folder / name

    def clear(self) -> int:
        names = self.names()
        try:
            for name in names:
                (self.folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot clear {self.folder}: {error.strerror}") from None
        return len(names)
