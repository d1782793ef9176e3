"""A small C program that shows how to call an export."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from einsmith.export.spelling import Spelling, element_type, string
from einsmith.export.templates import template
from einsmith.ir.dtypes import BOOL, DType
from einsmith.ir.expr import Sym, Tensor

_FRACTIONS = (0.25, 1.0, 0.5, 2.0, 0.75, 1.5, 1.25)
_SHOWN = 8


def example(spelling: Spelling) -> str:
    package, name = spelling.package, spelling.name
    chosen = [s for s in package.plan.symbols if any(s in t.shape for t in spelling.tensors)]
    buffers = [f"buffers[{position}]" for position in range(len(spelling.tensors))]
    pairs = list(zip(spelling.tensors, buffers, strict=True))
    lines = [
        *_sizes(spelling, chosen),
        f"{name}_arguments arguments = {{0}};",
        *_layouts(spelling),
        *(f"arguments.{spelling.field(scalar)} = 1;" for scalar in spelling.scalars),
        f"check({name}_prepare(&arguments, NULL));",
        *(_opening(spelling) if package.is_model else [f"check({name}_create(&op, 0));"]),
        "",
        f"buffer buffers[{len(buffers)}];",
        *(line for tensor, buffer in pairs for line in _fill(spelling, tensor, buffer)),
        "",
        f"check({name}_run(op, &arguments, NULL, NULL));",
        f"check({name}_wait(op, NULL));",
        *(line for t, buffer in pairs if package.writes(t) for line in _show(spelling, t, buffer)),
        "",
        f"for (int i = 0; i < {len(buffers)}; i++) {{",
        f"  {name}_release(op, buffers[i].device);",
        "  free(buffers[i].host);",
        "}",
    ]
    return template(
        "example.c",
        name=name,
        usage=" ".join(["./example", *(f"[{spelling.symbol(symbol)}]" for symbol in chosen)]),
        body="\n".join(f"  {line}".rstrip() for line in lines),
    )


def _opening(spelling: Spelling) -> Iterator[str]:
    file = string(spelling.package.weights_name)
    yield "/* The weights lie beside this program. */"
    yield "char weights[4096];"
    yield "int folder = strlen(words[0]);"
    yield 'while (folder && !strchr("/\\\\", words[0][folder - 1])) folder--;'
    yield f'snprintf(weights, sizeof weights, "%.*s%s", folder, words[0], {file});'
    yield f"check({spelling.name}_open(&op, 0, weights));"


def _sizes(spelling: Spelling, chosen: list[Sym]) -> Iterator[str]:
    """Dimensions come from the command line. A stride stays as it was in the sample."""
    symbols = spelling.plan.symbols
    if not symbols:
        return
    yield f"struct {{ int64_t {', '.join(map(spelling.symbol, symbols))}; }} size;"
    for symbol in symbols:
        value = str(symbol.hint)
        if symbol in chosen:
            word = chosen.index(symbol) + 1
            value = f"count > {word} ? atoll(words[{word}]) : {value}"
        yield f"{spelling.size(symbol, 'size.')} = {value};"


def _layouts(spelling: Spelling) -> Iterator[str]:
    for tensor in spelling.tensors:
        if tensor not in spelling.fresh:
            given = f"arguments.{spelling.field(tensor.name)}"
            for part, sizes in (("shape", tensor.shape), ("strides", tensor.strides)):
                for dim, size in enumerate(sizes):
                    yield f"{given}.{part}[{dim}] = {spelling.size(size, 'size.')};"


def _layout(spelling: Spelling, tensor: Tensor) -> str:
    given = f"arguments.{spelling.field(tensor.name)}"
    return (
        f"{len(tensor.shape)}, {given}.shape, {given}.strides" if tensor.shape else "0, NULL, NULL"
    )


def _fill(spelling: Spelling, tensor: Tensor, buffer: str) -> Iterator[str]:
    kind, pattern = element_type(tensor.dtype), _pattern(spelling, tensor)
    data = f"arguments.{spelling.field(tensor.name)}.data"
    yield f"{buffer} = make(sizeof({kind}), {_layout(spelling, tensor)},"
    yield f"    (const {kind}[]){{{', '.join(pattern)}}}, {len(pattern)});"
    yield f"{data} = ({kind} *)({buffer}.device + {buffer}.first);"


def _pattern(spelling: Spelling, tensor: Tensor) -> list[str]:
    dtype = tensor.dtype
    if tensor in spelling.fresh or (dtype.is_integer and spelling.package.can_fail):
        return ["0"]  # an integer may be an index
    if dtype.is_narrow_float:
        bits = np.array(_FRACTIONS).astype(dtype.numpy).view(f"u{dtype.itemsize}")
        return [f"{code:#x}" for code in bits.tolist()]
    if dtype is BOOL:
        return ["true", "false", "true"]
    return [str(value if dtype.is_float else int(4 * value)) for value in _FRACTIONS]


def _show(spelling: Spelling, tensor: Tensor, buffer: str) -> Iterator[str]:
    at = f"offset(n, {_layout(spelling, tensor)})"
    element = f"(({element_type(tensor.dtype)} *)({buffer}.host + {buffer}.first))[at]"
    yield ""
    yield f"check({spelling.name}_download(op, {buffer}.host, {buffer}.device, {buffer}.bytes));"
    yield f'printf("%s =", {string(tensor.name)});'
    yield f"for (int64_t n = 0; n < {_SHOWN}; n++) {{"
    yield f"  int64_t at = {at};"
    yield f'  if (at != INT64_MIN) printf(" %.9g", {_as_double(element, tensor.dtype)});'
    yield "}"
    yield 'printf("\\n");'


def _as_double(element: str, dtype: DType) -> str:
    if not dtype.is_narrow_float:
        return f"(double){element}"
    limits = ml_dtypes.finfo(dtype.numpy)
    special = int(np.array(limits.max, dtype.numpy).view(f"u{dtype.itemsize}")) + 1
    return f"widen({element}, {dtype.bits}, {limits.nmant}, {1 - limits.minexp}, {special:#x})"
