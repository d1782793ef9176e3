"""The attention operators of a GPU: their meaning and their plans here, and their kernels there."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import einsmith.torch
from einsmith.backends.registry import device_for
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Tensor
from einsmith.ops.array import Array
from einsmith.ops.builder import Builder
from einsmith.plan.planner import FUSION_LEVELS, plan
from einsmith.reference.evaluator import evaluate
from einsmith.torch.aten.table import table
from einsmith.torch.dtypes import dtype_of

aten = torch.ops.aten
FLASH, EFFICIENT, CUDNN = (
    f"_scaled_dot_product_{n}_attention" for n in ("flash", "efficient", "cudnn")
)


def lowered(b, name, *args, **kwargs):
    results = table()[getattr(aten, name).default].lower(b, args, kwargs)
    arrays = [x for x in results if isinstance(x, Array) and x.numel != 0]
    return b.finish({Tensor.dense(b.name("y"), x.dtype, x.shape): x for x in arrays})


def meaning(name, *args, **kwargs):
    """The operator's tensors that hold anything, by the reference evaluator."""
    b, values = Builder("cuda"), {}

    def array(x):
        found = b.input(Tensor.dense("x", dtype_of(x.dtype), tuple(x.shape)))
        values[found.tensor.name] = x.detach().numpy()
        return found

    program = lowered(b, name, *tree_map_only(torch.Tensor, array, args), **kwargs)
    results = evaluate(program, values)
    return [torch.tensor(results[each.name]) for each in program.outputs]


def operands(rows, keys, heads=4, shared=2, width=8, **options):
    shapes = (2, heads, rows, width), (2, shared, keys, width), (2, shared, keys, width)
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


def by_definition(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize(("rows", "keys"), [(5, 9), (9, 5)])
def test_the_causal_mask_of_flash_attention_ends_at_the_last_key(rows, keys):
    q, k, v = operands(rows, keys, dtype=torch.float64)
    expected = by_definition(q, k, v, torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows))
    grad = torch.randn_like(expected)
    saved = meaning(FLASH, q, k, v, 0.0, True)
    assert_close(saved[0], expected)
    rest = None, None, rows, keys, 0.0, True, None, None
    ours = meaning(f"{FLASH}_backward", grad, q, k, v, *saved, *rest)
    assert_close(ours, torch.autograd.grad(expected, (q, k, v), grad))


def test_flash_attention_forward_takes_tokens_before_heads_and_a_window():
    q, k, v = operands(7, 9, dtype=torch.float64)
    arguments = *(x.transpose(1, 2) for x in (q, k, v)), None, None, 7, 9, 0.0, False, False
    ours, _ = meaning(
        "_flash_attention_forward", *arguments, window_size_left=2, window_size_right=1
    )
    mask = torch.ones(7, 9, dtype=torch.bool).tril(3).triu(0)
    assert_close(ours.transpose(1, 2), by_definition(q, k, v, mask))


def test_a_bias_joins_the_causal_mask_and_may_hide_a_whole_row():
    q, k, v = operands(5, 9, dtype=torch.float64)
    bias = torch.randn(2, 1, 5, 9, dtype=torch.float64)
    bias[0, 0, 3] = -math.inf
    future = torch.ones(5, 9, dtype=torch.bool).triu(1)
    expected = by_definition(q, k, v, bias.requires_grad_().masked_fill(future, -math.inf))
    grad = torch.randn_like(expected)
    grads = torch.autograd.grad(expected, (q, k, v, bias), grad)

    saved = meaning(EFFICIENT, q, k, v, bias, True, 0.0, True)
    assert saved[1].shape == (2, 4, 32)
    rest = None, None, 0.0, [True] * 4, True
    ours = meaning(f"{EFFICIENT}_backward", grad, q, k, v, bias, *saved, *rest)
    assert_close((saved[0], *ours), (expected, *grads))

    saved = meaning(CUDNN, q, k, v, bias, True, 0.0, True)
    rest = None, None, bias, None, None, 5, 9, 0.0, True
    ours = meaning(f"{CUDNN}_backward", grad, q, k, v, *saved, *rest)
    assert_close((saved[0], *ours), (expected, *grads[:3]))


@pytest.mark.parametrize("target", ["cuda:sm_90", "cpu:avx2"])
@pytest.mark.parametrize("shared", [8, 2])
def test_no_scores_are_stored_forward_or_backward(target, shared):
    b, tokens = Builder("cuda"), 2048
    q, k, v, grad, result = (
        b.input(Tensor.dense("x", DType.BFLOAT16, (2, heads, tokens, 64)))
        for heads in (8, shared, shared, 8, 8)
    )
    sums = b.input(Tensor.dense("x", DType.FLOAT32, (2, 8, tokens)))
    forward = plan(lowered(b, FLASH, q, k, v, 0.0, True), device_for(target, 0))
    assert [group.kind for group in forward.groups] == ["chain"]
    saved = q, k, v, result, sums, None, None, tokens, tokens, 0.0, True, None, None
    backward = plan(lowered(b, f"{FLASH}_backward", grad, *saved), device_for(target, 0))
    shapes = [write.tensor.shape for group in backward.groups for write in group.writes]
    assert max(map(math.prod, shapes)) == q.numel


@pytest.mark.parametrize("fusion", FUSION_LEVELS)
@pytest.mark.parametrize("rows", [1, 4])
def test_scores_that_are_stored_are_float32(rows, fusion):
    b = Builder("cuda")
    q, k, v = (
        b.input(Tensor.dense("x", DType.BFLOAT16, (1, 1, tokens, 64)))
        for tokens in (rows, 4096, 4096)
    )
    groups = plan(lowered(b, FLASH, q, k, v), device_for("cuda:sm_90", 0), fusion).groups
    stored = (write.tensor for group in groups for write in group.writes)
    rounded = {each.name for each in stored if 4096 in each.shape and each.dtype.is_narrow_float}
    assert (len(groups) == 1) == (fusion == "full") and rounded <= {"weights"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_backend_is_served_on_a_gpu(backend):
    q, k, v = operands(200, 200, 4, 4, 64, dtype=torch.float16, device="cuda")
    wide = [x.double() for x in (q, k, v)]
    expected = by_definition(*wide, torch.ones(200, 200, dtype=torch.bool, device="cuda").tril())
    grad = torch.randn_like(q)
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")), einsmith.torch.use() as log:
        result = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        grads = torch.autograd.grad(result, (q, k, v), grad)
    assert len(log.served) == 2 and not log.fallbacks, log
    theirs = expected, *torch.autograd.grad(expected, wide, grad.double())
    # The weights are rounded to float16 before they meet values of about 1.
    assert_close((result, *grads), theirs, rtol=2e-3, atol=4e-3, check_dtype=False)
