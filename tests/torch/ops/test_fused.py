import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import einsmith as es
from einsmith.torch import ops
from tests.torch.ops.references import attend


def test_gated_activations_and_their_gradients(device):
    x = torch.randn(3, 5, 48, device=device, requires_grad=True)
    gate, up = x.chunk(2, -1)
    ours, theirs = ops.silu_and_mul(x), F.silu(gate) * up
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y, x, up.detach()) for y in (ours, theirs)))
    for form in ("none", "tanh"):
        assert_close(ops.gelu_and_mul(gate, up[0], form), F.gelu(gate, approximate=form) * up[0])


def test_norms_with_a_residual(device):
    x, residual = torch.randn(2, 7, 4, 10, device=device, dtype=torch.bfloat16)
    weight, bias = torch.randn(2, 4, 10, device=device, dtype=torch.bfloat16)
    total = x.double() + residual
    expected = F.layer_norm(total, (4, 10), weight.double(), bias.double(), 0.1)
    assert_close(ops.skip_layer_norm(x, residual, (4, 10), weight, bias, 0.1), expected.bfloat16())

    total = total.bfloat16()
    results = ops.fused_add_rms_norm(x, residual, (4, 10), weight, 0.1)
    assert results[0] is x and results[1] is residual
    assert torch.equal(residual, total)
    assert_close(x, F.rms_norm(total.double(), (4, 10), weight.double(), 0.1).bfloat16())


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_is_a_complex_product(device, interleaved):
    q, k = torch.randn(2, 2, 5, 3, 8, device=device)
    angles = torch.randn(9, 4, device=device)
    positions = torch.randint(9, (2, 5), device=device) if interleaved else None
    turns = (1j * (angles[positions] if interleaved else angles[:5])).exp()[..., None, :]

    def expected(x):
        parts = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        y = torch.view_as_real(torch.complex(*parts) * turns)
        return (y if interleaved else y.mT).flatten(-2)

    ours = ops.apply_rotary_pos_emb(q, k, angles.cos(), angles.sin(), positions, interleaved)
    assert_close(ours, (expected(q), expected(k)))


def test_cache_writes_touch_their_slots_alone(device):
    key, value = torch.randn(2, 6, 2, 8, device=device)
    slots = torch.tensor([9, -1, 0, 4, 7], device=device)
    shapes = (3, 2, 2, 4, 4), (3, 2, 8, 4), (3, 4, 2, 8), (3, 4, 2, 8), (3, 4, 11)
    caches = [torch.randn(shape, device=device) for shape in shapes]
    expected = [cache.clone() for cache in caches]
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, at = divmod(slot, 4)
            expected[0][block, :, :, at] = key[token].view(2, 2, 4)
            expected[1][block, :, :, at] = value[token]
            expected[2][block, at], expected[3][block, at] = key[token], value[token]
            expected[4][block, at] = torch.cat([key[token, 0], value[token, 1, :3]])
    ops.reshape_and_cache(key, value, *caches[:2], slots)
    ops.reshape_and_cache_flash(key, value, *caches[2:4], slots)
    ops.concat_and_cache_mla(key[:, 0], value[:, 1, :3], caches[4], slots)
    assert_close(caches, expected, rtol=0, atol=0)


def test_a_float8_cache_is_scaled_and_saturates(device):
    x, scale = torch.randn(8, 2, 16, device=device) * 100, torch.tensor([0.25], device=device)
    caches = torch.zeros(2, 2, 4, 2, 16, dtype=torch.uint8, device=device)
    ops.reshape_and_cache_flash(x, x, *caches, torch.arange(8, device=device), "fp8", scale, 2.0)
    expected = torch.stack([x * 4, x / 2]).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(caches.flatten(1, 2), expected.view(torch.uint8))


@pytest.mark.slow
def test_padded_attention_with_every_option(device):
    q, (k, v) = (
        torch.randn(2, 37, 4, 16, device=device),
        torch.randn(2, 2, 30, 2, 16, device=device),
    )
    slopes = torch.rand(4, device=device)
    ours = ops.flash_attention_forward(q, k, v, window_size=(9, 2), softcap=3, alibi_slopes=slopes)
    rows = [attend(*each, 9, 2, 3, slopes) for each in zip(q, k, v, strict=True)]
    assert_close(ours, tuple(map(torch.stack, zip(*rows, strict=True))))


