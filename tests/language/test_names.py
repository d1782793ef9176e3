"""A name may be a keyword of any language that kernels are written in, or in any script."""

import keyword
import re

import numpy as np
import pytest

from einsmith.language.lexer import KEYWORDS
from einsmith.language.parse import CONSTANTS

random = np.random.default_rng(0)

pytestmark = pytest.mark.every_target

PROGRAM = """
int[for, tl] +=! größe[for, मान] * grüße[मान, tl]
ค่า[行] >=! int[行, 列]
lambda[_, x̂] = exp(int[fn[_], x̂] - ค่า[fn[_]]) * ζ + ({})
значение[fn[kernel]] +=. 1
"""
TENSORS = ["größe", "grüße", "fn", "значение"]
MORE = """auto class double half let var main self NAN NULL unix linux errno threadIdx __restrict__
    uint4 vec4 f32 select get_local_id local range len triton constexpr y1 gamma I"""


def test_names_are_only_names(target):
    """Each word of the kernels' own source is a scalar argument, too."""
    left, right = (random.standard_normal(shape, np.float32) for shape in [(20, 17), (17, 18)])
    rows = random.integers(0, 20, 7, np.int32)
    arrays = left, right, rows, np.zeros(20, np.int32)
    options = {"inputs": TENSORS, "outputs": ["lambda", "значение"], "dynamic": {"größe": [0]}}
    source = target.op(PROGRAM.format(0), **options).source(*arrays, 0.5)
    words = {*re.findall(r"\b[A-Za-z_]\w*", source), *keyword.kwlist, *MORE.split()}
    words -= {*re.findall(r"\w+", PROGRAM), *KEYWORDS, *CONSTANTS, "out"}
    words = sorted(word for word in words if not re.search(r"_\d+$", word))
    op = target.op(PROGRAM.format(" + ".join(words)), **options)
    found = target.call(op, *arrays, ζ=0.5, **dict.fromkeys(words, 0.25))
    scores = left.astype(np.float64) @ right
    wanted = np.exp(scores - scores.max(1, keepdims=True))[rows] * 0.5 + len(words) / 4
    np.testing.assert_allclose(found[0], wanted, rtol=1e-6)
    assert found[1].tolist() == np.bincount(rows, minlength=20).tolist()
