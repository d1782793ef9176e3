"""The text of the program that gives a program's gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from einsmith.errors import ProgramError
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Sym, Tensor
from einsmith.ir.program import live
from einsmith.ir.walk import hint
from einsmith.language.bind import bind
from einsmith.language.gradient.adjoint import differentiate
from einsmith.language.gradient.forward import versioned
from einsmith.language.parse import Parsed, parse
from einsmith.language.printing import Printer
from einsmith.language.source import fresh_name


@dataclass(frozen=True)
class Gradient:
    parsed: Parsed | None
    """None where no result depends on a wanted input. It takes some of the forward arguments and
    some of the seeds, and recomputes the intermediates that it needs."""
    seeds: Mapping[str, str]
    """For each result, the name of the argument that takes its gradient."""
    outputs: Mapping[str, str]
    """For each wanted input that has a gradient, the name of that output."""


def symbolic(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[Sym, tuple[str, int]]]:
    """The tensors with a symbol for each size, and the tensor and dimension of each symbol."""
    opened = {}
    dimensions: dict[Sym, tuple[str, int]] = {}
    for name, tensor in tensors.items():
        shape = tuple(Sym(f"{name}.{dim}", hint(size)) for dim, size in enumerate(tensor.shape))
        opened[name] = Tensor.dense(name, tensor.dtype, shape)
        dimensions |= {sym: (name, dim) for dim, sym in enumerate(shape)}
    return opened, dimensions


def derive(
    parsed: Parsed,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, type | int],
    wanted: Collection[str],
    results: Collection[str],
) -> Gradient:
    """The gradients of the `wanted` inputs, from those of `results`: outputs or updated inputs.

    It holds for these sizes. Its text names sizes by `.shape`, so most others give the same text.
    """
    opened, dimensions = symbolic(tensors)
    program = bind(parsed, opened, scalars)
    if any(statement.guard is not TRUE for statement in program.statements):
        raise ProgramError("a scatter that skips stores has no gradient: detach its arguments")
    names = {*parsed.arguments, *(statement.tensor.name for statement in program.statements)}
    forward, latest = versioned(program, names)
    seeds = {
        name: replace(latest[name], name=fresh_name(f"d_{name}", names))
        for name in results
        if latest[name].dtype.is_float
    }
    try:
        statements, gradients = differentiate(
            forward,
            {latest[name]: seed for name, seed in seeds.items()},
            [opened[name] for name in wanted],
            names,
        )
        outputs = {name: gradient.name for name, gradient in gradients.items()}
        printer = Printer(names, dimensions)
        text = "\n".join(map(printer.statement, live(statements, outputs.values())))
        arguments = (*parsed.arguments, *(seed.name for seed in seeds.values()))
        inputs = [name for name in arguments if name in printer.mentioned]
        backward = parse(text, inputs, list(outputs.values())) if outputs else None
    except ProgramError as error:
        raise ProgramError(
            "the gradient of this program exceeds the language's limits. "
            "Split its largest expressions into several statements."
        ) from error
    return Gradient(backward, {name: seed.name for name, seed in seeds.items()}, outputs)
