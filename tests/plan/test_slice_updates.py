"""An intermediate with one slice overwritten is a pointwise choice."""

import numpy as np
import pytest

import einsmith as es
from tests.plan.plans import compiler_for, launches, normal

ROLL = "t[I, J] = x[(I + 1) % 6, J] where I in 6; t[at[0], J] =. v[J]; y[I, J] = t[I, J] * 2"


@pytest.mark.parametrize("place", [0, 5])
def test_it_is_one_launch(target, place):
    arrays = normal(0, x=(6, 9), v=(9,)) | {"at": np.array([place])}
    expected = np.roll(arrays["x"], -1, 0)
    expected[place] = arrays["v"]
    np.testing.assert_array_equal(target.call(target.op(ROLL), **arrays), expected * 2)
    assert len(launches(compiler_for(ROLL, **arrays))) == 1


def test_a_place_out_of_range_is_still_an_error():
    with pytest.raises(IndexError, match="dimension 0 of 't'"):
        es.op(ROLL)(**normal(0, x=(6, 9), v=(9,)), at=np.array([6]))


@pytest.mark.parametrize(
    ("update", "change"),
    [
        ("t[2, J] =. v[J] where J in 4", lambda t, v: t.__setitem__((2, slice(4)), v[:4])),
        ("t[J, J] =. v[J]", lambda t, v: np.fill_diagonal(t, v)),
        ("t[J, I] =. v[I] where J in 5", lambda t, v: np.copyto(t, v)),
        ("t[1, J] =. t[0, J]", lambda t, v: np.copyto(t[1], t[0])),
        ("t[1, J] +=. v[J]", lambda t, v: np.add(t[1], v, out=t[1])),
    ],
)
def test_other_updates_keep_their_meaning(update, change):
    arrays = normal(1, x=(5, 5), v=(5,))
    text = f"t[I, J] = x[I, J] + v[0]; old[I] +=! t[I, J]; {update}"
    expected = arrays["x"] + arrays["v"][0]
    sums = expected.sum(1)
    change(expected, arrays["v"])
    t, old = es.op(text, outputs=["t", "old"])(**arrays)
    (alone,) = es.op(text.replace("old[I] +=! t[I, J]; ", ""), outputs=["t"])(**arrays)
    np.testing.assert_allclose(old, sums, rtol=1e-5)
    np.testing.assert_array_equal([t, alone], [expected, expected])


def test_checked_kernels_that_share_a_launch_keep_their_messages(target):
    text = "y[I] = a[ids[I]]; z[J, K] = b[others[J], K]"
    arrays = normal(2, a=(4,), b=(7, 3)) | {"ids": np.array([0, 3]), "others": np.array([1, 7, 2])}
    assert len(launches(compiler_for(text, outputs=["y", "z"], **arrays))) == 1
    with pytest.raises(IndexError, match="of 'b'"):
        target.call(target.op(text, outputs=["y", "z"]), **arrays)
        es.synchronize()
