import itertools

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.ir.dtypes import DTYPES
from tests.language.typed import result, typed


def type_of(statement, **dtypes):
    arguments = {n: (d, 2) if isinstance(d, str) else d for n, d in dtypes.items()}
    return typed(statement, **arguments).outputs[0].dtype.label


def test_promotion_is_pytorchs_for_every_pair():
    for left, right in itertools.product(DTYPES, repeat=2):
        try:
            wanted = torch.promote_types(getattr(torch, left), getattr(torch, right))
        except RuntimeError:
            with pytest.raises(es.ProgramError, match=r"\.cast"):
                type_of("y[I] = a[I] * b[I]", a=left, b=right)
        else:
            assert f"torch.{type_of('y[I] = a[I] * b[I]', a=left, b=right)}" == str(wanted)


@pytest.mark.parametrize("scalar", [True, 3, 0.5])
def test_weak_values_promote_as_pythons_numbers_do(scalar):
    for label in (name for name in DTYPES if "float8" not in name):
        try:
            wanted = str(torch.result_type(torch.ones(1, dtype=getattr(torch, label)), scalar))
        except RuntimeError:
            wanted = f"torch.{label}"
        assert f"torch.{type_of(f'y[I] = x[I] * {scalar}', x=label)}" == wanted
        assert f"torch.{type_of('y[I] = s * x[I]', x=label, s=scalar)}" == wanted


@pytest.mark.parametrize(
    ("statement", "dtype", "wanted"),
    [
        ("y[I] = x[I] + I * I.val() - x.shape[0]", "int8", "int8"),
        ("y[I] = x[I] * exp(I / 3) * (1.5 if x[I] > 0 else 2)", "float16", "float16"),
        ("y[I] = x[I] * 2", "float8_e5m2", "float8_e5m2"),
        ("y[I] = x[I] * const(2, 'float32')", "float16", "float32"),
        ("y[I] = x[I] / x[I]", "int64", "float32"),
        ("y[I] = sqrt(x[I])", "uint8", "float32"),
        ("y[I] = floor(x[I])", "int16", "int16"),
        ("y[I] = x[I] > 1 and x[I]", "float64", "bool"),
        ("y[I] = I where I in x.shape[0]", "int8", "int64"),
        ("y[I] = I / 2 where I in x.shape[0]", "float64", "float32"),
        ("y[I] = I.cast(x.dtype) where I in 3", "bfloat16", "bfloat16"),
        ("y[] +=! x[I]", "bool", "int64"),
        ("y[] +=! x[I]", "int8", "int64"),
        ("y[] +=! x[I]", "uint16", "int64"),
        ("y[] +=! x[I]", "int32", "int64"),
        ("y[] +=! x[I]", "float8_e4m3fn", "float32"),
        ("y[] +=! x[I]", "bfloat16", "bfloat16"),
        ("y[] *=! x[I]", "int8", "int64"),
        ("y[] >=! x[I]", "float8_e4m3fn", "float8_e4m3fn"),
        ("y[] |=! x[I]", "float32", "bool"),
        ("y[] argmin=! x[I]", "bool", "int64"),
    ],
)
def test_result_types(statement, dtype, wanted):
    assert type_of(statement, x=dtype) == wanted


def test_rank_does_not_weaken_a_tensor():
    assert type_of("y[I] = x[I] * s[]", x="float16", s=("float64",)) == "float64"


@pytest.mark.parametrize(
    ("statement", "dtype"),
    [
        ("y[I] = x[I] & 1", "float32"),
        ("y[I] = x[I] - x[I]", "bool"),
        ("y[I] = x[I] << x[I]", "bool"),
        ("y[I] = x[x[I]]", "float32"),
        ("y[I] = x[I / 2]", "int32"),
        ("y[I] = x[I] where I in 1.5", "int32"),
        ("x[I] +=. 0.5", "int32"),
        ("y[I] = x[I] * 10 ** 30", "float32"),
    ],
)
def test_operands_that_are_refused(statement, dtype):
    with pytest.raises(es.ProgramError, match=r"\^"):
        type_of(statement, x=dtype)


def test_weak_floats_keep_float64s_digits():
    x = np.ones(3)
    got = result("y[I] = x[I] * (1 / 3 + sqrt(2) * s + I / 7)", x=x, s=0.1)
    np.testing.assert_allclose(got, 1 / 3 + 2**0.5 * 0.1 + np.arange(3) / 7, rtol=1e-15)


def test_a_sum_multiplies_in_its_own_type():
    a = np.int8([100, -128, 77])
    assert result("y[] +=! a[I] * a[I].pad(0) * 300", a=a) == 300 * (a.astype(int) ** 2).sum()
    assert result("y[] +=! (a[I] * a[I]).cast('int8')", a=a) == (a * a).sum()


def test_comparisons_with_weak_values():
    assert result("y[I] = x[I] < 300 and x[I] != -1", x=np.uint8([255, 50])).all()
    assert result("y[I] = x[I] == 0.1", x=np.float16([0.1])).all()
    assert result("y[I] = x[I] == 18446744073709551615", x=np.uint64([2**64 - 1])).all()


@pytest.mark.parametrize("test", ["x < {}", "x >= {}", "{} > x", "x == {}", "{} != x"])
def test_a_literal_above_int64_keeps_its_value_in_a_comparison(test):
    values, test = [-(2**63), -1, 2**63 - 1], test.format(2**64 - 1)
    got = result(f"y[I] = {test.replace('x', 'x[I]')}", x=np.array(values))
    assert got.tolist() == [eval(test, {"x": x}) for x in values]


def test_the_absolute_value_of_a_narrow_constant():
    got = result("y[] = abs(const(-3, 'int8'))")
    assert (got, got.dtype) == (3, np.int8)
