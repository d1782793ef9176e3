import itertools
import random

import numpy as np
import pytest

import einsmith as es
from einsmith.ir.expr import Sym
from einsmith.ir.walk import evaluate_size
from tests.language.typed import result, typed


def is_checked(program):
    return any(read.checked for each in program.statements for read in each.reads)


@pytest.mark.parametrize(
    "index",
    [
        *("I * 2 + 1", "-0 + I", "I + R", "I * 3 + R * 2", "I // 2", "(I + R) // 3 + 1", "I >> 1"),
        *("n - 1 - I", "I * I", "I // 2 + I % 2", "I // 4 * 4 + R", "n - 1 - I // 2", "I * w"),
        *("max(I - 2, 0)", "I + R % 2", "I - R + 2", "abs(I - 3)"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_an_extent_is_the_largest_that_stays_in_bounds(index, symbolic):
    text = index.replace("n", "x.shape[0]").replace("w", "k.shape[0]")
    for n in (7, 8, 13):
        reads = [
            [eval(index, {"I": i, "R": r, "n": n, "w": 3}) for r in range(3)] for i in range(99)
        ]
        wanted = next(i for i, row in enumerate(reads) if not all(0 <= at < n for at in row))
        sizes = (Sym("n", n), Sym("w", 3)) if symbolic else (n, 3)
        program = typed(f"y[I] +=! x[{text}] * k[R]", x=sizes[:1], k=sizes[1:])
        assert evaluate_size(program.outputs[0].shape[0]) == wanted
        assert all(evaluate_size(each) for each in program.assumptions)
        assert symbolic or not is_checked(program)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("y[I] = x[I] where I in 4", (4,)),
        ("y[I] = x[I + 1] - x[I + 3]", (7,)),
        ("y[I] = x[I + 1] + x[I + 5].pad(0) + x[I + 7].when(I < 2, 0)", (9,)),
        ("y[I] = x[I + 1] > 0 and x[I + 2] > 0", (8,)),
        ("y[I] = x[I + 20]", (0,)),
        ("y[I] = 1 where I in x.shape[-1] - 12", (0,)),
        ("y[I, J] = x[I] where J in I.val() * 2", (10, 20)),
        ("y[I, J] = x[I * 4] + x[I + J]", (3, 8)),
        ("y[I] = x[I - 1] where I in range(1, 11)", (11,)),
        ("y[I, 0, I] = x[I]", (10, 1, 10)),
        ("y[I] +=! x[I + R + 1] where R in range(-1, 2)", (8,)),
    ],
)
def test_shapes(text, shape):
    assert typed(text, x=(10,)).outputs[0].shape == shape


@pytest.mark.parametrize(
    "text",
    [
        *("y[I] = 1", "y[I] = x[I + 1].pad(0)", "y[I] = x[I % 3]", "y[I, J] = x[I + J]"),
        *("y[I] = x[I + 1].when(I < 3, 0)", "y[I] = x[I.val() - 1 - I]", "y[I] = x[I - I]"),
        "y[I, J] = 1 where I in J.val(), J in I.val()",
    ],
)
def test_an_unbounded_axis_suggests_where(text):
    with pytest.raises(es.ProgramError, match="where"):
        typed(text, x=(10,))


@pytest.mark.parametrize("read", ["b[I]", "b[I].pad(0)", "b[I].when(I < 3, 0)"])
def test_lone_uses_must_agree(read):
    with pytest.raises(es.ShapeError, match="`I` has extent 4 in dimension 0 of `a`, but 3"):
        typed(f"y[I] = a[I] + {read}", a=(4,), b=(3,))


@pytest.mark.parametrize(
    ("text", "reach"),
    [
        ("y[I] = x[I] + x[I + 1]", "from 1 to 10"),
        ("y[I] = x[I - 1] + x[I + 1]", "from -1 to 7"),
        ("y[I] = x[I] + x[-1]", "at -1"),
        ("y[I] = x[I] where I in 10 ** 12", "from 0 to 999999999999"),
        ("y[I] = x[I] + x[I + 2].when(I < 9, 0)", "from 2 to 10"),
        ("y[I] = x[I] if I > 3 else x[I - 3]", "from -3 to 0"),
        ("y[I] = x[x[I].cast('int64') % 3 + 10]", "from 10 to 12"),
        ("x[I + 1] =. 1 where I in 10", "from 1 to 10"),
    ],
)
def test_provably_out_of_bounds(text, reach):
    with pytest.raises(es.ShapeError, match=f"`x` is .* dimension 0 has size 10, .* {reach}\n"):
        typed(text, x=(10,))


@pytest.mark.parametrize(
    ("value", "checked"),
    [
        ("x[ids[I]]", True),
        ("x[I + k]", True),
        ("x[I + 99].when(ids[I] > 0, 0)", True),
        ("x[ids[I]].when(ids[I] < 10, 0)", True),
        ("x[ids[I]].when(0 <= ids[I] < 10, 0)", False),
        ("0 if ids[I] < 0 or ids[I] >= x.shape[0] else x[ids[I]]", False),
        ("x[ids[I] % 10] + x[clamp(ids[I], 0, 9)] + x[ids[I] & 7]", False),
        ("x[ids[I]].pad(0)", False),
        ("x[I] if I < 10 else x[I - 10]", False),
        ("I > 10 and x[I - 11] > 0", False),
        ("x[I // 2].when(I != 20, 0) + x[I - 10 if I >= 10 else I]", False),
        ("x[(I - 1) // 2].when([I % 2 == 1], 0)", False),
    ],
)
def test_what_is_left_to_run_time(value, checked):
    program = typed(f"y[I] = {value} where I in 20", x=(10,), ids=("int32", 20), k=1)
    assert is_checked(program) == checked


def random_index(chance, depth=2):
    if depth == 0:
        return chance.choice(["I", "J", "I", "J", "2", "5"])
    form = chance.choice(
        ["{} + {}", "{} - {}", "{} * 2", "{} // 2", "{} % 3", "min({}, {})", "{} * {}", "{} - 1"]
    )
    return "(" + form.format(*(random_index(chance, chance.randrange(depth)) for _ in "ab")) + ")"


def test_proofs_agree_with_trying_every_point():
    chance, outcomes = random.Random(1), set()
    for _ in range(120):
        index = random_index(chance)
        relations = chance.choices(["<", ">=", "==", "!="], k=2)
        tests = [f"{random_index(chance)} {each} {random_index(chance)}" for each in relations]
        guard = f" {chance.choice(['and', 'or'])} ".join(tests)
        text = f"y[I, J] = x[{index}].when({guard}, 0) where I in a.shape[0], J in a.shape[1]"

        def is_inside(n, rows, columns, index=index, guard=guard):
            points = ({"I": i, "J": j} for i in range(rows) for j in range(columns))
            return all(0 <= eval(index, at) < n for at in points if eval(guard, at))

        outcomes.add(is_inside(6, 5, 4))
        if not is_inside(6, 5, 4):
            with pytest.raises(es.ShapeError):
                typed(text, x=(6,), a=(5, 4))
            continue
        assert not is_checked(typed(text, x=(6,), a=(5, 4))), text
        program = typed(text, x=(Sym("n", 6),), a=(Sym("r", 5), Sym("c", 4)))
        for sizes in itertools.product((1, 6, 11), (0, 3, 9), (2, 7)):
            values = dict(zip("nrc", sizes, strict=True))
            if all(evaluate_size(each, values) for each in program.assumptions):
                assert is_checked(program) or is_inside(*sizes), (text, sizes)
    assert outcomes == {False, True}


def test_symbolic_sizes_assume_no_more_than_they_must():
    n, r = Sym("n", 20), Sym("r", 3)
    window = typed("y[P] +=! x[P * 2 + R] * w[R]", x=(n,), w=(r,))
    assert not window.assumptions and not is_checked(window)
    for size, wanted in ((9, 3), (4, 1), (1, 0)):
        assert evaluate_size(window.outputs[0].shape[0], {"n": size, "r": 4}) == wanted
    (enough,) = typed("y[I] = x[I + 2] where I in 8", x=(n,)).assumptions
    assert [evaluate_size(enough, {"n": size}) for size in (9, 10)] == [0, 1]
    (equal,) = typed("y[I] = a[I] + b[I]", a=(n,), b=(20,)).assumptions
    assert [evaluate_size(equal, {"n": size}) for size in (19, 20, 21)] == [0, 1, 0]


@pytest.mark.parametrize("extent", ["2 ** n", "n ** 5", "1 << n", "99 >> n", "9 + ~n"])
def test_powers_and_shifts_of_a_symbolic_size(extent):
    text = f"y[I] = 1 where I in {extent.replace('n', 'x.shape[0]')}"
    (size,) = typed(text, x=(Sym("n", 3),)).outputs[0].shape
    for n in (0, 3, 6):
        assert evaluate_size(size, {"n": n}) == eval(extent, {"n": n})


def test_one_kernel_serves_every_power_of_a_size():
    op = es.op("y[I] +=! x[K] * (I >> K & 1) where I in 2 ** x.shape[0]", dynamic=True)
    for n in (3, 5):
        assert op(2 ** np.arange(n)).tolist() == list(range(2**n))


def test_extents_through_floats():
    scaled = typed("y[I] = 1 where I in (x.shape[0] * 1.5).cast('int64')", x=(Sym("n", 9),))
    assert scaled.outputs[0].shape == (13,) and len(scaled.assumptions) == 1
    resized = "y[I] = x[(I * 0.75).cast('int64')]"
    assert typed(resized, x=(9,)).outputs[0].shape == (12,)
    with pytest.raises(es.ProgramError, match="where"):
        typed(resized, x=(10**7,))


def test_scalars_may_decide_extents():
    x = np.arange(6.0)
    assert result("y[I] = x[I * step + start]", x=x, step=2, start=1).tolist() == [1, 3, 5]
    assert result("y[] +=! x[K] where K in range(n, 0, -2)", x=x, n=5) == 9


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("y[I] = x[I]", {"x": (2, 2)}, r"its shape is \(2, 2\)"),
        ("y[I] = 1 where I in x.shape[1]", {"x": (2,)}, "no dimension 1"),
        ("y[] argmax=! x[I]", {"x": (0,)}, "empty"),
        ("y[I] = x[I]", {"x": (2,), "given": {"y": (3,)}}, r"`out` is float32 of shape \(3,\)"),
        ("y[I] = x[I]", {"x": (2,), "given": {"y": ("int8", 2)}}, "`out` is int8"),
        ("y[I] = 1 where I in range(-1, 2)", {}, "cannot start"),
    ],
)
def test_arguments_that_do_not_fit(text, arguments, words):
    with pytest.raises(es.ShapeError, match=words):
        typed(text, **arguments)
