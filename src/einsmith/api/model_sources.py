"""Finds the front end for what `es.model` is given. None is imported until it is needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from einsmith.errors import ProgramError, TargetError
from einsmith.graph.source import ModelSource

SUFFIXES = (".onnx", ".pt2")
_READERS = {"onnx": "einsmith.onnx.source:read", "torch": "einsmith.torch.compile.programs:read"}


def read_source(given: Any, examples: Sequence[Any], named: Mapping[str, Any]) -> ModelSource:
    is_module = _is(given, "torch", "nn.Module")
    if (examples or named) and not is_module:
        raise ProgramError(
            "only an nn.Module takes examples; es.model's options are target, dynamic, precision,"
            " providers and deterministic" + "".join(f", not {name!r}" for name in [*named][:1])
        )
    if isinstance(given, str | os.PathLike):
        given = _file(given)
        package = "torch" if given.suffix.lower() == ".pt2" else "onnx"
    elif _is(given, "onnx", "ModelProto"):
        package = "onnx"
    elif is_module or _is(given, "torch", "export.ExportedProgram"):
        package = "torch"
    else:
        raise ProgramError(
            "es.model takes the path of an .onnx or .pt2 file, an onnx.ModelProto, an"
            f" ExportedProgram, or an nn.Module with examples; not {type(given).__name__}"
        )
    if find_spec(package) is None:
        raise TargetError(f"this model needs {package}: pip install 'einsmith[{package}]'")
    source: ModelSource = resolve_name(_READERS[package])(given, *[examples, named] * is_module)
    return source


def _is(value: object, package: str, kind: str) -> bool:
    return sys.modules.get(package) is not None and isinstance(
        value, resolve_name(f"{package}.{kind}")
    )


def _file(given: str | os.PathLike[str]) -> Path:
    path = Path(given)
    try:
        path.open("rb").close()
    except (OSError, ValueError) as error:
        raise ProgramError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return path
