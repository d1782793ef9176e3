"""Finding and running the compilers that builders call, on any operating system."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from einsmith import settings
from einsmith.errors import TargetError
from einsmith.temporary import TemporaryFolder

_SHOWN = 2000
"""The characters of a tool's output that an error repeats."""
_FOLDER_VARIABLES = ("TMPDIR", "TMP", "TEMP", "ZIG_LOCAL_CACHE_DIR")
"""A killed compiler leaves its temporary files, and zig keeps a copy of every kernel for good."""


def find_command(line: str) -> list[str] | None:
    """The words of a command line, with its program's full path; None where that is absent."""
    try:
        # A backslash separates folders on Windows.
        words = shlex.split(line.replace("\\", "/") if sys.platform == "win32" else line)
    except ValueError:
        words = []
    for program, *options in ([line], words or [line]):  # a bare path may hold spaces
        if found := shutil.which(program):
            return [os.path.abspath(found), *options]
    return None


def package_folder(name: str) -> Path | None:
    """Where a package is installed, found without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def zig_program() -> str | None:
    """The toolchain in the `ziglang` package, which holds clang and its linker."""
    folder = package_folder("ziglang")
    return shutil.which("zig", path=folder) if folder else None


def file_stamp(path: str | Path) -> str:
    """Stands for a tool's version, which would take a process to ask for."""
    path = os.path.realpath(path)
    file = os.stat(path)
    return f"{path} {file.st_size} {int(file.st_mtime)}"


@contextmanager
def build_folder(files: Mapping[str, str]) -> Iterator[str]:
    """A temporary folder that holds `files`, given as texts by their relative paths."""
    try:
        with TemporaryFolder() as folder:
            for name, text in files.items():
                path = folder / name
                path.parent.mkdir(exist_ok=True)
                path.write_text(text, encoding="utf-8")
            yield str(folder)
    except OSError as error:
        raise TargetError(
            f"a kernel could not be built in the temporary folder: {error};"
            " make room there, or name another in TMPDIR"
        ) from None


def run_tool(command: Sequence[str], folder: str, failure: str) -> str:
    """Gives what the tool printed. Where it fails, the error starts with `failure`."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=settings.child_environment() | dict.fromkeys(_FOLDER_VARIABLES, folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise TargetError(f"{failure}: {error.strerror}") from None
    if done.returncode:
        raise TargetError(f"{failure}:\n{done.stdout.strip()[:_SHOWN]}")
    return done.stdout


def tool_output(command: Sequence[str], folder: str, file: str, failure: str) -> bytes:
    """Runs a tool that is to write `file`, and gives that file."""
    printed = run_tool([*command, "-o", file], folder, failure)
    if not Path(folder, file).exists():
        raise TargetError(f"{failure}: it wrote no file\n{printed.strip()[:_SHOWN]}")
    return Path(folder, file).read_bytes()
