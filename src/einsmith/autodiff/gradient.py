"""Reverse-mode automatic differentiation, from a `Program` to a `Program`.

y[I] +=! x[I, K] * w[K]   ->   d_x[I, K] = d_y[I] * w[K];  d_w[K] +=! d_y[I] * x[I, K]
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from einsmith.autodiff.adjoint import differentiate
from einsmith.autodiff.forward import versioned
from einsmith.errors import ProgramError
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program, live
from einsmith.language.source import fresh_name


class NotDifferentiable(ProgramError):
    pass


@dataclass(frozen=True)
class GradientProgram:
    program: Program
    """It takes the forward arguments and then the seeds, and recomputes what it needs. It checks no
    index again, and updates no input."""
    seeds: Mapping[str, str]
    """For each float result, the input that takes its gradient."""
    outputs: Mapping[str, str]
    """For each wanted input that a result depends on, the output that is its gradient."""


def gradient_program(
    program: Program,
    wanted: Collection[str],
    results: Collection[str],
    names: set[str] | None = None,
) -> GradientProgram:
    """The gradients of the `wanted` inputs, from those of `results`: outputs or updated inputs.

    New tensors avoid `names`, and are added to it.
    """
    if any(statement.guard is not TRUE for statement in program.statements):
        raise NotDifferentiable("a scatter that skips stores has no gradient: detach its arguments")
    inputs = {tensor.name: tensor for tensor in program.inputs}
    names = set() if names is None else names
    names |= {*inputs, *(param.name for param in program.params)}
    names |= {statement.tensor.name for statement in program.statements}
    forward, latest = versioned(program, names)
    seeds = {
        name: Tensor.dense(fresh_name(f"d_{name}", names), result.dtype, result.shape)
        for name in results
        if (result := latest[name]).dtype.is_float
    }
    statements, gradients = differentiate(
        forward,
        {latest[name]: seed for name, seed in seeds.items()},
        [inputs[name] for name in wanted],
        names,
    )
    outputs = {name: gradient.name for name, gradient in gradients.items()}
    backward = replace(
        program,
        inputs=(*program.inputs, *seeds.values()),
        statements=tuple(live(statements, outputs.values())),
        outputs=tuple(gradients.values()),
    )
    return GradientProgram(backward, {name: seed.name for name, seed in seeds.items()}, outputs)
