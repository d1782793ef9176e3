"""`flex_attention` under the back end, against attention written out in float64."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask

from einsmith.errors import FallbackWarning
from tests.torch.compile.attention_cases import (
    TOLERANCES,
    assert_gradients,
    devices_in_full,
    largest_stored,
    operands,
    widened,
    written_out,
)
from tests.torch.compile.support import assert_same, compiled, devices, strict

pytestmark = strict


@pytest.fixture(autouse=True)
def _gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses them before any back end is asked, since Inductor has none."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def grid(q, k):
    sizes = (*q.shape[:3], k.size(2))
    return torch.meshgrid(*(torch.arange(n, device=q.device) for n in sizes), indexing="ij")


def reference(q, k, v, score_mod=None, mask_mod=None, scale=None):
    at = grid(q, k)
    change = score_mod and (lambda scores: score_mod(scores, *at))
    return written_out(q, k, v, change, mask_mod and mask_mod(*at), scale=scale)


def causal(b, h, i, j):
    return j <= i


def window(b, h, i, j):
    return (j <= i) & (i - j < 100)


def capped(score, *at):
    return 3 * torch.tanh(score / 3)


def documents(device, rows):
    ids = torch.stack([torch.arange(rows) // 90, (torch.arange(rows) + 130) // 170]).to(device)
    return lambda b, h, i, j: ids[b, i] == ids[b, j]


MASKS = {
    "window": lambda device, rows: window,
    "documents": documents,
    "sinks": lambda device, rows: lambda b, h, i, j: (j <= i) & ((j < 40) | (i - j < 50 + 20 * h)),
    "empty rows": lambda device, rows: lambda b, h, i, j: (j + 150 < i) & (i % 7 != 0),
}


def check(qkv, score_mod=None, mask_mod=None, sides=128, dynamic=False, **options):
    q, k, _ = qkv
    sizes = *q.shape[:3], k.size(2)
    mask = mask_mod and create_block_mask(mask_mod, *sizes, q.device, BLOCK_SIZE=sides)
    function, report = compiled(flex.flex_attention, dynamic)
    result, wide = function(*qkv, score_mod, mask, **options), widened(qkv)
    expected = reference(*wide, score_mod, mask_mod, options.get("scale"))[0]
    assert_gradients(result, qkv, expected, wide)
    assert not report.fallbacks, report.reasons
    return report


@pytest.mark.sampled(8, first=2)
@devices
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(("dtype", "sides"), [(torch.float32, (64, 32)), (torch.bfloat16, 128)])
def test_masks_match_and_no_scores_are_stored(name, dtype, sides, device):
    qkv = operands(device, dtype, heads=(4, 2), rows=413, width=32)
    report = check(qkv, capped, MASKS[name](device, 413), sides, enable_gqa=True)
    assert largest_stored(report) <= qkv[0].numel()


@devices_in_full
def test_no_block_mask_and_scores_of_minus_infinity(device):
    def score_mod(score, b, h, i, j):
        return torch.where(j + 5 < i, score - (i - j) / (h + 2) * 0.1, -math.inf)

    check(operands(device, torch.float32, rows=50, keys=77), score_mod, scale=0.7)


@devices_in_full
def test_sizes_may_vary(device):
    for rows in (150, 290):
        check(operands(device, torch.float32, rows=rows), capped, window, 64, dynamic=True)


@devices_in_full
def test_samples_may_share_their_keys(device):
    q, k, v = operands(device, torch.float32)
    check([q, *(x[:1].detach().requires_grad_() for x in (k, v))], None, causal)


@devices
def test_lists_of_blocks_decide_and_full_blocks_take_no_mask(device):
    columns = torch.tensor([[2, 0, 9], [1, 3, 0], [7, 7, 7]], dtype=torch.int32, device=device)
    whole = torch.tensor([[3, 1, 0], [0, 2, 3], [0, 0, 0]], dtype=torch.int32, device=device)
    counts = torch.tensor([[2, 1, 0], [1, 2, 0]], dtype=torch.int32, device=device)
    lists = (x[None, None] for x in (counts[0], columns, counts[1], whole))

    def odd(b, h, i, j):
        return (i + j) % 2 == 1

    mask = BlockMask.from_kv_blocks(*lists, (32, 16), odd, (90, 64))
    kinds = torch.tensor([[1, 0, 1, 2], [2, 1, 2, 0], [0, 0, 0, 0]], device=device)

    def listed(b, h, i, j):
        kind = kinds[i // 32, j // 16]
        return (kind == 2) | ((kind == 1) & odd(b, h, i, j))

    qkv = operands(device, torch.float32, rows=90, keys=64)
    result, wide = compiled(flex.flex_attention)[0](*qkv, block_mask=mask), widened(qkv)
    assert_gradients(result, qkv, reference(*wide, mask_mod=listed)[0], wide)


CAPTURED = {
    "slopes": ((4,), lambda x: lambda s, b, h, i, j: s + x[h] * (j - i) / 40),
    "temperature": ((), lambda x: lambda s, b, h, i, j: s * x.exp()),
    "table": ((70, 4, 70), lambda x: lambda s, b, h, i, j: s + x[j, h, i]),
    "relative": ((4, 9), lambda x: lambda s, b, h, i, j: s + x[h][(j - i).clamp(-4, 4)]),
    "twice": ((70,), lambda x: lambda s, b, h, i, j: s * x[i // 2] + x[j]),
}


@pytest.mark.slow
@pytest.mark.sampled(5, first=3)
@devices
@pytest.mark.parametrize("name", CAPTURED)
def test_captured_tensors_get_their_gradients(name, device):
    shape, make = CAPTURED[name]
    trained = [*operands(device, torch.float32), torch.randn(shape, device=device).requires_grad_()]
    mask = create_block_mask(causal, None, None, 70, 70, device, BLOCK_SIZE=32)
    function, report = compiled(flex.flex_attention)
    result, wide = function(*trained[:3], make(trained[3]), mask), widened(trained)
    whole = make(wide[3])
    if name == "relative":

        def whole(s, b, h, i, j):
            return s + wide[3][h, (j - i).clamp(-4, 4)]

    assert_gradients(result, trained, reference(*wide[:3], whole, causal)[0], wide)
    assert not report.fallbacks, report.reasons
    assert name in ("table", "relative") or largest_stored(report) <= trained[0].numel()


@devices_in_full
def test_a_long_relative_bias_stores_no_scores(device):
    def biased(table):
        return lambda s, b, h, i, j: s + table[h, ((i - j) // 3).clamp(-20, 99) + 20]

    trained = operands(device, torch.float32, heads=(2, 2), rows=1100, keys=1030)
    trained.append(torch.randn(2, 120, device=device, requires_grad=True))
    mask = create_block_mask(causal, None, None, 1100, 1030, device)
    function, report = compiled(flex.flex_attention)
    result, wide = function(*trained[:3], biased(trained[3]), mask), widened(trained)
    assert_gradients(result, trained, reference(*wide[:3], biased(wide[3]), causal)[0], wide)
    assert not report.fallbacks and largest_stored(report) < 1100 * 1030


@devices_in_full
def test_the_logsumexp_and_its_gradient(device):
    def both(q, k, v):
        result, aux = flex.flex_attention(q, k, v, capped, return_aux=AuxRequest(lse=True))
        return result + aux.lse[..., None]

    qkv = operands(device, torch.float32)
    result, wide = compiled(both)[0](*qkv), widened(qkv)
    expected, logsumexp = reference(*wide, capped)
    assert_gradients(result, qkv, expected + logsumexp[..., None], wide)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [None, {"BACKEND": "FLASH"}])
def test_statistics_are_natural_logarithms(options):
    q, k, v = (x.detach() for x in operands("cuda", torch.bfloat16))
    request = AuxRequest(lse=True, max_scores=options is None)
    _, aux = compiled(flex.flex_attention)[0](q, k, v, kernel_options=options, return_aux=request)
    scores = q.double() @ k.double().mT / 4
    assert_same(aux.lse.double(), scores.logsumexp(-1), TOLERANCES[torch.float16])
    if request.max_scores:
        assert_same(aux.max_scores.double(), scores.amax(-1))


def test_an_index_out_of_range_raises():
    short = torch.randn(20)
    function, _ = compiled(flex.flex_attention)
    with torch.no_grad(), pytest.raises(IndexError, match="out of range"):
        function(*operands("cpu", torch.float32), lambda s, b, h, i, j: s + short[j])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_function_that_reduces_runs_in_aten_and_says_so():
    table = torch.randn(70, 12)

    def score_mod(score, b, h, i, j):
        return score + (table[i] * table[j]).sum()

    qkv = operands("cpu", torch.float32)
    with torch.no_grad(), pytest.warns(FallbackWarning, match="score by score"):
        result = compiled(flex.flex_attention)[0](*qkv, score_mod)
    assert_same(result.double(), written_out(*widened(qkv), lambda s: s + table @ table.T)[0])
