"""Arrays that stay on a device."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.backends.registry import driver_for
from tests.needs import needing, require

random = np.random.default_rng(0)

DOUBLE = "y[I] = x[I] * 2"


@pytest.fixture(
    params=[needing("opencl"), needing("webgpu"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def name(request):
    return request.param


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, ml_dtypes.bfloat16, np.float64])
def test_views_hold_what_numpys_do(name, dtype):
    x = random.integers(0, 9, (5, 6, 7)).astype(dtype)
    array = es.to_device(x, name)
    assert (array.shape, array.dtype, array.device) == (x.shape, x.dtype, f"{name}:0")
    for index in [..., 2, np.s_[1:, ::-2], np.s_[None, -1, ..., 3], np.s_[4:2], (1, 2, 3)]:
        assert_array_equal(array[index].numpy(), np.asarray(x[index]), strict=True)
        assert_array_equal(np.asarray(array[index].T), x[index].T)
    assert_array_equal(pickle.loads(pickle.dumps(array[::-1])).numpy(), x[::-1])


def test_a_copy_is_taken_of_any_array(name):
    x = normal(4, 6)
    sources = [x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[0], (3, 6)), x[0, 0]]
    for source in [*sources, torch.from_numpy(x)]:
        assert_array_equal(es.to_device(source, name).numpy(), source)
    array, before = es.to_device(x, name), x.copy()
    x[:] = 0
    require("opencl")
    assert_array_equal(es.to_device(array, "opencl").numpy(), before)


def test_results_stay_and_nothing_is_copied_between_calls(name, monkeypatch):
    x, double = normal(300), es.op(DOUBLE)
    array = double(es.to_device(x, name))
    memory = type(driver_for(name).allocate(1))
    with monkeypatch.context() as patch:
        patch.setattr(memory, "read", None)
        patch.setattr(memory, "write", None)
        for _ in range(3):
            array = double(array)
    assert_array_equal(array.numpy(), x * 16)


def test_out_may_overlap_an_input_and_start_anywhere(name):
    x = random.integers(-9, 9, 41).astype(np.int8)
    array = es.to_device(x, name)
    out = array[2:39]
    assert es.op(DOUBLE)(array[1:38], out=out) is out
    assert_array_equal(array.numpy(), [*x[:2], *x[1:38] * 2, *x[39:]])


def test_memory_in_use_is_never_handed_out_again(name):
    double = es.op(DOUBLE)

    def work(seed):
        x = np.full(300, seed, np.float32)
        view = double(es.to_device(x, name))[5:]
        gc.collect(0)
        for _ in range(5):
            double(es.to_device(x + 1, name))
        return (view.numpy() == 2 * seed).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(6)))


@pytest.mark.needs("webgpu")
def test_einsum_and_scratch():
    a = normal(20, 20)
    on_device = es.to_device(a, "webgpu")
    assert_allclose(
        es.einsum("ij,jk,k->i", on_device, on_device, on_device[0]).numpy(), a @ a @ a[0], atol=1e-4
    )


def test_a_bad_index_is_raised_once_when_the_result_is_read(name):
    gather, table = es.op("y[I] = x[ids[I]]"), es.to_device(normal(3), name)
    result = gather(table, es.to_device(np.int32([0, 3]), name))
    with pytest.raises(IndexError, match="x"):
        result.numpy()
    assert_array_equal(gather(table, es.to_device(np.int32([2, 0]), name)), table[::-2])


@pytest.mark.needs("opencl", "webgpu")
def test_mistakes_are_explained():
    x = normal(4)
    array = es.to_device(x, "opencl")
    with pytest.raises(es.ShapeError, match="a is on opencl:0, and b is on cpu"):
        es.op("y[I] = a[I] + b[I]")(array, x)
    for target in ("cpu", "webgpu"):
        with pytest.raises(es.TargetError, match=f"on opencl:0, but the target is '{target}'"):
            es.op(DOUBLE, target=target)(array)
    for index in ([0, 1], x > 0, True):
        with pytest.raises(es.ShapeError, match="integers and slices"):
            array[index]
    with pytest.raises(IndexError):
        array[4]
    for place, message in [
        (("cpu",), "host's memory"),
        (("tpu",), "no target named"),
        (("opencl", 99), "no OpenCL device 99"),
        (("opencl", -1), "no OpenCL device -1"),
        (("opencl", "0"), "an integer"),
    ]:
        with pytest.raises(es.TargetError, match=message):
            es.to_device(x, *place)
    for value in ([1.0], es.Spec("float32", 3), np.ones(2, complex)):
        with pytest.raises(es.ShapeError):
            es.to_device(value, "opencl")


@pytest.mark.gpu
def test_pytorch_shares_an_array_on_a_gpu():
    x = normal(5, 4)
    array = es.to_device(x, "cuda")
    tensor = torch.as_tensor(array[1:], device="cuda").mul_(2)
    assert_array_equal(array.numpy(), [x[0], *x[1:] * 2])
    with pytest.raises(es.ShapeError, match="mix PyTorch tensors and DeviceArrays"):
        es.op("y[I] = a[I] + b[I]")(array[0], tensor[0])


def test_the_memory_of_an_array_in_a_reference_cycle_is_used_again(name):
    x = normal(77)
    cycle = [es.to_device(x, name)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert_array_equal(es.op(DOUBLE)(es.to_device(x, name)).numpy(), x * 2)
