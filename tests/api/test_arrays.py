import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.backends.cpu.driver import CpuDriver
from einsmith.kernel_cache import context

DOUBLE = "y[I, J] = x[I, J] * 2"
SHIFT = "y[I] = x[I + 1].pad(0) + x[I - 1].pad(0) where I in x.shape[0]"


def shifted(array, offset):
    """A copy that starts `offset` bytes past an aligned address."""
    raw = np.zeros(array.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 16 + offset
    view = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def read_only(array):
    array.flags.writeable = False
    return array


WRITABLE = {
    "transposed": lambda x: x.T.copy().T,
    "sliced": lambda x: np.tile(x, (2, 3))[::2, 1::3],
    "reversed": lambda x: x[::-1, ::-1],
    "aligned to 4": lambda x: shifted(x, 4),
    "unaligned": lambda x: shifted(x, 1),
    "odd strides": field_of_records,
    "byte-swapped": lambda x: x.astype(">f4"),
    "empty": lambda x: x[:0],
}
READABLE = {
    **WRITABLE,
    "read-only": read_only,
    "broadcast": lambda x: np.broadcast_to(x[0], (6, 8)),
}


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Distant(CpuDriver):
    """A device whose memory is not the host's."""

    uses_host_memory = False


@pytest.fixture(params=["direct", "copied"])
def route(request, monkeypatch):
    if request.param == "copied":
        driver = Distant()
        monkeypatch.setattr(context, "driver_for", lambda *_: driver)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.usefixtures("route")
def test_any_numpy_layout_can_be_read_and_written(random):
    op = es.op(DOUBLE)
    for name, layout in [*READABLE.items(), *READABLE.items()]:
        x = layout(random(6, 8))
        assert_array_equal(op(x), x * 2, name)
    for name, layout in WRITABLE.items():
        out = layout(random(6, 8))
        x = random(*out.shape)
        assert op(x, out=out) is out
        assert_array_equal(out, x * 2, name)


@pytest.mark.parametrize("name", ["transposed", "sliced", "reversed", "broadcast", "aligned to 4"])
def test_numpy_arrays_reach_any_target(target, random, name):
    x = READABLE[name](random(6, 8))
    assert_array_equal(target.op(DOUBLE)(x), x * 2)


def test_zero_dimensional_and_empty_arrays(target):
    y = target.call("y[] = x[] + 1", np.array(2, np.int16))
    assert (y.shape, y.dtype, y) == ((), np.int16, 3)
    assert_array_equal(target.call("s[I] +=! x[I, J]", np.ones((3, 0), np.float32)), [0, 0, 0])
    assert target.call(DOUBLE, np.ones((0, 3), np.float32)).shape == (0, 3)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.uint16, bool])
def test_types_survive(random, dtype):
    x = np.abs(random(3, 5)).astype(dtype)
    y = es.op("y[J, I] = x[I, J]")(x)
    assert y.dtype == dtype and y.tobytes() == x.T.tobytes()


def test_differences_that_no_element_sees_share_a_kernel(random, builds):
    op, x = es.op(DOUBLE, dynamic=False), random(1, 8)
    for view in (x, as_strided(x, strides=(400, 4)), shifted(x, 16), shifted(x, 32)):
        assert_array_equal(op(view), x * 2)
    assert len(builds) == 1
    assert_array_equal(op(shifted(x, 8)), x * 2)
    assert [artifact.inputs[0].alignment for artifact in builds] == [16, 8]


def test_out_may_overlap_an_input(target, random):
    op, x = target.op(SHIFT), random(301)
    expected = np.pad(x[1:300], (0, 1)) + np.pad(x[:299], (1, 0))
    for start in (0, 1, 0):
        whole = target.put(x.copy())
        op(whole[:300], out=whole[start : start + 300])
        assert_array_equal(target.get(whole)[start : start + 300], expected)


def test_a_scatter_reads_the_values_from_before_it(target):
    x = target.put(np.arange(100, dtype=np.float32))
    target.op("dst[I + 1] +=. src[I]")(x, x[:99])
    assert_array_equal(target.get(x)[1:], np.arange(99) * 2 + 1)


