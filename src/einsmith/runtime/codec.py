"""Signatures and artifacts as JSON values. Loading raises `FormatError`, and runs nothing."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from einsmith.backends.driver import Binary
from einsmith.codegen.source import Argument, Descriptor, ErrorFlag, Settled, Source
from einsmith.errors import Error
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Apply, Const, Param, Size, Sym, Tensor, as_expr
from einsmith.ir.program import Limit, Repeat
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.signature import Signature

ARTIFACT_VERSION = 1


class FormatError(Error):
    """Stored data is damaged, or is of a version that this Einsmith does not know."""


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turns the errors that data of the wrong form causes into one that names it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"{what} is malformed ({type(error).__name__}: {error})") from None


def require_version(found: object, known: int, what: str) -> None:
    if found != known:
        raise FormatError(
            f"{what} has version {found}, and this Einsmith reads version {known}"
            + (": upgrade Einsmith" if isinstance(found, int) and found > known else "")
        )


def as_tuples(value: Any) -> Any:
    """A JSON value whose lists, at any depth, are tuples again."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def digest(*pieces: bytes | memoryview) -> str:
    whole = hashlib.sha256()
    for piece in pieces:
        whole.update(piece)
    return whole.hexdigest()


def to_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def key_of(*parts: Any) -> str:
    """A full hash of JSON values."""
    return digest(to_text(parts).encode())


def dump_size(size: Size) -> Any:
    match size:
        case int():
            return size
        case Const(value, dtype):
            return {"const": value, "type": dtype.label}
        case Sym(name, hint, multiple):
            return {"symbol": name, "hint": hint, "multiple": multiple}
        case Param():
            return _dump_argument(size)
        case Apply(name, args, dtype):
            return {"op": name, "args": [dump_size(arg) for arg in args], "type": dtype.label}
    raise TypeError(f"not a size: {size!r}")


def load_size(data: Any) -> Size:
    match data:
        case int():
            return data
        case {"const": int() | float() as value, "type": label}:
            return Const(value, DTYPES[label])
        case {"symbol": str(name), "hint": int(hint), "multiple": int(multiple)} if multiple > 0:
            return Sym(name, hint, multiple)
        case {"param": _}:
            return load_param(data)
        case {"op": str(name), "args": list(args), "type": label}:
            return Apply(name, tuple(as_expr(load_size(arg)) for arg in args), DTYPES[label])
    raise ValueError(f"not a size: {data!r}")


def _dump_layout(view: Tensor | Descriptor) -> dict[str, Any]:
    return {"shape": [*map(dump_size, view.shape)], "strides": [*map(dump_size, view.strides)]}


def _load_layout(data: Any) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    if len(data["shape"]) != len(data["strides"]):
        raise ValueError("a shape and its strides differ in length")
    return tuple(map(load_size, data["shape"])), tuple(map(load_size, data["strides"]))


def dump_tensor(tensor: Tensor) -> dict[str, Any]:
    head = {"tensor": tensor.name, "type": tensor.dtype.label, "alignment": tensor.alignment}
    marks = {"constant": True} if isinstance(tensor, ConstantTensor) else {}
    return head | marks | _dump_layout(tensor)


def load_tensor(data: Any) -> Tensor:
    name, dtype = str(data["tensor"]), DTYPES[data["type"]]
    kind = ConstantTensor if data.get("constant") else Tensor
    return kind(name, dtype, *_load_layout(data), int(data["alignment"]))


def dump_signature(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": [*map(dump_tensor, signature.inputs)],
        "given": [*map(dump_tensor, signature.given)],
        "scalars": [
            [name, kind if isinstance(kind, str) else dump_size(kind)]
            for name, kind in signature.scalars
        ],
    }


def load_signature(data: Any) -> Signature:
    inputs, given = (tuple(map(load_tensor, data[part])) for part in ("inputs", "given"))
    scalars = tuple(
        (str(name), kind if isinstance(kind, int) else str(kind)) for name, kind in data["scalars"]
    )
    return Signature(inputs, given, scalars)


def _dump_argument(argument: Argument) -> Any:
    match argument:
        case Tensor():
            return dump_tensor(argument)
        case Descriptor(tensor, block=block, steps=steps, to_tf32=to_tf32):
            box: dict[str, Any] = {"block": [*block]} | ({"steps": [*steps]} if steps else {})
            box |= {"to_tf32": True} if to_tf32 else {}
            return {"descriptor": dump_tensor(tensor), **box, **_dump_layout(argument)}
        case Param(name, dtype):
            return {"param": name, "type": dtype.label}
        case ErrorFlag():
            return {"fault_word": True}
        case Settled(tensors):
            return {"settled": [*tensors]}
    return dump_size(argument)


