"""Types and evaluates programs, without compiling them."""

import numpy as np

from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Tensor
from einsmith.language.bind import bind
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate


def describe(name, value):
    """`value` is an array, a shape of float32, or a type's name and then sizes."""
    if isinstance(value, np.ndarray):
        return Tensor.dense(name, DTYPES[value.dtype.name], value.shape)
    if value and isinstance(value[0], str):
        return Tensor.dense(name, DTYPES[value[0]], tuple(value[1:]))
    return Tensor.dense(name, DTYPES["float32"], tuple(value))


def typed(text, /, inputs=None, outputs=None, given=None, tf32=False, **arguments):
    parsed = parse(text, inputs, outputs)
    tensors = {n: describe(n, arguments[n]) for n in parsed.arguments if n not in parsed.scalars}
    scalars = {n: arguments[n] if n in parsed.sizes else type(arguments[n]) for n in parsed.scalars}
    given = {name: describe(name, value) for name, value in (given or {}).items()}
    return bind(parsed, tensors, scalars, given, tf32=tf32)


def result(text, /, **arguments):
    program = typed(text, **arguments)
    return evaluate(program, arguments)[program.outputs[-1].name]
