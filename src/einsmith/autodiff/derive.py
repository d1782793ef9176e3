"""An op's gradient as text, which users read and under which its tuning records are kept."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from einsmith.autodiff.gradient import NotDifferentiable, gradient_program
from einsmith.autodiff.ranks import as_gathers, saved_tensors, with_places
from einsmith.autodiff.softmax import softmaxes
from einsmith.errors import ProgramError, ShapeError
from einsmith.ir.expr import Size, Sym, Tensor, product
from einsmith.ir.factors import is_product
from einsmith.ir.program import Program, axes_over
from einsmith.ir.walk import hint
from einsmith.language.bind import bind
from einsmith.language.equivalence import is_alike
from einsmith.language.parse import Parsed, parse
from einsmith.language.printing import TextPrinter
from einsmith.language.source import fresh_name

_FEW_SCORES = 1 << 16


@dataclass(frozen=True)
class Gradient:
    parsed: Parsed | None
    """None where no result depends on a wanted input. It takes some of the forward arguments,
    of the seeds and of what was saved, and recomputes the other intermediates that it needs."""
    seeds: Mapping[str, str]
    """For each result, the name of the argument that takes its gradient."""
    outputs: Mapping[str, str]
    """For each wanted input that has a gradient, the name of that output."""


@dataclass(frozen=True)
class Saving:
    parsed: Parsed
    """The forward program, with further outputs after its own."""
    outputs: Mapping[str, str]
    """For each tensor that the gradient takes, the output that holds it."""
    is_needless: bool
    """Whether the scores are so few that the gradient stores them. Its kernels may then sum them in
    another order, and so it works out their statistics again."""


def saving(
    parsed: Parsed, tensors: Mapping[str, Tensor], scalars: Mapping[str, type | int]
) -> Saving | None:
    """None where the gradient is better off recomputing everything."""
    if parsed.is_antares:
        return None
    opened, dimensions = symbolic(tensors)
    program = bind(parsed, opened, scalars)
    own = {each.tensor.name: each.tensor for each in program.statements}
    names, lines, outputs = {*parsed.arguments, *own}, [parsed.text], {}
    tops = (each for each in with_places(program.statements, set(names)) if each.rank is not None)
    unwritten = {each.tensor.name: each for each in tops if each.tensor.name not in parsed.ranks}
    forward = as_gathers(program.statements, names)
    prepared = softmaxes(forward, [each.name for each in program.outputs], set())
    if not (kept := saved_tensors(program, prepared)):
        return None
    for tensor in kept:
        outputs[tensor.name] = tensor.name
        if tensor.name in unwritten:
            lines.append(TextPrinter(names, dimensions).statement(unwritten[tensor.name]))
        elif tensor.dtype is not own[tensor.name].dtype:
            copy = outputs[tensor.name] = fresh_name(f"{tensor.name}_saved", names)
            at = ", ".join(fresh_name(axis.name, set(names)) for axis in axes_over(tensor))
            lines.append(f"{copy}[{at}] = {tensor.name}[{at}].cast('{tensor.dtype}')")
    listed = dict.fromkeys((*parsed.outputs, *outputs.values()))
    scores = (hint(product(s.tensor.shape)) for s in program.statements if is_product(s))
    is_needless = bool(prepared.saved) and max(scores) <= _FEW_SCORES
    return Saving(parse("\n".join(lines), parsed.arguments, listed), outputs, is_needless)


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
    names_scalars: bool = False,
    uses_saved: bool = False,
) -> Gradient:
    """The gradients of the `wanted` inputs, from those of `results`: outputs or updated inputs.

    It holds for these sizes. Its text names sizes by `.shape`, so most others give the same text.
    With `names_scalars` it names the scalars that set an extent too, where that costs no scatter.
    """
    opened, dimensions = symbolic(tensors)
    text_of = partial(_derive, parsed, wanted, results, uses_saved, dimensions)
    literal = text_of(bind(parsed, opened, scalars), {})
    if not names_scalars:
        return literal
    general: dict[str, type | Size] = dict(scalars)
    symbols: dict[Sym, tuple[str, bool]] = {}
    for name, value in scalars.items():
        if isinstance(value, int):
            symbols[symbol := Sym(f"abs({name})", abs(value))] = name, value < 0
            general[name] = -symbol if value < 0 else symbol
    sizes = {symbol.name: symbol.hint for symbol in (*dimensions, *symbols)}
    with suppress(ProgramError, ShapeError):
        program = bind(parsed, opened, general)
        if is_alike(parsed, program, bind(parsed, tensors, scalars), sizes):
            named = text_of(program, symbols)
            if _scatters(named) <= _scatters(literal):
                return named
    return literal


def _scatters(gradient: Gradient) -> int:
    scopes = gradient.parsed.statements if gradient.parsed else ()
    return sum(scope.assignment.is_scatter for scope in scopes)


def _derive(
    parsed: Parsed,
    wanted: Collection[str],
    results: Collection[str],
    uses_saved: bool,
    dimensions: Mapping[Sym, tuple[str, int]],
    program: Program,
    scalars: Mapping[Sym, tuple[str, bool]],
) -> Gradient:
    names = set(parsed.arguments)
    try:
        found = gradient_program(program, wanted, results, names, uses_saved)
        printer = TextPrinter(names, dimensions, scalars)
        text = printer.program(found.program.statements)
        arguments = dict.fromkeys((*parsed.arguments, *(t.name for t in found.program.inputs)))
        inputs = [name for name in arguments if name in printer.mentioned]
        backward = parse(text, inputs, list(found.outputs.values())) if found.outputs else None
    except NotDifferentiable:
        raise
    except ProgramError as error:
        raise ProgramError(
            "the gradient of this program exceeds the language's limits. "
            "Split its largest expressions into several statements."
        ) from error
    return Gradient(backward, found.seeds, found.outputs)
