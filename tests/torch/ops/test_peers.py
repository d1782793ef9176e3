"""Calls as vLLM, FlashAttention and FlagGems spell them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import einsmith as es
from einsmith.torch.ops import flag_gems, flash_attn, vllm
from tests.programs.toolchain import with_flags
from tests.torch.ops.references import attend, rotate


@pytest.fixture(autouse=True)
def unoptimised():
    """The C optimiser takes most of an attention kernel's time here."""
    with with_flags("-O0"):
        yield


def starts_of(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def stacked(rows):
    return tuple(map(torch.stack, zip(*rows, strict=True)))


def test_vllm_activations_write_their_first_argument(device):
    x, whole = torch.randn(2, 5, 48, device=device), torch.zeros(2, 5, 30, device=device)
    (first, second), out = x.chunk(2, -1), whole[..., :24]
    for function, expected in (
        (vllm.silu_and_mul, F.silu(first) * second),
        (vllm.mul_and_silu, first * F.silu(second)),
        (vllm.gelu_and_mul, F.gelu(first) * second),
        (vllm.gelu_tanh_and_mul, F.gelu(first, approximate="tanh") * second),
    ):
        assert function(out, x) is None
        assert_close(whole, F.pad(expected, (0, 6)))
    assert flag_gems.silu_and_mul_out(second, first, out) is out
    assert_close(out, F.silu(second) * first)


def test_a_written_activation_keeps_its_gradient():
    x, out = torch.randn(3, 16, requires_grad=True), torch.empty(3, 8)
    vllm.silu_and_mul(out, x)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, F.silu(x[:, :8]) * x[:, 8:])))


@pytest.mark.parametrize("has_weight", [True, False])
def test_vllm_norms(device, has_weight):
    x, residual, out = torch.randn(3, 7, 40, device=device)
    weight, total = torch.randn(40, device=device) if has_weight else None, x + residual
    vllm.rms_norm(out, x, weight, 0.1)
    assert_close(out, F.rms_norm(x, [40], weight, 0.1))
    assert vllm.fused_add_rms_norm(x, residual, weight, 0.1) is None
    assert_close((x, residual), (F.rms_norm(total, [40], weight, 0.1), total))


@pytest.mark.parametrize(("neox", "start", "inverse"), [(True, 0, False), (False, 4, True)])
def test_vllm_rotates_slices_of_one_projection_in_place(device, neox, start, inverse):
    qkv, angles = torch.randn(5, 6, 12, device=device), torch.randn(9, 4, device=device)
    positions, expected = torch.randint(9, (5,), device=device), qkv.clone()
    expected[:, :5] = rotate(qkv[:, :5], angles[positions] * (1 - 2 * inverse), not neox, start)
    cache, (q, k, _) = torch.cat([angles.cos(), angles.sin()], 1), qkv.split([4, 1, 1], 1)
    vllm.rotary_embedding(positions, q.flatten(1), k, 12, cache, neox, start, inverse)
    assert_close(qkv, expected)


def test_flag_gems_rotates_in_place(device):
    (q, k), angles = torch.randn(2, 2, 5, 3, 8, device=device), torch.randn(5, 4, device=device)
    expected = [rotate(x, angles, False) for x in (q, k)]
    flag_gems.apply_rotary_pos_emb(q, k, angles.cos(), angles.sin(), None, False, True)
    assert_close([q, k], expected)