def load_param(data: Any) -> Param:
    return Param(str(data["param"]), DTYPES[data["type"]])


def _load_argument(data: Any) -> Argument:
    match data:
        case {"tensor": _}:
            return load_tensor(data)
        case {"descriptor": tensor, "block": block}:
            steps, to_tf32 = tuple(data.get("steps", ())), bool(data.get("to_tf32"))
            shape, strides = _load_layout(data)
            return Descriptor(load_tensor(tensor), shape, strides, tuple(block), steps, to_tf32)
        case {"param": _}:
            return load_param(data)
        case {"fault_word": _}:
            return ErrorFlag()
        case {"settled": tensors}:
            return Settled(tuple(map(str, tensors)))
    symbol = load_size(data)
    if not isinstance(symbol, Sym):
        raise ValueError(f"not an argument: {data!r}")
    return symbol


def _dump_repeat(repeat: Repeat | None) -> dict[str, Any]:
    return {"repeat": [dump_size(repeat.step), dump_size(repeat.count)]} if repeat else {}


def _load_repeat(data: Any) -> Repeat:
    step, count = map(load_size, data)
    if not isinstance(step, Sym):
        raise ValueError(f"not a loop: {data!r}")
    return Repeat(step, count)


_STRUCTURED = ("text", "arguments", "written", "blocks", "faults", "repeat")
_PLAIN = [field.name for field in fields(Source) if field.name not in _STRUCTURED]
"""Stored under their own names, so renaming one of these fields changes the format."""


def dump_artifact(artifact: Artifact) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and by their hashes the sources and binaries that it names."""
    blobs: dict[str, bytes] = {}

    def keep(data: bytes) -> str:
        blobs[name := digest(data)] = data
        return name

    kernels = [
        {
            **{name: getattr(source, name) for name in _PLAIN},
            "source": keep(source.text.encode()),
            "binary": keep(binary.code),
            "facts": dict(binary.facts),
            "arguments": [*map(_dump_argument, source.arguments)],
            "written": [*map(dump_tensor, source.written)],
            "blocks": dump_size(source.blocks),
            "faults": [*source.faults],
            **_dump_repeat(source.repeat),
        }
        for source, binary in artifact.kernels
    ]
    manifest = {
        "version": ARTIFACT_VERSION,
        "target": artifact.target,
        "config": artifact.config,
        "inputs": [*map(dump_tensor, artifact.inputs)],
        "outputs": [*map(dump_tensor, artifact.outputs)],
        "params": [*map(_dump_argument, artifact.params)],
        "assumptions": [*map(dump_size, artifact.assumptions)],
        "kernels": kernels,
    }
    if artifact.limits:
        manifest["limits"] = [[dump_size(each.condition), each.message] for each in artifact.limits]
    return manifest, blobs


def checked_blob(name: str, read: Callable[[str], bytes]) -> bytes:
    if len(bytes.fromhex(name)) != 32 or digest(data := read(name)) != name:
        raise FormatError(f"the file with the hash {name} is damaged")
    return data


def load_artifact(manifest: Any, read: Callable[[str], bytes]) -> Artifact:
    """`read` gives the source or binary that has a hash; what it gives is checked here."""

    def kernel(data: Any) -> tuple[Source, Binary]:
        source = Source(
            text=checked_blob(data["source"], read).decode(),
            arguments=tuple(map(_load_argument, data["arguments"])),
            written=tuple(map(load_tensor, data["written"])),
            blocks=load_size(data["blocks"]),
            faults=tuple(data["faults"]),
            repeat=_load_repeat(data["repeat"]) if "repeat" in data else None,
            **{name: data[name] for name in _PLAIN if name in data},
        )
        return source, Binary(checked_blob(data["binary"], read), data["facts"])

    with decoding("the artifact"):
        require_version(manifest["version"], ARTIFACT_VERSION, "the artifact")
        return Artifact(
            target=manifest["target"],
            config=manifest["config"],
            inputs=tuple(map(load_tensor, manifest["inputs"])),
            outputs=tuple(map(load_tensor, manifest["outputs"])),
            params=tuple(map(load_param, manifest["params"])),
            assumptions=tuple(as_expr(load_size(data)) for data in manifest["assumptions"]),
            kernels=tuple(map(kernel, manifest["kernels"])),
            limits=tuple(
                Limit(as_expr(load_size(condition)), str(message))
                for condition, message in manifest.get("limits", ())
            ),
        )
