"""The chunked form: which programs take it, and that they then agree with the reference."""

import json
import math

import numpy as np
import pytest

import einsmith as es
from einsmith.autodiff.derive import derive
from einsmith.backends.registry import device_for
from einsmith.ir.walk import hint
from einsmith.language.parse import parse
from einsmith.plan.planner import plan
from einsmith.reference.sampling import expect
from tests.programs.case import Case
from tests.programs.chunked import ChunkedWriter
from tests.programs.fuzz import check
from tests.recurrences.chunked_cases import PROGRAMS, arguments, gated, outputs

random = np.random.default_rng(0)
SMALL = {"b": 1, "h": 2, "k": 16, "v": 20}


def forward(text, dtype="float32", **sizes):
    text = PROGRAMS.get(text, text)
    return Case(
        text, outputs(text), arguments(parse(text).arguments, random, dtype, **sizes), {}, {}
    )


def backward(case):
    """The gradients of all its float arguments, as a program."""
    program, given = case.program(), dict(case.arguments)
    wanted = [each.name for each in program.inputs if each.dtype.is_float]
    tensors = {each.name: each for each in program.inputs}
    found = derive(parse(case.text, None, case.outputs), tensors, {}, wanted, case.outputs)
    for each in program.outputs:
        given[found.seeds[each.name]] = random.standard_normal(each.shape).astype(each.dtype.numpy)
    taken = {name: given[name] for name in found.parsed.arguments}
    return Case(found.parsed.text, list(found.parsed.outputs), taken, {}, {})


def groups(case):
    return plan(case.program(), device_for("cuda:sm_90")).groups


def compare(target, case, op=None):
    """Each result, which lies within the reference's bounds, and its exact value."""
    op = op or target.op(case.text, outputs=case.outputs)
    expected, found = expect(case.program(), case.arguments), {}
    for name, got in zip(case.outputs, target.call(op, **case.arguments), strict=True):
        assert expected[name].accepts(got).all(), name
        found[name] = got.astype(np.float64), expected[name].value
    return found


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def configured(target, case, **changes):
    op = target.op(case.text, outputs=case.outputs)
    placed = {name: target.put(each) for name, each in case.arguments.items()}
    config = json.loads(op._variant(placed).compiler.default().to_text())
    for kernel in (each for each in config["kernels"] if each["skeleton"] == "chunked"):
        kernel.update(changes)
    return target.op(case.text, outputs=case.outputs, config=json.dumps(config))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_neither_pass_stores_every_state(name):
    sizes = {"b": 2, "t": 256, "h": 2, "k": 64, "v": 64}
    case = forward(name, **sizes)
    for found in (groups(case), groups(backward(case))):
        assert any(group.kind == "chunked" for group in found)
        stored = (write.tensor for group in found for write in group.stores)
        assert max(math.prod(map(hint, t.shape)) for t in stored) * 16 <= math.prod(sizes.values())


def test_the_last_state_and_the_skip_need_no_kernel_of_their_own():
    assert [len(groups(forward(name))) for name in ("carried", "mamba2")] == [1, 1]


@pytest.mark.parametrize(
    "text",
    [
        gated("a[B, T, H]", "tanh(s[B, T - 1, H, K, V].pad(0))"),
        gated("a[B, T, H]", "s[B, T - 2, H, K, V].pad(0)"),
        gated("s0[B, H, K, V]"),
        gated("a[B, T, H]", read="o[B, T, H, V] >=! q[B, T, H, K] * s[B, T, H, K, V]"),
        gated("a[B, T, H]", read="o[B, T, H, V] +=! q[B, T, H, K] * abs(s[B, T, H, K, V])"),
        gated("a[B, T, H]", read="o[B, T, H, K, V] = s[B, T, H, K, V]"),
    ],
)
def test_other_structures_are_left_alone(text):
    assert all(group.kind != "chunked" for group in groups(forward(text)))


@pytest.mark.sampled(16)
@pytest.mark.parametrize("name", PROGRAMS)
def test_float32_keeps_its_precision(target, name):
    for pair in compare(target, forward(name, t=70, **SMALL)).values():
        assert relative_error(*pair) < 2e-6


@pytest.mark.every_target
@pytest.mark.sampled(4)
@pytest.mark.parametrize(("name", "dtype"), [("carried", "bfloat16"), ("only_last", "float16")])
def test_16_bit_floats(target, name, dtype):
    for pair in compare(target, forward(name, dtype, t=70, **SMALL)).values():
        assert relative_error(*pair) < (6e-3 if dtype == "bfloat16" else 8e-4)


