"""Inputs as Antares and AutoRT declare them: a type, and sizes that may have names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from textwrap import shorten

from einsmith.api.spec import Spec
from einsmith.errors import ProgramError
from einsmith.ir.dtypes import DTYPES
from einsmith.language.dialects.grammar import TYPE_ALIASES
from einsmith.language.lexer import tokenize
from einsmith.language.source import MAX_AXES, ProgramText, nearest

MAX_ELEMENTS = 2**40

_COMPACT = re.compile(r"\s*([^\s\[\]]+)\s*\[([^\[\]]*)\]\s*")
_SIZE = re.compile(r"(?:([A-Za-z_]\w*)(?:\s*:\s*|$))?([0-9]{1,30})?", re.ASCII)
_FORMS = """{"dtype": "float32", "shape": [4, 8]} or "float32[4, N:8]\""""


@dataclass(frozen=True)
class Size:
    sample: int | None
    name: str | None = None
    """A size with a name is decided at run time."""

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.name, self.sample) if part is not None)


@dataclass(frozen=True)
class Declaration:
    dtype: str
    sizes: tuple[Size, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.sizes))}]"


def read_declaration(name: str, given: object) -> Declaration:
    """Shape `[]` is `[1]`."""
    match given:
        case str() if found := _COMPACT.fullmatch(given):
            dtype, listed = found[1], found[2].strip().removesuffix(",")
            shape: list[object] = list(listed.split(",")) if listed else []
        case {"dtype": str(dtype), "shape": list() | tuple() as sizes}:
            shape = list(sizes)
        case _:
            raise ProgramError(f"the input {name} must be {_FORMS}, not {brief(given)}")
    dtype = TYPE_ALIASES.get(dtype, dtype)
    if dtype not in DTYPES:
        advice = nearest(dtype, DTYPES, f"The types are {', '.join(DTYPES)}.")
        raise ProgramError(f"the input {name} has the unknown type {brief(dtype)}. {advice}")
    if len(shape) > MAX_AXES:
        raise ProgramError(f"the input {name} may have at most {MAX_AXES} dimensions")
    return Declaration(dtype, tuple(_size(name, size) for size in shape) or (Size(1),))


def _size(owner: str, given: object) -> Size:
    match given:
        case int() | float() if given >= 0 and given % 1 == 0 and not isinstance(given, bool):
            return Size(int(given))
        case str() if (found := _SIZE.fullmatch(given.strip())) and any(found.groups()):
            return Size(None if found[2] is None else int(found[2]), found[1])
    raise ProgramError(
        f"a size of {owner} must be a whole number, or a name and a sample as in N:8,"
        f" not {brief(given)}"
    )


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)} item(s)"
    return shorten(repr(value)[:200], 60, placeholder=" ...")


def sample_specs(declarations: Mapping[str, Declaration]) -> dict[str, Spec]:
    """The inputs at their samples. A name that has none anywhere gets a middling one."""
    samples: dict[str | None, int] = {}
    for _, _, size in named_sizes(declarations):
        if size.sample is not None:
            samples.setdefault(size.name, size.sample)
    rank = max((len(each.sizes) for each in declarations.values()), default=1)
    middling = 2 ** min(10, max(20 // rank, 1))
    specs = {}
    for name, each in declarations.items():
        shape = [
            samples.get(size.name, middling) if size.sample is None else size.sample
            for size in each.sizes
        ]
        if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
            raise ProgramError(f"the input {name} is too large: it may have 2**40 elements")
        specs[name] = Spec(each.dtype, shape)
    return specs


def named_sizes(declarations: Mapping[str, Declaration]) -> Iterator[tuple[str, int, Size]]:
    """Each run-time size, after its input and its dimension."""
    for name, each in declarations.items():
        yield from ((name, dim, size) for dim, size in enumerate(each.sizes) if size.name)


def with_sizes_bound(ir: str, declarations: Mapping[str, Declaration]) -> str:
    """The program with a tensor's size for each `in n:3` and alter(`n:3`) that an input names."""
    bound: dict[str | None, str] = {}
    for name, dim, size in named_sizes(declarations):
        bound.setdefault(size.name, f"{name}.val({dim})")
    tokens = tokenize(ProgramText(ir), lines_end=False) if bound else []
    changes = []
    for at, (before, token) in enumerate(pairwise(tokens)):
        match before.text, [each.kind for each in tokens[at + 1 : at + 4]]:
            case "in", ["name", ":", "number"] if token.text in bound:
                changes.append((token.span[0], tokens[at + 3].span[1], bound[token.text]))
            case "alter", ["(", "string", ")" | ","] if tokens[at - 1].kind != ".":
                named = tokens[at + 2]
                if size_of := bound.get(named.text[1:].partition(":")[0].strip()):
                    changes.append((before.span[0], named.span[1], f"const({size_of}"))
    pieces, done = [], 0
    for start, stop, text in changes:
        pieces += [ir[done:start], text]
        done = stop
    return "".join([*pieces, ir[done:]])
