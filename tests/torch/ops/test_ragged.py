"""Batches of one long and many short sequences, which are cut into items of even work."""

import math

import pytest
import torch
from torch.testing import assert_close

import einsmith as es
from einsmith.torch.eager_ops.kernels import kernel_count
from einsmith.torch.ops import attention, flash_attn, vllm
from tests.torch.ops.references import attend

LENGTHS = [3, 0, 9001, 257, 1, 40, 700, 256]


def starts_of(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def paged(lengths, size, width, dtype, device):
    """Each sequence's keys and values, the caches and their table. What is unused is NaN."""
    counts = [-(-n // size) for n in lengths]
    order = torch.randperm(sum(counts), device=device).split(counts)
    table = torch.full((len(lengths), max(counts) + 2), -1, dtype=torch.int32, device=device)
    caches = torch.full((2, sum(counts), size, 2, width), math.nan, dtype=dtype, device=device)
    own = [torch.randn(2, n, 2, width, device=device).to(dtype) for n in lengths]
    for row, pages, each in zip(table, order, own, strict=True):
        row[: len(pages)], at = pages, torch.arange(each.shape[1], device=device)
        caches[:, pages[at // size], at % size] = each
    return own, caches, table


def types(device):
    """A GPU's quickest kernel takes 16 bits."""
    if torch.device(device).type == "cuda":
        return torch.float16, {"atol": 2e-3, "rtol": 2e-3}
    return torch.float32, {}


@pytest.fixture
def scratch(monkeypatch):
    """The shapes of the items' results."""
    shapes, finish = [], attention._finish

    def noted(parts, *call):
        shapes.append(parts[1][0].shape)
        return finish(parts, *call)

    monkeypatch.setattr(attention, "_finish", noted)
    return shapes


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(("size", "rows", "left"), [(16, 1, -1), (24, 2, 1000), (64, 3, -1)])
def test_a_paged_cache_is_split_along_its_keys(device, scratch, size, rows, left):
    dtype, close = types(device)
    own, caches, table = paged(LENGTHS, size, 64, dtype, device)
    q = torch.randn(len(LENGTHS), rows, 8, 64, device=device).to(dtype) * 2
    ours = flash_attn.flash_attn_with_kvcache(
        q,
        *caches,
        cache_seqlens=torch.tensor(LENGTHS, device=device).int(),
        block_table=table,
        causal=True,
        window_size=(left, -1),
        return_softmax_lse=True,
    )
    each = (attend(x, *kv, left, 0, empty=math.inf) for x, kv in zip(q, own, strict=True))
    assert_close(ours, tuple(map(torch.stack, zip(*each, strict=True))), **close)
    assert scratch[0][0] > len(LENGTHS)


@pytest.mark.slow
def test_packed_keys_with_sinks_slopes_and_spare_tokens(device):
    (dtype, close), rows = types(device), [1, 2, 4, 0, 1, 3, 1, 1]
    q = torch.randn(sum(rows) + 2, 4, 32, device=device).to(dtype)
    k, v = torch.randn(2, sum(LENGTHS), 2, 32, device=device).to(dtype)
    sinks, slopes = torch.randn(4, device=device) + 4, torch.rand(4, device=device) / 500
    sizes = 4, starts_of(rows, device), max(LENGTHS), starts_of(LENGTHS, device)
    options = {"s_aux": sinks, "alibi_slopes": slopes, "return_softmax_lse": True}
    result, logsumexp = vllm.flash_attn_varlen_func(q, k, v, *sizes, causal=True, **options)
    parts = zip(q[:-2].split(rows), k.split(LENGTHS), v.split(LENGTHS), strict=True)
    results, sums = zip(*(attend(*x, -1, 0, 0, slopes, sinks=sinks) for x in parts), strict=True)
    assert_close(
        (result[:-2], logsumexp[:, :-2]), (torch.cat(results), torch.cat(sums, 1)), **close
    )
    assert not result[-2:].any() and not logsumexp[:, -2:].any()


def test_one_prompt_among_decoding_sequences_pads_none_to_its_length(device, scratch):
    (dtype, close), rows, keys = types(device), [1, 600, 0, 1, 128, 1], [90, 650, 5, 1, 128, 300]
    own, caches, table = paged(keys, 16, 32, dtype, device)
    q = torch.randn(sum(rows), 4, 32, device=device).to(dtype)
    used = torch.tensor(keys, device=device).int()
    ours = vllm.flash_attn_varlen_func(
        q, *caches, 600, starts_of(rows, device), 650, None, used, causal=True, block_table=table
    )
    exact = [attend(x, *kv, right=0)[0] for x, kv in zip(q.split(rows), own, strict=True)]
    assert_close(ours, torch.cat(exact), **close)
    ((items, _, each, _),) = scratch
    assert items * each <= sum(rows) + 128 * len(rows)


@pytest.mark.slow
def test_other_lengths_need_no_new_kernel_and_bad_ones_are_named(device):
    def call(lengths, spoil=lambda table, used: None):
        _, caches, table = paged(lengths, 16, 32, torch.float32, device)
        q = torch.randn(len(lengths), 4, 32, device=device)
        used, starts = torch.tensor(lengths, device=device), starts_of([1] * len(lengths), device)
        spoil(table, used)
        longest = max(lengths) + 100
        vllm.flash_attn_varlen_func(q, *caches, 1, starts, longest, None, used, block_table=table)
        es.synchronize()

    lengths = [3000, *range(100, 400, 9)]
    call(lengths)
    before = kernel_count()
    call([3333, *range(50, 350, 9)])
    assert kernel_count() == before
    with pytest.raises(IndexError, match="entry of the block table"):
        call(lengths, lambda table, _: table[0, 187].fill_(10**6))
    with pytest.raises(IndexError, match=r"their maximum|block table"):
        call(lengths, lambda _, used: used[0].fill_(3101))
