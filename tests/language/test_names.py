"""A name may be a keyword of any language that kernels are written in, or in any script."""

import numpy as np
import pytest

random = np.random.default_rng(0)

pytestmark = pytest.mark.every_target

KEYWORDS = "int for tl float lambda fn kernel threadIdx let __restrict__ es_block main self None"
BUILT_IN = "exp range thread block NAN unix select i len triton uint4 vec4 f32 get_local_id"
SCRIPTS = "größe grüße значение मान ค่า 行 列 ζ قيمة x̂ _ __ 값 e\u0301"


def check_names(target, names):
    """Fourteen of them, in a product, a reduction, a gather and a scatter, with run-time sizes."""
    a, b, ids, product, top, y, counts, scale, m, n, k, i, j, shift = names
    op = target.op(
        f"""{product}[{m}, {n}] +=! {a}[{m}, {k}] * {b}[{k}, {n}]
        {top}[{i}] >=! {product}[{i}, {j}]
        {y}[{j}, {i}] = exp({product}[{ids}[{j}], {i}] - {top}[{ids}[{j}]]) * {scale} + {shift}
        {counts}[{ids}[{k}]] +=. 1""",
        inputs=[a, b, ids, counts, scale, shift],
        outputs=[y, counts],
        dynamic={a: [0]},
    )
    left, right = (random.standard_normal(shape, np.float32) for shape in [(20, 17), (17, 18)])
    rows = random.integers(0, 20, 7, np.int32)
    found = target.call(op, left, right, rows, np.zeros(20, np.int32), 0.5, 2)
    scores = left.astype(np.float64) @ right
    wanted = np.exp(scores - scores.max(1, keepdims=True))[rows] * 0.5 + 2
    np.testing.assert_allclose(found[0], wanted, rtol=1e-5)
    assert found[1].tolist() == np.bincount(rows, minlength=20).tolist()


@pytest.mark.parametrize(
    "names",
    [KEYWORDS.split(), KEYWORDS.split()[::-1], BUILT_IN.split(), SCRIPTS.split()],
    ids=["keywords", "keywords_reversed", "built_in", "scripts"],
)
def test_names_are_only_names(target, names):
    check_names(target, names)
