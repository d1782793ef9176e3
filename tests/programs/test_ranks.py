"""`top=!` and `argtop=!`, against Python's stable sort."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.ops import distance_bounds, fused_selection
from einsmith.reference.sampling import expect, sample
from tests.ops.test_selection import hard_rows, stable_order
from tests.programs.case import Case
from tests.programs.ranks import RankWriter
from tests.programs.test_random import on

random = np.random.default_rng(0)

DIFFERENCES = "d[I, J] +=! (q[I, D] - x[J, D]) ** 2"
PRODUCTS = """
    p[I, J] +=! q[I, D] * x[J, D]
    n[J] +=! x[J, D] ** 2
    m[I] +=! q[I, D] ** 2
    d[I, J] = m[I] + n[J] - 2 * p[I, J]
"""


def both(score, count, before=""):
    return f"""{before}
        v[I, R] top=! {score} where R in {count}
        at[I, R] argtop=! {score} where R in {count}"""


def check(results, scores, count):
    values, places = results
    wanted = np.array([stable_order(row, descending=True)[:count] for row in scores], np.int64)
    np.testing.assert_array_equal(places, wanted, strict=True)
    chosen = np.take_along_axis(scores, wanted, 1)
    np.testing.assert_array_equal(values.astype(np.float64), chosen.astype(np.float64))


def run(target, text, *arrays, **options):
    return target.get(target.op(text, outputs=["v", "at"], **options)(*map(target.put, arrays)))


def grid(*shape, span=9):
    """Small integers, whose distances are exact and often equal."""
    return random.integers(-span, span + 1, shape).astype(np.float32)


def distances(q, x):
    with np.errstate(all="ignore"):
        return np.stack([np.square(each - x).sum(-1) for each in q])


def stored_bytes(explanation):
    return [int(n.replace(",", "")) for n in re.findall(r"\], ([\d,]+) bytes\)", explanation)]


@pytest.fixture
def always_fused(monkeypatch):
    """Small scores take the ways of large ones."""
    monkeypatch.setattr(fused_selection, "_MOST_STORED", 0)
    monkeypatch.setattr(distance_bounds, "_LEAST_TERMS", 0)


@pytest.mark.sampled(5)
@pytest.mark.every_target
@pytest.mark.parametrize("length, count", [(70, 1), (333, 10), (100, 100)])
def test_hard_rows_come_in_the_stable_order(target, length, count):
    s = hard_rows(np.float32, length)
    check(run(target, both("s[I, J]", count), s), s, count)


@pytest.mark.sampled(3)
@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("length, count", [(20_001, 1000), (9001, 9001), (2500, 2500)])
def test_many_are_taken_from_long_rows(target, length, count):
    s = hard_rows(np.float32, length)
    check(run(target, both("s[I, J]", count), s), s, count)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "dtype",
    [
        *(np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2),
        *(np.int64, np.uint64, np.uint32, np.int16, np.uint8, np.int8),
    ],
)
def test_each_type_keeps_its_order(dtype):
    s = hard_rows(dtype, 130)
    values, places = es.op(both("s[I, J]", 9), outputs=["v", "at"])(s)
    assert values.dtype == s.dtype
    check((values, places), s, 9)


def test_the_results_may_lie_along_any_dimension_of_any_layout():
    s, out = grid(6, 80, 3)[::-2], np.zeros((4, 3, 6), np.float32)[:, :, ::2]
    es.op("v[R, K, I] top=! s[I, J, K] where R in 4")(s, out=out)
    np.testing.assert_array_equal(out, np.sort(s, 1)[:, :-5:-1].transpose(1, 2, 0))


def test_ranges_number_the_places_and_skip_results():
    s, out = random.normal(size=(3, 40)).astype(np.float32), np.full((3, 4), -1)
    es.op("at[I, R] argtop=! s[I, J] where J in range(5, 40, 3), R in range(1, 4)")(s, out=out)
    np.testing.assert_array_equal(out[:, 1:], np.argsort(-s[:, 5::3])[:, 1:4] * 3 + 5)
    assert (out[:, 0] == -1).all()


def test_a_scalar_argument_may_give_the_count():
    op = pickle.loads(pickle.dumps(es.op(both("s[I, J]", "k"), outputs=["v", "at"])))
    s = grid(5, 50)
    for count in (3, 7, 1, 50):
        check(op(s, count), s, count)
    with pytest.raises(es.ShapeError, match="cannot take the 51 greatest along `J`"):
        op(s, 51)


def test_one_build_serves_rows_of_any_length():
    op = es.op(both("s[I, J]", 10), outputs=["v", "at"], dynamic=True)
    variants = set()
    for length in (301, 11, 1999):
        s = grid(3, length)
        check(op(s), s, 10)
        variants.add(op._variant(s))
    assert len(variants) == 1
    assert op._variant(np.zeros((3, 1 << 20), np.float32)) not in variants
    with pytest.raises(es.ShapeError, match="whose extent is 9"):
        op(grid(3, 9))


@pytest.mark.sampled(8)
@pytest.mark.every_target
@pytest.mark.parametrize("form, depth", [(DIFFERENCES, 3), (PRODUCTS, 16)], ids=["near", "product"])
def test_neighbours_that_tie_come_in_order(target, always_fused, form, depth):
    q, x = grid(33, depth, span=2), grid(1001, depth, span=2)
    check(run(target, both("-d[I, J]", 5, form), q, x), -distances(q, x), 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_bounds_from_a_product_never_lose_a_neighbour(target, always_fused):
    score = "(-d[I, J]).when(I != J, -inf)"
    op = target.op(both(score, 4, DIFFERENCES), outputs=["v", "at"], dynamic=False)
    q, x = grid(130, 16, span=200), grid(1501, 16, span=200)
    assert "v bound" in op.explain(target.put(q), target.put(x))
    # The product loses all digits of the distances within a cluster that is far from the first.
    far, lost = np.where(np.arange(1501)[:, None] > 0, x + 2.0**23, x), x.copy()
    lost[[7, 900], 3] = np.nan, np.inf
    half = np.where(np.arange(130)[:, None] < 70, q, q + 2.0**23)
    cases = [(q, x), (q + 2.0**23, far), (half, np.where(x[:, :1] > 0, far, x)), (q * 0, x * 0)]
    cases += [(q, lost), (q * 2.0**52, x * 2.0**52), (q * 2.0**-70, x * 2.0**-70)]
    for queries, points in cases:
        queries, points = queries.astype(np.float32), points.astype(np.float32)
        scores = -distances(queries, points)
        np.fill_diagonal(scores, -np.inf)
        check(target.get(op(target.put(queries), target.put(points))), scores, 4)


@pytest.mark.slow
def test_neighbours_are_found_among_any_number_of_points(always_fused):
    op = es.op(both("-d[I, J]", 3, DIFFERENCES), outputs=["v", "at"], dynamic=True)
    for rows, length in ((35, 1001), (2, 3), (35, 2050)):
        q, x = grid(rows, 3), grid(length, 3)
        check(op(q, x), -distances(q, x), 3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name, form, depth",
    [("cpu", DIFFERENCES, 64), ("cuda:sm_90", PRODUCTS, 128), ("cuda:sm_80", DIFFERENCES, 3)],
    ids=["cpu", "hopper", "ampere"],
)
def test_a_search_stores_no_distances(name, form, depth):
    text = f"{form}; at[I, R] argtop=! -d[I, J] where R in 10; y[I, R] = sqrt(d[I, at[I, R]])"
    specs = es.Spec("float32", (4096, depth)), es.Spec("float32", (100_000, depth))
    stored = stored_bytes(es.op(text, target=name).explain(*specs))
    assert 0 < sum(stored) < 4096 * 100_000 * 4 / 8


@pytest.mark.slow
def test_scores_read_at_their_places_are_those_that_were_ranked(always_fused):
    text = both("-d[I, J]", 6, PRODUCTS) + "; y[I, R] = d[I, at[I, R + 1]]"
    q, x = (random.normal(size=(rows, 20)).astype(np.float32) for rows in (40, 2000))
    values, taken = es.op(text, outputs=["v", "y"])(q, x)
    np.testing.assert_array_equal(taken, -values[:, 1:])
    np.testing.assert_allclose(-values, np.sort(distances(q, x))[:, :6], rtol=1e-4)


@pytest.mark.slow
def test_another_reader_sees_the_same_scores(always_fused):
    text = """
        s[I, J] +=! q[I, D] * x[J, D]
        v[I, R] top=! s[I, J] where R in 5
        kept[I] +=! s[I, J] >= v[I, 4]"""
    q, x = (random.normal(size=(rows, 40)).astype(np.float32) for rows in (40, 2000))
    np.testing.assert_array_equal(es.op(text)(q, x), 5)


def test_values_and_places_share_one_selection():
    s, alone = es.Spec("float32", (8, 5000)), "at[I, R] argtop=! s[I, J] where R in 10"
    texts = alone, f"v[R, A] top=! s[A, B] where R in 4; {alone}"
    ops = (es.op(text, outputs=re.findall(r"(\w+)\[[\w, ]+\] \w+=!", text)) for text in texts)
    first, second = (op.explain(s).count("sort ->") for op in ops)
    assert first == second > 0


def test_a_scatter_between_two_rankings_counts():
    text = "a[R] top=! s[J] where R in 2; s[0] =. 99; b[R] top=! s[J] where R in 2"
    before, after = es.op(text, outputs=["a", "b"])(np.arange(9, dtype=np.float32))
    assert before.tolist() == [8, 7] and after.tolist() == [99, 8]


@pytest.mark.sampled(2)
def test_each_range_from_data_has_its_own_greatest(target):
    s = np.array([3, np.nan, 3, 7, 5, -np.inf, 2, 2, 2, 2, 9], np.float32)
    text = both("s[J]", "3, J in range(ptr[I], ptr[I + 1])")
    values, places = run(target, text, s, np.array([0, 4, 6, 6, 11]))
    assert places.tolist() == [[1, 3, 0], [4, 5, -1], [-1, -1, -1], [10, 6, 7]]
    np.testing.assert_array_equal(values, np.where(places < 0, -np.inf, s[places]))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "target", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("term, depth", [("({}) ** 2", 40), ("abs({})", 11)])
def test_a_register_tile_takes_distances(target, term, depth):
    q, x = grid(70, depth), grid(300, depth)
    text = f"d[I, J] +=! {term.format('q[I, D] - x[J, D]')}; y[I] <=! d[I, J]"
    op, gaps = target.op(text, providers="native"), np.abs(q[:, None] - x)
    assert "simt_fma" in op.explain(target.put(q), target.put(x))
    wanted = (gaps if "abs" in term else gaps**2).sum(-1).min(1)
    np.testing.assert_array_equal(target.call(op, q, x), wanted)


def test_a_recurrence_may_keep_a_beam():
    text = "beam[T, R] top=! beam[T - 1, J // 5].pad(0) + gain[T, J] where R in 3"
    gain, beam = grid(4, 15), np.zeros(3, np.float32)
    for step, found in zip(gain, es.op(text)(gain), strict=True):
        beam = np.sort(beam.repeat(5) + step)[:-4:-1]
        np.testing.assert_array_equal(found, beam)


@pytest.mark.parametrize(
    "text, message",
    [
        ("v[I] top=! s[I, J]", "needs an axis on the left to count its results"),
        ("v[I, R] top=! s[I, J] * R where R in 2", "needs an axis on the left"),
        ("v[I, R] argtop=! s[J] where I in 2, R in 2", "either `I` or `R` could count"),
        ("v[R] top=! s[I, J] where R in 2", "folds exactly one axis, not 2"),
        ("v[I, J, R] argtop=! s[I, J] where R in 2", "folds exactly one axis, not 0"),
        ("v[I, R] top=! s[I, J]", "the axis `R` has no extent"),
        ("v[I, R] top=! s[I, J] where R in range(I)", "the count of `top=!` cannot vary"),
        ("v[I, R] top= s[I, J] where R in 2", "Did you mean `top=!`"),
        ("v[I, R] topk=! s[I, J] where R in 2", "Did you mean `top=!`"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(es.ProgramError, match=re.escape(message)):
        es.op(text)(grid(3, 4))


def test_the_reference_lets_only_near_ties_change_places():
    a = np.array([[1, 5, 1 + 2e-7, 9, 3]], np.float32)
    case = Case(both("exp(a[I, J])", 5), ["v", "at"], {"a": a}, {}, {})
    found = expect(case.program(), case.arguments)
    assert found["at"].value.tolist() == [[3, 1, 4, 2, 0]]
    assert found["at"].error.tolist() == [[0, 0, 0, 2, 2]]
    assert (found["v"].error < 1e-5 * found["v"].value).all()
    assert sample(case.program(), case.arguments, "at", np.array([[0, 2]])).value == [4]


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(6))
def test_a_random_top_k_agrees_with_the_reference(target, seed):
    on(target, seed, writer=RankWriter, schedules=0)
