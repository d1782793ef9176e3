"""Derived gradients of attention that is written as an op."""

import pytest
import torch

import einsmith as es
import einsmith.torch
from einsmith.autodiff.derive import derive, saving
from einsmith.language.parse import parse
from einsmith.plan.cost import size_in_bytes
from tests.language.typed import describe
from tests.plan.plans import compiler_for
from tests.torch.attention_variants import PRODUCT, SOFTMAX, VARIANTS, Variant, softmax

LONG = 32768
BIASES = {
    "buckets": Variant(
        f"{PRODUCT}; s[H, I, J] = d[H, I, J] / 8 + table[H, min(abs(I - J) // 7, 31)]; {SOFTMAX}",
        lambda d, i, j, table: (d / 8 + table[:, ((i - j).abs() // 7).clamp(max=31)]).softmax(-1),
        {"table": lambda heads, n: torch.randn(heads, 32)},
    ),
    "shared by heads": Variant(
        f"{PRODUCT}; s[H, I, J] = d[H, I, J] / 8 + bias[I, J] if J <= I else -inf; {SOFTMAX}",
        lambda d, i, j, bias: softmax(d / 8 + bias[i, j], j <= i),
        {"bias": lambda heads, n: torch.randn(n, n)},
    ),
}


def assert_right(variant, arguments, tolerance, op=None):
    result = (op or es.op(variant.text, dynamic=False))(arguments)
    seed = torch.randn_like(result)
    result.backward(seed)
    wanted, gradients = variant.exact(arguments, seed)
    for name, exact in {"result": wanted, **gradients}.items():
        got = arguments[name].grad if name in arguments else result
        assert (got - exact).norm() <= tolerance * exact.norm(), name


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", VARIANTS | BIASES)
def test_gradients_match_float64(name, device):
    variant = (VARIANTS | BIASES)[name]
    assert_right(variant, variant.arguments(3, 1203, 16, torch.float32, device), 1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_statistics_keep_their_digits_in_16_bits(dtype, device):
    """Rounded to 16 bits, a maximum near 200 would change the weights by a large factor."""
    variant = VARIANTS["documents"]
    arguments = variant.arguments(2, 333, 32, dtype, device)
    with torch.no_grad():
        arguments["q"][..., 0] = arguments["k"][..., 0] = 40
        arguments["k"][..., 0] += 1 / 4
    result = es.op(variant.text)(arguments)
    seed = torch.randn_like(result)
    result.backward(seed)
    exact = variant.exact(arguments, seed)[1]["v"]
    assert (arguments["v"].grad - exact).norm() <= torch.finfo(dtype).eps * exact.norm()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [40, 333])
def test_huge_scores_are_recomputed_to_the_bit(length, dtype, device):
    """One unit in a score's last place would turn its weight of 1 into 0 or infinity."""
    variant = Variant(
        f"{PRODUCT}; s[H, I, J] = d[H, I, J] * 0.3 if J <= I else -inf; {SOFTMAX}",
        lambda d, i, j: softmax(d * 0.3, j <= i),
    )
    arguments = variant.arguments(2, length, 80, dtype, device)
    with torch.no_grad():
        arguments["q"] *= 2**30
    result = es.op(variant.text, dynamic=False)(arguments)
    seed = torch.randn_like(result)
    result.backward(seed)
    exact = variant.exact(arguments, seed)[1]["v"]
    assert (arguments["v"].grad - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()
    assert all(each.grad.isfinite().all() for each in arguments.values())


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("name", VARIANTS)
def test_no_pass_stores_the_scores(name, target):
    variant = VARIANTS[name]
    parsed, arguments = parse(variant.text), variant.arguments(2, LONG, 64, torch.bfloat16)
    shapes = {name: (str(x.dtype)[6:], x.shape) for name, x in arguments.items()}
    tensors = {name: describe(name, (kind, *shape)) for name, (kind, shape) in shapes.items()}
    forward = saving(parsed, tensors, {})
    ran = forward.parsed if forward else parsed
    first = compiler_for(ran.text, target, outputs=ran.outputs, **shapes)
    made = {t.name: (t.dtype.label, t.shape) for t in first.program.outputs}
    shapes |= {name: made[output] for name, output in forward.outputs.items()} if forward else {}
    wanted = [name for name, each in arguments.items() if each.requires_grad]
    gradient = derive(parsed, tensors, {}, wanted, ["o"], uses_saved=bool(forward)).parsed
    shapes["d_o"] = made["o"]
    taken = {name: shapes[name] for name in gradient.arguments}
    second = compiler_for(gradient.text, target, outputs=gradient.outputs, **taken)
    groups = [*first.plan("full").groups, *second.plan("full").groups]
    stored = sum(size_in_bytes(write.tensor) for group in groups for write in group.writes)
    assert stored < 2 * LONG * 1500
    assert [group.kind for group in groups].count("chain") == 3 + (name == "relative bias")


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_a_long_sequence_takes_little_memory(name):
    variant = VARIANTS[name]
    op, arguments = es.op(variant.text), variant.arguments(2, LONG, 64, torch.bfloat16, "cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = op(arguments)
    torch.autograd.grad(result, [x for x in arguments.values() if x.requires_grad], result)
    assert torch.cuda.max_memory_allocated() - before < 2 * LONG * 2000
    assert_right(variant, arguments, 2**-5, op)


@pytest.mark.slow
def test_saving_keeps_second_derivatives_and_tracing():
    variant = VARIANTS["sinks"]
    op, arguments = es.op(variant.text), variant.arguments(1, 5, 2, torch.float64)
    leaves = [arguments[name] for name in op.inputs]
    assert torch.autograd.gradgradcheck(op, leaves, fast_mode=True)
    compiled = torch.compile(lambda named: op(named), fullgraph=True, backend="aot_eager")
    assert_right(variant, variant.arguments(1, 300, 2, torch.float64), 1e-12, compiled)


def test_the_backward_op_takes_what_the_forward_one_saves():
    variant = VARIANTS["documents"]
    op = es.op(variant.text)
    backward = einsmith.torch.backward(op, variant.arguments(2, 333, 32, torch.bfloat16))
    assert backward.forward.outputs == ("o", "top_saved", "z_saved")
    assert {"top", "z", "o"} < set(backward.arguments)
