"""The gradient of a case, as a case of its own."""

import numpy as np

from einsmith.autodiff.derive import derive
from einsmith.language.parse import parse
from tests.programs.case import Case


def gradient_case(case, random):
    """None where no float result depends on a float argument."""
    parsed, program = parse(case.text, outputs=case.outputs), case.program()
    tensors = {each.name: each for each in program.inputs}
    results = {each.name: each for each in program.outputs if each.dtype.is_float}
    wanted = [name for name, tensor in tensors.items() if tensor.dtype.is_float]
    scalars = {name: type(case.arguments[name]) for name in parsed.scalars}
    gradient = derive(parsed, tensors, scalars, wanted, list(results))
    if (backward := gradient.parsed) is None:
        return None
    values = case.arguments | {
        name: np.array(random.standard_normal(results[of].shape), results[of].dtype.numpy)
        for of, name in gradient.seeds.items()
    }
    arguments = {name: values[name] for name in backward.arguments}
    return Case(backward.text, list(backward.outputs), arguments, {}, {})
