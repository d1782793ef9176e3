"""A program with declared inputs, which is what every Antares and AutoRT entry point is given."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from einsmith.api.op import Op
from einsmith.api.options import check_options
from einsmith.api.spec import Spec
from einsmith.compat.backends import AntaresBackend
from einsmith.compat.declarations import (
    MAX_ELEMENTS,
    Declaration,
    brief,
    named_sizes,
    read_declaration,
    sample_specs,
    with_sizes_bound,
)
from einsmith.compat.interpreter import interpret
from einsmith.errors import ProgramError
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program
from einsmith.ir.walk import hint
from einsmith.language.bind import bind
from einsmith.language.parse import Parsed, parse
from einsmith.language.source import nearest
from einsmith.runtime.codec import key_of

DEFAULT = (
    '- einstein_v2("output0[N] = input0[N].call(`max`, [0.0])",'
    ' input_dict={"input0": {"dtype": "float32", "shape": [1024 * 512]}})'
)
"""What runs where no program is set."""

_PARAMETERS = ("exprss", "input_dict", "extra_outputs")


@dataclass(frozen=True, eq=False)
class Compute:
    """Parsed, and typed for its samples. Nothing is built."""

    text: str
    """As `COMPUTE_V1`, in one line that can stand in a comment of C."""
    parsed: Parsed
    declarations: Mapping[str, Declaration]
    inputs: dict[str, Spec]
    """The op's arguments, in order."""
    program: Program

    @property
    def ir(self) -> str:
        return self.parsed.text

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.parsed.outputs

    @property
    def dynamic(self) -> dict[str, list[int]]:
        return run_time_dimensions(self.declarations)

    @property
    def key(self) -> str:
        """The same for texts that differ only in how they come to the call."""
        declared = {name: str(each) for name, each in self.declarations.items()}
        return key_of(self.ir.strip(), declared, self.outputs)

    @property
    def places(self) -> dict[str, int]:
        """Each source's number, which decides its test data."""
        return {tensor.name: place for place, tensor in enumerate(self.sources)}

    @property
    def sources(self) -> list[Tensor]:
        """What Antares counts as inputs: not a scatter's target, nor a tensor that is not read."""
        ranks, updated = self.parsed.ranks, self.parsed.updated
        inputs = self.program.inputs
        return [each for each in inputs if ranks[each.name] and each.name not in updated]

    @property
    def argument_bytes(self) -> int:
        return byte_count(*{*self.program.inputs, *self.program.outputs})

    def op(self, backend: AntaresBackend | None = None, config: str | None = None) -> Op:
        """Without a back end it runs where its arguments live."""
        options = check_options(
            self.inputs,
            target=backend.target if backend else None,
            dynamic=self.dynamic or None,
            providers=backend.providers if backend else None,
            precision=None,
            deterministic=False,
            config=config,
            dialect=self.parsed.dialect,
        )
        options = replace(options, index=backend.index if backend else 0)
        return Op(self.parsed, options, gives_tuple=True)


def _elements(tensor: Tensor) -> int:
    return math.prod(map(hint, tensor.shape))


def byte_count(*tensors: Tensor) -> int:
    return sum(_elements(tensor) * tensor.dtype.itemsize for tensor in tensors)


def run_time_dimensions(declarations: Mapping[str, Declaration]) -> dict[str, list[int]]:
    dimensions: dict[str, list[int]] = {}
    for name, dim, _ in named_sizes(declarations):
        dimensions.setdefault(name, []).append(dim)
    return dimensions


def read_compute(text: str) -> Compute:
    """Checks the text of `COMPUTE_V1`, which may come from anyone."""
    text = text.strip().removeprefix("\ufeff")
    if not (text[:1] == "-" and text[1:2].isspace()):
        raise ProgramError('COMPUTE_V1 must start with "- ", as in: - einstein_v2("...", {...})')
    arguments = _by_name(*interpret(text[1:].strip()))
    ir, given, extra = (arguments.get(name, ()) for name in _PARAMETERS)
    if not isinstance(ir, str):
        raise ProgramError(f"exprss must be the program's text, not {brief(ir)}")
    if not isinstance(given, dict):
        raise ProgramError(f"input_dict must map names to inputs, not be {brief(given)}")
    # The text is saved in a `//` comment, which a backslash or its trigraph would continue.
    is_plain = text.isascii() and text.isprintable() and not text.endswith(("\\", "??/"))
    return declare(ir, given, extra, text if is_plain else None)


def _by_name(positional: list[Any], named: dict[str, Any]) -> dict[str, Any]:
    usage = "einstein_v2 takes exprss, input_dict, and perhaps extra_outputs"
    named.pop("comments", None)
    for name in named:
        if name not in _PARAMETERS[len(positional) :]:
            problem = "is given twice" if name in _PARAMETERS else "is not one of its arguments"
            raise ProgramError(f"{usage}; {brief(name)} {problem}")
    arguments = dict(zip(_PARAMETERS, positional, strict=False)) | named
    if len(positional) > len(_PARAMETERS) or not arguments.keys() >= set(_PARAMETERS[:2]):
        raise ProgramError(usage)
    return arguments


def declare(
    ir: str, given: Mapping[str, object], extra_outputs: object = (), text: str | None = None
) -> Compute:
    """An Antares program. Of the inputs `given`, it takes those that it uses."""
    extra = _names(extra_outputs)
    plain = parse(ir, dialect="antares")
    for name in plain.arguments:
        if name in plain.scalars:
            raise ProgramError(
                f"`{name}` is not a tensor, nor an axis, which starts with a capital"
            )
        if name not in given:
            advice = nearest(name, map(str, given), "Add it to them.")
            raise ProgramError(f"the program uses `{name}`, which the inputs lack. {advice}")
    declarations = {name: read_declaration(name, given[name]) for name in plain.arguments}
    others = parse(ir, outputs=extra, dialect="antares").outputs if extra else ()
    outputs = sorted({*plain.outputs, *others})
    parsed = parse(with_sizes_bound(ir, declarations), outputs=outputs, dialect="antares")
    specs = sample_specs(declarations)
    program = typed(parsed, specs)
    if text is None:
        inputs = {name: str(each) for name, each in declarations.items()}
        text = f"- einstein_v2({ir!a}, {inputs!a}, extra_outputs={json.dumps(extra)})"
    return Compute(text, parsed, declarations, specs, program)


def typed(parsed: Parsed, specs: Mapping[str, Spec]) -> Program:
    tensors = {name: Tensor.dense(name, DTYPES[s.dtype], s.shape) for name, s in specs.items()}
    program = bind(parsed, tensors)
    for statement in program.statements:
        if _elements(statement.tensor) > MAX_ELEMENTS:
            name = statement.tensor.name
            raise ProgramError(f"the tensor {name} is too large: it may have 2**40 elements")
    return program


def _names(given: object) -> list[str]:
    names = [given] if isinstance(given, str) else given or []
    if isinstance(names, Iterable) and all(isinstance(name, str) for name in names):
        return list(dict.fromkeys(names))
    raise ProgramError(f"extra_outputs must be a list of names, not {brief(given)}")


def tune_in_steps(
    op: Op, samples: Mapping[str, object], step: int, use_cache: bool, timeout: float
) -> None:
    """What `tune` means in Antares's bindings."""
    variant = op._variant(samples)
    if step > 0 and not (use_cache and variant.record and not variant.borrowed):
        op.tune(samples, trials=step, seconds=timeout if timeout > 0 else None)
