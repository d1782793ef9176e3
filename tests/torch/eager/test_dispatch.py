"""`enable`, `disable` and `use`: what is routed, what is counted, and what is left as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import einsmith as es
from einsmith.torch import disable, enable, use
from einsmith.torch.eager_ops.kernels import kernel_count


@pytest.fixture(autouse=True)
def _closed_afterwards():
    yield
    disable()


def test_enable_routes_until_disable(device):
    x, y = torch.randn(2, 5, 7, device=device)
    before = torch._C._dispatch_dump("aten::add.Tensor")
    log = enable()
    ours = x + y
    disable()
    disable()
    assert_close(ours, x + y)
    assert (log.served, log.fallbacks) == ({"add": 1}, {})
    assert log.served["aten::add"] == log.served[torch.ops.aten.add.Tensor] == 1
    assert torch._C._dispatch_dump("aten::add.Tensor") == before


def test_what_has_no_lowering_runs_in_aten_and_is_counted_once(device):
    x, z = torch.rand(4, 4, device=device), torch.randn(3, dtype=torch.complex64, device=device)
    with use() as log:
        ours = torch.lgamma(x), z * 2, x.t()[1:]
    assert_close(ours, (torch.lgamma(x), z * 2, x.t()[1:]))
    assert (log.served, log.fallbacks) == ({}, {"lgamma": 1, "mul": 1})
    assert "1 x mul: the type complex64 is not supported" in str(log)


def test_only_and_skip(device):
    x = torch.randn(3, 4, device=device)

    def routed(**options):
        with use(**options) as log:
            x.softmax(1).add_(x) * x
        return set(log.served), set(log.fallbacks)

    with use():
        assert routed(only=["add", "softmax"]) == ({"add_", "_softmax"}, {"mul"})
        assert routed(only=torch.mul) == ({"mul"}, {"add_", "_softmax"})
        assert routed(skip="aten::add_") == ({"mul", "_softmax"}, {"add_"})
        assert routed(only=[]) == (set(), {"add_", "_softmax", "mul"})
    with pytest.raises(es.Error, match="did you mean 'softmax'"):
        enable(skip=["sofmax"])
    with pytest.warns(UserWarning, match="no effect") as caught:
        enable(skip=["max_pool2d", "lgamma", "linear"])
    assert ["max_pool2d" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float16, torch.float64])
def test_a_number_reaches_aten_as_it_would_have(dtype):
    def results():
        return [(t + 3, t * 0.1, 7 - t, t % 2.5, t == 2, t / 3) for t in (x, x[2])]

    x = torch.arange(5).to(dtype)
    expected = results()
    with use(only=[]):
        ours = results()
    assert_close(ours, expected, rtol=0, atol=0)


def test_bad_calls_raise_atens_own_errors(device):
    x, whole = torch.randn(3, 4, device=device), torch.arange(4, device=device)
    mistakes = [
        lambda: x + x.t(),
        lambda: whole.add_(0.5),
        lambda: x[0].add_(x),
        lambda: x[0, :1].expand(4).mul_(2),
        lambda: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda: x.sum(2),
        lambda: x[:0].max(),
        lambda: whole.to(torch.uint8).fill_(300),
        lambda: whole.mean(),
        lambda: whole**-1,
        lambda: torch.cat([x, x.t()]),
        lambda: x.copy_(torch.zeros(2, 3, 4, device=device)),
        lambda: torch.addmm(x, x[:1, :3], x),
        lambda: torch.addmv(x[0], x[:1], x[0]),
        lambda: torch.binary_cross_entropy_with_logits(x[0], x[0], x),
        lambda: whole.to(torch.uint8).index_fill(0, whole, 300),
        lambda: whole.to(torch.uint8).scatter(0, whole, 300),
    ]

    def errors():
        for mistake in mistakes:
            with pytest.raises((RuntimeError, IndexError)) as caught:
                mistake()
            yield caught.type, str(caught.value)

    expected = list(errors())
    with use():
        assert list(errors()) == expected


def test_a_number_past_int64_goes_to_aten(device):
    x = torch.ones(3, device=device)
    with use() as log:
        ours = [x * number for number in (2, 2**63, 3)]
    assert [each.tolist() for each in ours] == [[2] * 3, [2**63] * 3, [3] * 3]
    assert (log.served, log.fallbacks) == ({"mul": 2}, {"mul": 1})


def test_aliased_arguments_and_out(device):
    def results():
        x, out = torch.arange(12.0, device=device).view(3, 4), torch.empty(0, device=device)
        x.add_(x)
        x[0].add_(x[1])
        x[:, 0].add_(x[:, 1])
        x.cumsum_(1)
        assert torch.add(x.t(), 1, out=out) is out
        return x, out, x._version, torch.add(x, x, out=x.double())

    expected = results()
    with use() as log:
        ours = results()
    assert_close(ours, expected, check_stride=True)
    assert log.served["add_"] == 3 and not log.fallbacks


def test_scalars_and_default_types_are_not_remembered(device):
    x, whole = torch.randn(6, device=device), torch.arange(6, device=device)

    def results():
        found = [x * factor for factor in (2.0, -0.0, 1e-3)] + [x.abs() ** p for p in (2, 1.7, 0.3)]
        found += [torch.arange(n, device=device) for n in (3, 4)] + [whole / 2]
        torch.set_default_dtype(torch.float64)
        try:
            return [*found, whole / 2, x * torch.tensor(3.0), x * torch.tensor(5.0)]
        finally:
            torch.set_default_dtype(torch.float32)

    expected = results()
    with use() as log:
        ours = results()
    assert_close(ours, expected)
    assert not log.fallbacks


def test_lazily_negated_tensors(device):
    x = torch._neg_view(torch.randn(5, device=device))
    with use():
        ours = x.clone(), x + x, torch.empty_like(x).copy_(x)
    assert_close(ours, (x.clone(), x + x, x.resolve_neg()))


def test_training_step_and_inference_mode(device):
    layers = torch.nn.LayerNorm(6), torch.nn.GELU(), torch.nn.Softmax(1)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(4, 6, device=device)

    def step():
        with torch.inference_mode():
            inferred = model(x)
        return inferred, torch.autograd.grad((model(x) * x).sum(), list(model.parameters()))

    expected = step()
    with use() as log:
        ours = step()
    assert_close(ours, expected)
    assert {"gelu_backward", "native_layer_norm_backward"} <= set(log.served)
    assert log.served["native_layer_norm"] == 2 and not log.fallbacks


def test_threads_share_enable_and_keep_their_own_use(device):
    x = torch.randn(40, device=device)
    expected, gate = [x[:size] * x[:size] for size in range(2, 10)], threading.Barrier(8)

    def work(number):
        gate.wait()
        part = x[: number + 2]
        with use(skip=["mul"] if number % 2 else None) as log:
            return [part * part for _ in range(50)], log

    shared = enable()
    with ThreadPoolExecutor(8) as pool:
        done = list(pool.map(work, range(8)))
        pool.submit(torch.neg, x).result()
    disable()
    for number, (results, log) in enumerate(done):
        assert all(torch.equal(each, expected[number]) for each in results)
        assert (log.fallbacks if number % 2 else log.served) == {"mul": 50}
    assert (shared.served, shared.fallbacks) == ({"mul": 200, "neg": 1}, {"mul": 200})


def test_the_dispatcher_may_close_under_a_running_thread():
    x, stop = torch.randn(64), threading.Event()
    expected = (x * x).tolist()

    def work():
        while not stop.wait(1e-4):
            assert (x * x).tolist() == expected

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        for _ in range(3):
            with use():
                x * x
        stop.set()
        running.result()


def test_a_compiled_function_may_call_routed_operators():
    x = torch.randn(5)
    with use() as log:
        ours = torch.compile(lambda x: (x + x).cos(), backend="eager")(x)
    assert_close(ours, (x + x).cos())
    assert log.served["cos"] == 1


def test_without_a_compiler_aten_runs_it(monkeypatch):
    monkeypatch.setenv("EINSMITH_CC", "no-such-compiler")
    x = torch.rand(3, dtype=torch.float64)
    with pytest.warns(UserWarning, match="needs a C compiler"), use() as log:
        ours = torch.atanh(x)
    assert_close(ours, torch.atanh(x))
    assert log.fallbacks == {"atanh": 1}


def test_new_shapes_need_no_new_kernel(device):
    def run(rows, columns):
        x = torch.randn(rows, columns, device=device)
        calls = [
            lambda: x * 3.0,
            lambda: x + x[0],
            lambda: x.mean(1),
            lambda: x.softmax(-1),
            lambda: torch.cat([x, x[:, : columns // 8 * 4]], 1),
        ]
        with use() as log:
            ours = [call() for call in calls]
        assert_close(ours, [call() for call in calls])
        assert not log.fallbacks

    run(3, 8), run(100, 128)
    built = kernel_count()
    for shape in (7, 9), (2, 21), (300, 64), (44, 2052), (1000, 36):
        run(*shape)
    assert kernel_count() == built


def test_enable_inside_a_block_counts_this_threads_calls():
    x = torch.ones(3)
    with use() as inner:
        outer = enable()
        x + x
        disable()
        x + x
    assert (inner.served["add"], outer.served["add"]) == (2, 1)
