"""Constants in C: a plan's are in its library, and a model's in a file beside it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from einsmith.export.spelling import Spelling, string
from einsmith.export.templates import template
from einsmith.runtime.launch_plan import BufferKind

_ROW_BYTES = 1024
_ESCAPES = np.array([f"\\{byte:03o}" for byte in range(256)], "S4")


def declarations(spelling: Spelling) -> Iterator[str]:
    """Of `es_constants` or `es_states`, and of `es_held`, which is a handle's part of them."""
    if weights := spelling.package.weights:
        yield '#include "runtime/weights.h"'
        yield "typedef struct { es_mapping file; void *addresses[2]; } es_held;"
        yield "static const es_state es_states[] = {"
        for state, start in weights.states.items():
            yield f"  {{{start}, {len(state.data)}, {weights.offsets.get(state, 0)}}},"
        yield "  {-1, 0, 0}};"
        return
    numbers = spelling.plan.numbers(BufferKind.CONSTANT)
    for number in numbers:
        yield f"static const _Alignas(64) unsigned char es_constant_{number}[] ="
        yield f'#include "{spelling.constant_stem(number)}.inc"'
        yield ";"
    yield "static const struct { const void *data; size_t bytes; } es_constants[] = {"
    yield from (f"  {{es_constant_{n}, sizeof es_constant_{n} - 1}}," for n in numbers)
    yield "  {NULL, 0}};"
    yield f"typedef struct {{ void *addresses[{len(numbers) + 1}]; }} es_held;"


def functions(spelling: Spelling) -> str:
    """Those that make a handle, and give it its constants."""
    if not (weights := spelling.package.weights):
        return template("constants.c", name=spelling.name)
    return template(
        "weights.c",
        name=spelling.name,
        file=string(spelling.package.weights_name),
        size=str(weights.size),
        sums=", ".join(f"{each:#x}u" for each in weights.sums),
        state_bytes=str(weights.state_bytes),
    )


def addresses(spelling: Spelling) -> dict[int, str]:
    """Of the constants and the state, by their buffers' numbers."""
    plan, weights = spelling.plan, spelling.package.weights
    numbers = plan.numbers(BufferKind.CONSTANT, BufferKind.STATE)
    if not weights:
        return {number: f"constants[{place}]" for place, number in enumerate(numbers)}
    return {
        number: f"(char *)constants[1] + {weights.states[buffer]}"
        if (buffer := plan.buffers[number]) in weights.states
        else f"(char *)constants[0] + {weights.offsets[buffer]}"
        for number in numbers
    }


def string_literal(data: bytes) -> str:
    """A compiler reads this far quicker than a list of numbers, and in far less memory."""
    codes = np.frombuffer(data, np.uint8)
    rows = (codes[start : start + _ROW_BYTES] for start in range(0, len(data) or 1, _ROW_BYTES))
    return "".join(f'"{_ESCAPES[row].tobytes().decode()}"\n' for row in rows)
