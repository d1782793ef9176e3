"""Helpers for tests that look at plans, and force schedules through the public API."""

import numpy as np

from einsmith.backends.registry import device_for
from einsmith.compiler.pipeline import Compiler
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Tensor
from einsmith.language.bind import bind
from einsmith.language.parse import parse


def compiler_for(text, target="cuda:sm_90", dtype="float32", outputs=None, tf32=False, **shapes):
    """`shapes` gives each input a shape, a (dtype, shape) pair or an array."""
    tensors = {}
    for name, given in shapes.items():
        if isinstance(given, np.ndarray):
            given = given.dtype.name, given.shape
        label, shape = given if given and isinstance(given[0], str) else (dtype, given)
        tensors[name] = Tensor.dense(name, DTYPES[label], tuple(shape))
    program = bind(parse(text, outputs=outputs), tensors, {}, {}, tf32=tf32)
    return Compiler(program, device_for(target))


def kinds(compiler):
    return [group.kind for group in compiler.plan("full").groups]


def launches(compiler):
    return compiler.generate(compiler.default()).launches


def run(target, text, arrays, fusion="full", outputs=None, **fields):
    """The result under one fusion level, with `fields` replaced in the last kernel's schedule."""
    from dataclasses import replace

    config = compiler_for(text, target.name, outputs=outputs, **arrays).default(fusion)
    *before, last = config.schedules
    config = replace(config, schedules=(*before, replace(last, **fields)))
    return target.call(target.op(text, config=config.to_text(), outputs=outputs), **arrays)


def normal(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def softmax(scores):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)
