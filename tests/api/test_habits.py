"""What users bring from NumPy, `opt_einsum` and notebooks."""

import html
import pickle

import numpy as np
import opt_einsum
import pytest

import einsmith as es
from einsmith.api.recipe import einsum_recipe, read_recipe
from einsmith.language.einsum import einsum_program

random = np.random.default_rng(0)
CHAIN, SHAPES = "ij,jk,kl->il", [(2, 9), (9, 3), (3, 8)]


def arrays(*shapes):
    return [random.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        (CHAIN, SHAPES),
        ("bij,bjk,c->kcib", [(2, 3, 4), (2, 4, 5), (2,)]),
        ("αβ,βα", [(2, 3), (3, 2)]),
    ],
)
def test_opt_einsum_takes_it_as_a_back_end(subscripts, shapes):
    operands = arrays(*shapes)
    wanted = opt_einsum.contract(subscripts, *operands)
    got = opt_einsum.contract(subscripts, *operands, backend="einsmith")
    np.testing.assert_allclose(got, wanted, strict=True)
    if wanted.ndim:
        opt_einsum.contract(subscripts, *operands, backend="einsmith", out=(out := 0 * wanted))
        np.testing.assert_allclose(out, wanted)


def test_tensordot_and_transpose_are_numpy_s():
    a, b = arrays((2, 3, 3), (3, 3, 2))
    for axes in (2, 0, (0, -1), ([1, 2], [1, 0])):
        np.testing.assert_allclose(es.tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)
    for axes in (None, (-1, 0, 1)):
        np.testing.assert_array_equal(es.transpose(a, axes), np.transpose(a, axes), strict=True)
    for axes in (3, 4, -1, "x", (0, 0), ([1, 1], [0, 1]), ([1], [0, 1]), (0, 1, 2)):
        with pytest.raises(es.Error):
            es.tensordot(a, b, axes)
    with pytest.raises(es.ShapeError, match="each of the 3 dimensions"):
        es.transpose(a, (0, 1))


def test_optimize_is_numpy_s():
    operands = arrays(*SHAPES)
    path = np.einsum_path(CHAIN, *operands)[0]
    for optimize in (True, False, "greedy", "optimal", ("greedy", 1000), path, path[1:]):
        got = es.einsum(CHAIN, *operands, optimize=optimize)
        np.testing.assert_allclose(got, np.einsum(CHAIN, *operands))
    for optimize in ("best", 3, [(0, 1)], [(0, 0), (0, 1)], [(0, 3), (0, 1)], ["einsum_path", 1]):
        with pytest.raises(es.ProgramError, match=r"path|optimize"):
            es.einsum(CHAIN, *operands, optimize=optimize)


def test_a_path_is_followed_and_kept_in_a_traced_graph():
    path = ((1, 2), (0, 1))
    assert einsum_program(CHAIN, SHAPES, path=path).startswith("t0[l, j] +=! x1[j, k] * x2[k, l]")
    assert "\n" not in einsum_program(CHAIN, SHAPES, path=((0, 1, 2),))
    assert read_recipe(einsum_recipe(CHAIN, None, False, path)).path == path


def test_a_notebook_shows_text_with_its_lines_and_runs_none_of_it():
    op, x = es.op("y[I] = x[I] < 1  # <script>"), np.ones(8, np.float32)
    report = op.tune(x, trials=1, in_process=True)
    for shown in (op.explain(x), op.source(x), report):
        inside = shown._repr_html_().partition(">")[2].removesuffix("</pre>")
        assert "<" not in inside and html.unescape(inside) == str(shown) == repr(shown)
        assert "\n" in inside and pickle.loads(pickle.dumps(shown)) == shown
    assert isinstance(op.source(x), str) and "<" in op.source(x)