@pytest.mark.usefixtures("route")
def test_outputs_may_interleave_but_not_collide(random):
    op, x = es.op("p[I] = x[I]; n[I] = -x[I]", outputs=["p", "n"]), random(4)
    both = np.zeros(8, np.float32)
    op(x, out=(both[::2], both[1::2]))
    assert_array_equal(both.reshape(4, 2).T, [x, -x])
    with pytest.raises(es.ShapeError, match="share memory"):
        op(x, out=(both[:4], both[2:6]))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda x: read_only(x), "read-only"),
        (lambda x: read_only(x.astype(">f4")), "read-only"),
        (lambda x: as_strided(x, strides=(0, 4)), "overlap"),
        (lambda x: as_strided(x, strides=(8, 4)), "overlap"),
    ],
)
def test_an_unwritable_out_is_refused(random, out, message):
    op, x = es.op(DOUBLE), random(3, 4)
    op(x, out=random(3, 4))
    with pytest.raises(es.ShapeError, match=message):
        op(x, out=out(random(3, 4)))


@pytest.mark.usefixtures("route")
def test_a_bad_index_in_numpy_arrays_raises_at_once(random):
    with pytest.raises(IndexError):
        es.op("y[I] = x[ids[I]]")(random(3), np.array([3]))
    es.synchronize()


def test_other_dlpack_arrays_are_accepted(random):
    x, y = random(3, 4), random(3, 4)
    assert_array_equal(es.op(DOUBLE)(Foreign(x)), x * 2)
    out = Foreign(y)
    assert es.op(DOUBLE)(x, out=out) is out
    assert_array_equal(y, x * 2)


def test_more_than_two_billion_elements():
    x = np.broadcast_to(np.arange(4096, dtype=np.int64), (2**19 + 1, 4096))
    assert es.op("s[] +=! x[I, J]")(x) == (2**19 + 1) * (4095 * 2048)


def test_offsets_beyond_32_bits():
    x = np.zeros(2**31 + 2**30 + 8, np.int8)  # its pages are never touched, but for four
    x[:: 2**30] = [1, 2, 3, 4]
    op = es.op("y[I] = x[I] * 2", dynamic=True)
    for step in (2**29, 2**30):
        assert_array_equal(op(x[::step]), x[::step] * 2)


@pytest.mark.usefixtures("route")
def test_tensors_give_tensors(torch):
    op, x = es.op(DOUBLE), torch.randn(6, 8).bfloat16()
    for view in (x, x, x[:, 1:], x[:1].expand(6, 8), x[:0], x.to(torch.int8)):
        y = op(view)
        assert type(y) is torch.Tensor and y.dtype == view.dtype and torch.equal(y, view * 2)
    out = torch.empty(8, 6, dtype=x.dtype).T
    assert op(x, out=out) is out and torch.equal(out, x * 2)


def test_a_warm_call_notices_every_change_of_tensor(torch):
    op, x = es.op("y[I] = a[I] + b[I]"), torch.randn(16)
    lazily_negated = torch.complex(x, x).conj().imag[:8]
    plain = torch.view_as_real(torch.complex(x, x))[:8, 1]
    for a in (x[:8], x[1:9], x[::2], plain, lazily_negated, plain, x[:8].double(), x[:8].numpy()):
        for _ in range(2):
            assert torch.equal(op(a, x[8:]), torch.as_tensor(a) + x[8:])
    assert torch.equal(op(x, x), x + x) and torch.equal(op(x, x), x + x)
    assert torch.equal(op(x, -x), x - x)


def test_parameters_and_inference_mode(torch):
    op, weight = es.op(DOUBLE), torch.nn.Parameter(torch.randn(3, 4))
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            y = op(weight, out=torch.empty(3, 4))
            assert not y.requires_grad and torch.equal(y, weight * 2)


def test_autograd_sees_a_write_in_place(torch):
    weight, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (weight * saved).sum()
    es.op(DOUBLE)(torch.ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_no_transform_silently_misses_a_warm_op(torch):
    op, x, forward_ad = es.op(DOUBLE), torch.randn(2, 2), torch.autograd.forward_ad
    op(x)
    assert torch.equal(torch.jit.trace(lambda value: op(value) + 1, x)(-x), 1 - 2 * x)
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(op(forward_ad.make_dual(x, -x))).tangent, -2 * x)
    assert torch.equal(torch.vmap(op)(x[None]), 2 * x[None])
    assert op(x.to("meta")).shape == (2, 2)


def test_tensors_that_no_kernel_can_read_are_named(torch):
    op, x = es.op(DOUBLE), torch.ones(2, 2)
    for bad, message in [(x.to_sparse(), "sparse"), (x.cfloat(), "complex64")]:
        with pytest.raises(es.ShapeError, match=message):
            op(bad)
    assert op.source(x.to("meta")) == op.source(x)
