"""An array from a file takes another type only where no value leaves that type's range."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.cli.files import read_array


@pytest.fixture
def read(tmp_path):
    def saved_and_read(values, dtype):
        np.save(path := tmp_path / "x.npy", values)
        return read_array(str(path), "x", dtype)

    return saved_and_read


@pytest.mark.parametrize(
    ("values", "dtype", "shown"),
    [
        ([1, 300], "int8", "300"),
        (-1, "uint64", "-1"),
        ([2**31], "int32", "2147483648"),
        ([2.0**63], "int64", "9.2"),
        ([1, np.nan], "int32", "nan"),
        ([np.inf, 7e4], "float16", "70000"),
        (1000.0, "float8_e4m3fn", "1000"),
    ],
)
def test_a_value_that_would_wrap_or_overflow_is_refused(read, values, dtype, shown):
    with pytest.raises(es.Error, match=rf"x\.npy holds {shown}.*does not fit in {dtype}"):
        read(values, dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-128.9, 127.9], "int8", [-128, 127]),
        ([-(2**63), 2**63 - 1], "int64", [-(2**63), 2**63 - 1]),
        ([np.inf, np.nan, 257], "bfloat16", [np.inf, np.nan, 256]),
        ([0, 5], "bool", [False, True]),
        ([], "int8", []),
    ],
)
def test_other_values_round_or_truncate(read, values, dtype, expected):
    array = read(values, dtype)
    assert array.dtype.name == dtype
    assert_array_equal(array.tolist(), expected)