def test_a_single_query_keeps_the_digits_of_its_scores(device):
    q, k, v = ((torch.randn(1, n, 1, 64, device=device) * 3).bfloat16() for n in (1, 300, 300))
    _, logsumexp = ops.flash_attention_forward(q, k, v)
    # The weights may be rounded to 8 bits. Scores of about 25 would be off by 0.06.
    assert_close(logsumexp[0], attend(q[0], k[0], v[0])[1], rtol=0, atol=2**-8)


def test_packed_sequences_do_not_see_each_other(device):
    rows, keys = [5, 0, 33, 9], [12, 3, 33, 4]
    q, (k, v) = torch.randn(47, 4, 16, device=device), torch.randn(2, 52, 2, 16, device=device)
    starts = [torch.tensor([0, *n], device=device).cumsum(0).int() for n in (rows, keys)]
    ours = ops.flash_attn_varlen_func(
        q, k, v, 33, starts[0], 33, starts[1], causal=True, return_softmax_lse=True
    )
    parts = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
    results, sums = zip(*(attend(*each, right=0) for each in parts), strict=True)
    assert_close(ours, (torch.cat(results), torch.cat(sums, 1)))


@pytest.mark.slow
def test_paged_attention_reads_nothing_past_a_length(device):
    lengths, pages = [21, 7], [[5, 0, 3], [2, -1, 99]]
    q, cache = torch.randn(2, 2, 8, 24, device=device), torch.randn(6, 8, 1, 24, device=device)
    cache[3, 5:] = cache[2, 7:] = math.nan
    keys = cache[[5, 0, 3]].flatten(0, 1)[:21], cache[2, :7]
    expected = [attend(x, k, k[..., :16], right=0)[0] for x, k in zip(q, keys, strict=True)]
    lengths, pages, starts = (torch.tensor(x, device=device) for x in (lengths, pages, [0, 2, 4]))
    assert_close(ops.flash_mla(q, pages, cache, lengths, 16), torch.stack(expected))
    with pytest.raises(IndexError):
        ops.flash_mla(q, pages.clamp(0, 5), cache, lengths + 4, 16)
        es.synchronize()
    options = {"seqused_k": lengths, "block_table": pages, "causal": True}
    ours = ops.flash_attn_varlen_func(
        q.flatten(0, 1), cache, cache[..., :16], 2, starts, 21, **options
    )
    assert_close(ours, torch.cat(expected))


def test_they_trace_with_no_graph_break():
    def step(x, residual, weight, cache, slots):
        x, _ = ops.fused_add_rms_norm(ops.silu_and_mul(x), residual, 8, weight)
        ops.concat_and_cache_mla(x[0, :, 0], x[0, :, 1], cache, slots)
        return ops.flash_attention_forward(x, x, x, causal=True)

    shapes = (1, 3, 2, 16), (1, 3, 2, 8), (8,), (2, 2, 16)
    ours = [*map(torch.randn, shapes), torch.tensor([3, 0, 1])]
    theirs = [each.clone() for each in ours]
    assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(*ours), step(*theirs))
    assert_close(ours, theirs)


X = torch.zeros(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.silu_and_mul(X[..., :5]), es.ShapeError, "no halves"),
        (lambda: ops.gelu_and_mul(X, X, "fast"), es.ProgramError, "'none' or 'tanh'"),
        (lambda: ops.fused_add_rms_norm(X, X[0], 8, X[0, 0]), es.ShapeError, "normalized"),
        (lambda: ops.fused_add_rms_norm(X, X, 8, X[0, 0]), es.ShapeError, "one tensor"),
        (lambda: ops.apply_rotary_pos_emb(X, X, X[0], X[0]), es.ShapeError, "do not fit"),
        (lambda: ops.flash_attention_forward(X[None], *[X[None, :, :2]] * 2), es.Error, "groups"),
        (lambda: self_attention(alibi_slopes=torch.ones(2)), es.ShapeError, "broadcast"),
        (lambda: self_attention(window_size=3), es.ProgramError, "a pair"),
        (lambda: write_row(6), IndexError, "out of range"),
        (lambda: write_row(0, "int4"), es.ProgramError, "kv_cache_dtype"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def self_attention(**options):
    ops.flash_attention_forward(X[None], X[None], X[None], **options)


def write_row(slot, *options):
    ops.concat_and_cache_mla(X[0, :, :5], X[0, :, 5:], X.clone(), torch.tensor([slot]), *options)