def test_vllm_attends_to_the_float8_cache_that_it_wrote(device):
    rows, keys, pages = [3, 2], [7, 1], torch.tensor([[2, 0], [1, -1]], device=device).int()
    q, (k, v) = torch.randn(5, 4, 16, device=device), torch.randn(2, 8, 2, 16, device=device)
    caches = torch.full((2, 3, 4, 2, 16), math.nan, device=device).to(torch.float8_e4m3fn)
    slots = torch.tensor([8, 9, 10, 11, 0, 1, 2, 4], device=device)
    scales = torch.tensor([[0.5, 0.03], [0.1, 2.0]], device=device)
    vllm.reshape_and_cache_flash(k, v, *caches, slots, "fp8", *scales)
    k, v = (
        (x / by[:, None]).to(caches.dtype).float() * by[:, None]
        for x, by in zip((k, v), scales, strict=True)
    )
    out, sinks = torch.empty_like(q), torch.tensor([0, -math.inf, 3, -1], device=device)
    ours = vllm.flash_attn_varlen_func(
        q=q, k=caches[0], v=caches[1], out=out, cu_seqlens_q=starts_of(rows, device),
        max_seqlen_q=3, seqused_k=torch.tensor(keys, device=device).int(), max_seqlen_k=7,
        softmax_scale=0.3, causal=True, alibi_slopes=None, window_size=[-1, -1], block_table=pages,
        softcap=0, scheduler_metadata=None, fa_version=3, q_descale=scales[1].expand(2, 2),
        k_descale=scales[0].expand(2, 2), v_descale=scales[1].expand(2, 2), num_splits=4,
        s_aux=sinks, return_softmax_lse=True,
    )  # fmt: skip
    parts = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
    options = {"right": 0, "scale": 0.3, "sinks": sinks, "empty": -math.inf}
    results, sums = zip(*(attend(*each, **options) for each in parts), strict=True)
    assert ours[0] is out
    assert_close(ours, (torch.cat(results), torch.cat(sums, 1)))


def assert_same_with_gradients(ours, theirs, leaves):
    assert_close(ours, theirs)
    seeds = [torch.randn_like(each) for each in theirs]
    assert_close(*(torch.autograd.grad(each, leaves, seeds) for each in (ours, theirs)))


def test_flash_attn_func_and_its_gradients(device):
    q = torch.randn(2, 9, 4, 16, device=device, requires_grad=True)
    kv = torch.randn(2, 6, 2, 2, 16, device=device, requires_grad=True)
    slopes = torch.rand(4, device=device)
    *ours, probabilities = flash_attn.flash_attn_kvpacked_func(
        q, kv, 0.0, 0.4, True, (3, -1), 2.0, slopes, False, True
    )
    rows = zip(q, *kv.unbind(2), strict=True)
    theirs = stacked(attend(*each, 3, 0, 2, slopes, scale=0.4, empty=math.inf) for each in rows)
    assert probabilities.numel() == 0 and theirs[1].isinf().any()
    assert_same_with_gradients(ours, list(theirs), (q, kv))


@pytest.mark.slow
@pytest.mark.slow
def test_flash_attn_varlen_func_and_its_gradients(device):
    rows, keys = [5, 0, 11, 4], [7, 3, 11, 2]
    q, k, v = (
        torch.randn(*shape, 16, device=device, requires_grad=True)
        for shape in ((20, 4), (23, 2), (23, 2))
    )
    starts = starts_of(rows, device), starts_of(keys, device)
    ours = flash_attn.flash_attn_varlen_func(
        q, k, v, *starts, 11, torch.tensor(11), causal=True, return_attn_probs=True
    )
    parts = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
    results, sums = zip(*(attend(*each, right=0, empty=math.inf) for each in parts), strict=True)
    assert_same_with_gradients(ours[:2], (torch.cat(results), torch.cat(sums, 1)), (q, k, v))


@pytest.mark.parametrize("paged", [False, True])
def test_flash_attn_appends_to_a_cache(device, paged):
    q, (k, v) = torch.randn(2, 2, 4, 16, device=device), torch.randn(2, 2, 2, 2, 16, device=device)
    lengths, first, rows = [7, 3], [0, 0] if paged else [2, 1], [2, 0]
    caches, angles = torch.randn(2, 3, 12, 2, 16, device=device), torch.randn(12, 4, device=device)
    caches[:, 2, 7:] = caches[:, 0, 3:] = math.nan
    expected, results = caches.clone(), []
    for n, (row, start, end) in enumerate(zip(rows, first, lengths, strict=True)):
        turns = angles[end : end + 2]
        expected[:, row, end : end + 2] = torch.stack([rotate(k[n], turns, paged), v[n]])
        turned = rotate(q[n], turns if paged else turns[:1], paged)
        results.append(attend(turned, *expected[:, row, start : end + 2], right=0 if paged else -1))
    lengths, first, rows = (torch.tensor(x, device=device).int() for x in (lengths, first, rows))
    options = {"cache_batch_idx": rows, "cache_leftpad": first, "rotary_interleaved": False}
    if paged:
        options = {"block_table": rows[:, None] * 3 + torch.arange(3).to(rows), "causal": True}
    given = caches.view(2, 9, 4, 2, 16) if paged else caches
    ours = flash_attn.flash_attn_with_kvcache(
        q, *given, k, v, angles.cos(), angles.sin(), lengths, return_softmax_lse=True, **options
    )
    assert_close((*ours, caches), (*stacked(results), expected), equal_nan=True)


