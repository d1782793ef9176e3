import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einsmith as es

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

ADD = "y[I] = a[I] + b[I]"
GATHER = "y[I] = table[ids[I]]"
SQUARED_TWICE = "p[I, J] +=! a[I, K] * a[K, J]; q[I, J] +=! p[I, K] * p[K, J]"


def cuda(*values):
    return torch.tensor(values, device="cuda")


def matrix():
    return torch.randn(96, 96, device="cuda") / 10


def check_fourth_power(result, a):
    expected = torch.linalg.matrix_power(a.double(), 4)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=1e-5)


def test_the_target_follows_the_arguments():
    op, x = es.op(ADD), torch.randn(1000)
    for each in (x, x.cuda(), x.cuda()[1:], x, x.cuda()):
        for _ in range(2):
            y = op(each, -2 * each)
            assert y.device == each.device and torch.equal(y, -each)


def test_devices_must_agree():
    x = torch.ones(4)
    with pytest.raises(es.ShapeError, match="a is on cuda:0, and b is on cpu"):
        es.op(ADD)(x.cuda(), x)
    with pytest.raises(es.TargetError, match=r"\.cpu\(\)"):
        es.op(ADD, target="cpu")(x.cuda(), x.cuda())


def test_host_arrays_are_copied_to_the_gpu_and_back():
    op, x = es.op(ADD, target="cuda"), np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(op(x, x[::-1]), np.full(100, 99))
    assert torch.equal(op(torch.tensor(x), torch.tensor(x)), torch.tensor(x * 2))


def test_a_launch_follows_the_work_on_the_current_stream():
    op, x = es.op(ADD), torch.zeros(1024, device="cuda")
    op(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        y = op(x, x)
        assert y.sum().item() == 2048


@pytest.mark.parametrize("warm", [True, False])
def test_a_captured_graph_replays_on_new_values_and_outlives_its_op(warm):
    op, a, graph = es.op(SQUARED_TWICE), matrix(), torch.cuda.CUDAGraph()
    if warm:
        op(a)
    with torch.cuda.graph(graph):
        result = op(a)
    del op
    gc.collect()
    a.copy_(matrix())
    graph.replay()
    check_fourth_power(result, a)


def test_threads_on_their_own_streams_share_one_op():
    op = es.op(SQUARED_TWICE)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = matrix()
            for result in [op(a) for _ in range(20)]:
                check_fourth_power(result, a)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_fault_is_raised_at_the_next_call():
    op, table = es.op(GATHER), cuda(1.0, 2.0)
    op(table, cuda(0, 2))
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="table"):
        op(table, cuda(0, 1))
    assert op(table, cuda(1, 0)).tolist() == [2, 1]
    es.synchronize()


def test_a_fault_is_raised_by_synchronize_after_its_op_is_gone():
    es.op(GATHER)(cuda(1.0, 2.0), cuda(0, 10**12))
    gc.collect()
    with pytest.raises(IndexError, match="table"):
        es.synchronize()
    es.synchronize()


def test_a_fault_in_a_replayed_graph_is_raised():
    op, table, ids, graph = es.op(GATHER), cuda(1.0, 2.0), cuda(0, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(table, ids)
    ids.fill_(-1)
    graph.replay()
    with pytest.raises(IndexError):
        es.synchronize()


@pytest.mark.parametrize("dynamic", [None, True])
def test_more_than_two_billion_elements(dynamic):
    x = torch.zeros(2**21 + 3, 1024, dtype=torch.int8, device="cuda")
    x[-1, -1] = 5
    y = es.op("y[I, J] = x[I, J] + 1", dynamic=dynamic)(x)
    assert y[-1, -1].item() == 6 and y.min().item() == 1
    assert es.op("s[] +=! y[I].cast(int64)", dynamic=dynamic)(y.view(-1)).item() == y.numel() + 5
