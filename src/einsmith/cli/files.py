"""Reading programs and arrays as people save them, and writing results."""

from __future__ import annotations

import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.errors import Error, ProgramError
from einsmith.ir.dtypes import DTYPES, DType
from einsmith.language.source import MAX_CHARACTERS
from einsmith.text import read_text
from einsmith.tune.buffers import Array

_MOST_BYTES = 4 * MAX_CHARACTERS + 3
"""The longest program in its widest characters, after a byte-order mark."""


def read_program(argument: str) -> str:
    """The argument itself, or the file that it names; `-` is standard input."""
    if argument == "-":
        return read_text(sys.stdin.buffer, "standard input", _MOST_BYTES, ProgramError)
    is_text = any(mark in argument for mark in "=[") or not argument.strip()
    if is_text and not os.path.isfile(argument):
        return argument
    try:
        with Path(argument).expanduser().open("rb") as file:
            return read_text(file, argument, _MOST_BYTES, ProgramError)
    except OSError as error:
        raise Error(f"cannot read the program {argument}: {error.strerror}") from None


def read_array(path: str, name: str, dtype: str | None = None) -> Array:
    """From a .npy file, or the array `name` of a .npz file. `dtype` converts it."""
    try:
        loaded = np.load(Path(path).expanduser(), allow_pickle=False)
        array: Array = loaded if isinstance(loaded, np.ndarray) else _member(loaded, path, name)
    except OSError as error:
        raise Error(f"cannot read {name} from {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise Error(
            f"cannot read {name} from {path}: it is not a whole .npy or .npz file of numbers"
        ) from None
    if dtype is not None and array.dtype.kind == "V":
        if array.itemsize == DTYPES[dtype].itemsize:
            return array.view(DTYPES[dtype].numpy)
    elif dtype is not None and array.dtype.kind in "biuf":
        return _converted(array, DTYPES[dtype], path)
    if array.dtype.kind == "V" and not array.dtype.names:
        guess = "bfloat16" if array.itemsize == 2 else "float8_e4m3fn"
        raise Error(f"{path} does not say its element type: name it, as in {name}={guess}:{path}")
    return array


def _converted(array: Array, dtype: DType, path: str) -> Array:
    """Floats round, and truncate to integers. A value beyond the type's range is refused."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
    lost: Any = []
    if dtype.is_float:
        lost = array[np.isfinite(array) & ~np.isfinite(result)]
    elif dtype.is_integer and array.size:
        least, most = dtype.limits
        ends = (array.min().item(), array.max().item())  # Python compares these exactly
        lost = [end for end in ends if not least - 1 < end < most + 1]
    if len(lost):
        raise Error(f"{path} holds {lost[0]}, which does not fit in {dtype}")
    return result


def _member(archive: Any, path: str, name: str) -> Any:
    with archive:
        if name not in archive.files and len(archive.files) != 1:
            raise Error(f"{path} has no array called {name}; it has {', '.join(archive.files)}")
        return archive[name if name in archive.files else archive.files[0]]


def check_writable(path: Path) -> None:
    """So that a long tuning does not end at a misspelt folder."""
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """NumPy's format has no bfloat16 or float8, so those are written as float32, which is exact."""
    plain = {
        name: array.astype(np.float32) if array.dtype.type.__module__ != "numpy" else array
        for name, array in arrays.items()
    }
    try:
        with path.open("wb") as file:
            if path.suffix != ".npz":
                np.save(file, next(iter(plain.values())))
                return
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in plain.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