@pytest.mark.slow
@pytest.mark.sampled(48)
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(target, name):
    for pair in compare(target, backward(forward(name, t=70, **SMALL))).values():
        assert relative_error(*pair) < 2e-5


def test_a_computed_16_bit_factor_of_a_float32_product_is_not_rounded(target):
    case = forward(PROGRAMS["only_last"].replace("k[B, T, H, K]", "tanh(k[B, T, H, K])"), t=9)
    case.arguments["k"] = case.arguments["k"].astype("bfloat16")
    assert relative_error(*compare(target, case)["last"]) < 2e-6


@pytest.mark.slow
def test_gradcheck():
    import torch

    case = forward("exp", "float64", b=1, t=70, h=1, k=16, v=16)
    op = es.op(case.text)
    leaves = [torch.from_numpy(case.arguments[name]).requires_grad_() for name in op.inputs]
    assert torch.autograd.gradcheck(op, leaves, fast_mode=True)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("split", [3, 1])
def test_nothing_later_reaches_an_earlier_result(target, split):
    case = forward("carried", t=100, **SMALL)
    op, clean = configured(target, case, m=16, split=split), dict(case.arguments)
    for name, special in (("k", np.nan), ("v", np.inf), ("q", np.nan), ("a", -np.inf)):
        case.arguments.update(clean, **{name: clean[name].copy()})
        case.arguments[name][0, 55, 1] = special
        got, wanted = compare(target, case, op)["o"]
        assert np.isfinite(got[:, :55]).all() and np.isfinite(got[:, :, 0]).all()
        assert np.array_equal(np.isfinite(got), np.isfinite(wanted))


def test_gates_whose_product_overflows_before_there_is_a_state(target):
    case = forward("plain", t=100, **SMALL)
    case.arguments["a"][:, :60], case.arguments["k"][:, :60] = 1e10, 0
    assert relative_error(*compare(target, case, configured(target, case, split=2))["o"]) < 2e-6


def test_a_reset_drops_a_state_that_is_not_finite():
    case = forward("reset", t=40, **SMALL)
    case.arguments["starts"][:] = np.arange(40) == 20
    case.arguments["v"][:, 10] = np.nan
    lost = np.isnan(es.op(case.text)(**case.arguments)).any((0, 2, 3))
    assert np.flatnonzero(lost).tolist() == list(range(10, 20))


@pytest.mark.slow
def test_one_build_serves_every_size():
    op = es.op(PROGRAMS["reversed"], outputs=["o"], dynamic=True)
    for sizes in ({"t": 70}, {"t": 3}, {"t": 131, "k": 41, "v": 35}):
        case = forward("reversed", **sizes)
        wanted = expect(case.program(), case.arguments)["o"]
        assert wanted.accepts(op(**case.arguments)[0]).all()


def test_a_config_that_does_not_fit_is_refused(target):
    case = forward("exp", **SMALL)
    for changes in ({"m": 48}, {"instruction": "wmma_int8"}, {"repeat": 2}, {"rows": [0]}):
        with pytest.raises(es.ProgramError, match="does not fit"):
            target.call(configured(target, case, **changes), **case.arguments)


@pytest.mark.slow
@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(1, 9))
def test_random_programs(seed):
    check(seed, "cpu", ChunkedWriter)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_gates_gradient_does_not_drift_with_the_length(dtype):
    import torch

    dtype, length = getattr(torch, dtype), 8192
    q, k, v, seed = (0.3 * torch.randn(4, 1, length, 2, 128, device="cuda")).to(dtype)
    g = (-0.02 * torch.rand(1, length, 2, device="cuda")).to(dtype)

    def quadratic(q, k, v, g):
        sums = g.cumsum(1).mT[..., None]
        scores = torch.einsum("bihk,bjhk->bhij", q, k) * (sums - sums.mT).tril().exp()
        return torch.einsum("bhij,bjhv->bihv", scores.tril(), v) / 4

    found = []
    for function, kind in ((es.op(PROGRAMS["exp"]), dtype), (quadratic, torch.float64)):
        leaves = [each.detach().to(kind).requires_grad_() for each in (q, k, v, g)]
        result = function(**dict(zip("qkvg", leaves, strict=True)))
        found.append([result, *torch.autograd.grad(result, leaves, seed.to(kind))])
    for ours, theirs in zip(*found, strict=True):
        for part in (slice(0, 256), slice(-256, None), slice(None)):
            error = (ours - theirs)[:, part].norm() / theirs[:, part].norm()
            assert error < (2 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 3e-6)
