"""Reverse-mode automatic differentiation, from a `Program` to a `Program`.

y[I] +=! x[I, K] * w[K]   ->   d_x[I, K] = d_y[I] * w[K];  d_w[K] +=! d_y[I] * x[I, K]
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from einsmith.autodiff.adjoint import differentiate
from einsmith.autodiff.forward import versioned
from einsmith.autodiff.ranks import as_gathers, saved_tensors
from einsmith.autodiff.softmax import softmaxes
from einsmith.autodiff.widening import with_wide
from einsmith.errors import ProgramError
from einsmith.ir.build import FALSE
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program, live
from einsmith.ir.ragged import AxisRange, conditions_of
from einsmith.language.source import fresh_name


class NotDifferentiable(ProgramError):
    pass


@dataclass(frozen=True)
class GradientProgram:
    program: Program
    """It takes the forward arguments, the seeds and what was saved, and recomputes the rest. It
    checks no index again, and updates no input."""
    seeds: Mapping[str, str]
    """For each float result, the input that takes its gradient."""
    outputs: Mapping[str, str]
    """For each wanted input that a result depends on, the output that is its gradient."""


def gradient_program(
    program: Program,
    wanted: Collection[str],
    results: Collection[str],
    names: set[str] | None = None,
    uses_saved: bool = False,
) -> GradientProgram:
    """The gradients of the `wanted` inputs, from those of `results`: outputs or updated inputs.

    New tensors avoid `names`, and are added to it. With `uses_saved`, it takes `saved_tensors`.
    """
    program = replace(program, statements=tuple(s for s in program.statements if not s.fault))
    tests = (each for s in program.statements for each in conditions_of(s.guard, FALSE)[0])
    if not all(map(AxisRange.of, tests)):
        raise NotDifferentiable("a scatter that skips stores has no gradient: detach its arguments")
    inputs = {tensor.name: tensor for tensor in program.inputs}
    names = set() if names is None else names
    names |= {*inputs, *(param.name for param in program.params)}
    names |= {statement.tensor.name for statement in program.statements}
    forward, latest = versioned(program, names)
    forward = as_gathers(forward, names)
    seeds = {
        name: Tensor.dense(fresh_name(f"d_{name}", names), result.dtype, result.shape)
        for name in results
        if (result := latest[name]).dtype.is_float
    }
    prepared = softmaxes(forward, [latest[each.name].name for each in program.outputs], names)
    statements, gradients = differentiate(
        prepared,
        {latest[name]: seed for name, seed in seeds.items()},
        [inputs[name] for name in wanted],
        names,
    )
    outputs = {name: gradient.name for name, gradient in gradients.items()}
    given = saved_tensors(program, prepared) if uses_saved else []
    statements = [each for each in statements if each.tensor.name not in {t.name for t in given}]
    wide = prepared.inverses | {each.name for each in prepared.statistics if uses_saved}
    kept = {*outputs.values(), *(each.name for each in prepared.normalised)}
    backward = replace(
        program,
        inputs=(*program.inputs, *seeds.values(), *given),
        statements=tuple(with_wide(live(statements, outputs.values()), wide, kept, names)),
        outputs=tuple(gradients.values()),
    )
    return GradientProgram(backward, {name: seed.name for name, seed in seeds.items()}, outputs)
