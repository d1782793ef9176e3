import math
import random

import numpy as np
import pytest

import einsmith as es
from einsmith.language.einsum import einsum_program
from tests.language.typed import result, typed


def agrees_with_numpy(spec, shapes):
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in shapes]
    got = result(einsum_program(spec, shapes), **{f"x{at}": x for at, x in enumerate(arrays)})
    np.testing.assert_allclose(got, np.einsum(spec, *arrays, optimize=len(shapes) > 6), strict=True)


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ij", [(3, 2, 3)]),
        (" i , j -> j i ", [(2,), (3,)]),
        (",i->", [(), (3,)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,i->...", [(2, 3, 4), (2,)]),
        ("ij,ij->i", [(3, 1), (1, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        (",".join(chr(97 + k) + chr(98 + k) for k in range(12)), [(2, 2)] * 12),
    ],
)
def test_against_numpy(spec, shapes):
    agrees_with_numpy(spec, shapes)


def test_random_subscripts():
    chance = random.Random(0)
    for _ in range(100):
        sizes = {label: chance.randint(1, 4) for label in "abcde"}
        terms = [
            chance.choices("abcde", k=chance.randint(0, 3)) for _ in range(chance.randint(1, 5))
        ]
        used = sorted({label for term in terms for label in term})
        kept = chance.sample(used, chance.randint(0, len(used)))
        spec = ",".join(map("".join, terms)) + "->" + "".join(kept)
        agrees_with_numpy(spec, [tuple(sizes[label] for label in term) for term in terms])


def test_the_order_is_cheap():
    shapes = [(500, 500), (500, 500), (500, 500), (500,)]
    program = typed(
        einsum_program("ab,bc,cd,d", shapes), **{f"x{k}": s for k, s in enumerate(shapes)}
    )
    work = [math.prod(a.extent for a in (*each.axes, *each.reduced)) for each in program.statements]
    assert work == [500 * 500] * 3


@pytest.mark.parametrize(
    ("spec", "shapes", "kind"),
    [
        ("i1", [(2, 2)], es.ProgramError),
        ("i->j", [(2,)], es.ProgramError),
        ("i->ii", [(2,)], es.ProgramError),
        ("i->i->i", [(2,)], es.ProgramError),
        ("..i", [(2,)], es.ProgramError),
        ("i,i", [(2,)], es.ShapeError),
        ("ij", [(2,)], es.ShapeError),
        ("i,i", [(2,), (3,)], es.ShapeError),
        ("ii", [(1, 3)], es.ShapeError),
    ],
)
def test_mistakes(spec, shapes, kind):
    with pytest.raises(kind):
        einsum_program(spec, shapes)


def test_operands_have_a_stated_limit():
    with pytest.raises(es.ProgramError, match="at most 128 operands"):
        es.einsum(",".join("i" * 1000), *[np.ones(2)] * 1000)


@pytest.mark.parametrize(
    ("dtypes", "wanted"),
    [
        (["uint8"] * 3, "uint32"),
        (["uint16", "uint8", "uint32"], "uint32"),
        (["uint8", "uint8", "int8"], "int32"),
        (["uint8", "uint8", "float64"], "float64"),
        (["float8_e4m3fn"] * 3, "float32"),
    ],
)
def test_a_partial_sum_meets_an_operand_of_a_narrow_type(dtypes, wanted):
    rng = np.random.default_rng(1)
    exact = [rng.integers(0, 16, shape) for shape in [(40,), (40, 3), (3,)]]
    got = es.einsum("i,ij,j->", *map(np.ndarray.astype, exact, dtypes))
    assert got.dtype == wanted and got == np.einsum("i,ij,j->", *exact)