def test_flag_gems_attention(device):
    q, cache = torch.randn(2, 1, 4, 24, device=device), torch.randn(4, 8, 1, 24, device=device)
    pages, lengths = torch.tensor([[3, 1], [0, 2]], device=device), [13, 5]
    keys = [cache[row].flatten(0, 1)[:n] for row, n in zip(pages, lengths, strict=True)]
    lengths = torch.tensor(lengths, device=device)
    ours = flag_gems.flash_mla(q, pages, cache, 16, 8, 2, 1, lengths, 4, 1, 24, 16, True)
    assert_close(ours, stacked(attend(x, k, k[..., :16]) for x, k in zip(q, keys, strict=True))[0])
    k = cache[:2]
    ours = flag_gems.flash_attention_forward(
        q, k, k, None, None, 1, 8, 0.0, False, False, scale=0.5, window_size_left=3
    )
    assert len(ours) == 5
    assert_close(
        ours[:2], stacked(attend(x, y, y, 3, scale=0.5) for x, y in zip(q, k, strict=True))
    )


@pytest.mark.slow
@pytest.mark.slow
def test_they_trace_with_no_graph_break():
    def step(x, weight, cache, positions):
        normed, gated = torch.empty_like(x), x.new_empty(3, 8)
        vllm.rms_norm(normed, x, weight, 1e-6)
        vllm.silu_and_mul(gated, normed)
        vllm.rotary_embedding(positions, gated, None, 4, cache, True)
        return gated

    def attention(qkv):
        return flash_attn.flash_attn_qkvpacked_func(qkv, causal=True)

    given = torch.randn(3, 16), torch.randn(16), torch.randn(5, 4), torch.tensor([4, 0, 1])
    assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(*given), step(*given))
    qkv = torch.randn(1, 5, 3, 2, 8, requires_grad=True)
    ours = torch.compile(attention, backend="aot_eager", fullgraph=True)(qkv)
    assert_same_with_gradients([ours[0]], [attend(*qkv[0].unbind(1), right=0)[0]], qkv)


X, STARTS = torch.zeros(1, 3, 2, 8), torch.tensor([0, 3])


def varlen(**options):
    vllm.flash_attn_varlen_func(X[0], X[0], X[0], 3, STARTS, 3, STARTS, **options)


def learn_slopes():
    slopes = torch.ones(2, requires_grad=True)
    flash_attn.flash_attn_func(X, X, X, alibi_slopes=slopes).sum().backward()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: flash_attn.flash_attn_func(X, X, X, 0.1), "dropout_p is not supported"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(X[0]), "a packed tensor"),
        (lambda: flash_attn.flash_attn_with_kvcache(X, X, X, X, X), "need cache_seqlens"),
        (lambda: varlen(q_v=X[0]), "q_v is not supported"),
        (lambda: varlen(cp_world_size=2), "cp_world_size is not supported"),
        (lambda: varlen(out=X[0, :1]), "out must be"),
        (lambda: vllm.silu_and_mul(X.clone(), X), "another shape"),
        (lambda: vllm.rotary_embedding(STARTS, X[0, 0], None, 3, X[0, 0], True), "no heads of 3"),
        (learn_slopes, "q, k and v alone"),
    ],
)
def test_what_cannot_be_done_is_named(call, words):
    with pytest.raises(es.Error, match=words):
        call()
