"""Quantised products: scales for blocks, ATen's packed weights, and torchao's weight-only forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import einsmith.torch
from tests.torch.compile.support import assert_same, compiled, strict

pytestmark = strict
aten, E4M3 = torch.ops.aten, torch.float8_e4m3fn


def float8(*shape, device="cpu"):
    return torch.randn(shape, device=device).to(E4M3)


def spread(scales, height, rows):
    return scales.repeat_interleave(height, 0)[:rows].repeat_interleave(128, 1)


def by_repeating(a, sa, b, sb):
    return (a.float() * spread(sa, 1, len(a))) @ (b.float() * spread(sb, 128, len(b))).T


def by_reshaping(a, sa, b, sb):
    left = a.bfloat16().unflatten(1, (-1, 128)) * sa.bfloat16()[..., None]
    right = b.bfloat16().view(len(sb), 128, -1, 128) * sb.bfloat16()[:, None, :, None]
    return F.linear(left.flatten(1), right.view(b.shape))


def by_blocks(a, sa, b, sb):
    sums = torch.einsum("mjk,njk->mnj", *(x.float().unflatten(1, (-1, 128)) for x in (a, b)))
    return (sums * sa[:, None] * sb.repeat_interleave(128, 0)).sum(-1)


def by_scaled_mm(a, sa, b, sb):
    return torch._scaled_mm(a, b.T, sa, sb.T, out_dtype=torch.bfloat16)


@pytest.mark.parametrize("product", [by_repeating, by_reshaping, by_blocks, by_scaled_mm])
def test_block_scales_leave_one_kernel_on_the_float8_unit(product):
    with torch.device("meta"):
        a, b = torch.empty(2, 1024, 2048, dtype=E4M3)
        sa, sb = torch.empty(16, 1024).T, torch.empty(8, 16)
    function, report = compiled(product, target="cuda:sm_90")
    function(a, sa, b, sb)
    (kernel,) = report.kernels
    assert kernel.launches == 1 and "f32.e4m3.e4m3" in kernel.source and not report.fallbacks


@pytest.mark.parametrize("by_recipe", [False, True])
@pytest.mark.parametrize("heights", [(1, 128), (128, 1), (1, 1)])
def test_scaled_mm_with_blocks(device, heights, by_recipe):
    a, b = float8(128, 512, device=device), float8(256, 512, device=device)
    sa, sb = (
        torch.rand(4, len(x), device=device).T if height == 1 else torch.rand(len(x) // 128, 4)
        for x, height in zip((a, b), heights, strict=True)
    )
    sa, sb = sa.to(device), sb.to(device)
    exact = (a.double() * spread(sa, heights[0], 128)) @ (
        b.double() * spread(sb, heights[1], 256)
    ).T

    def with_recipes(a, sa, b, sb):
        kinds = {1: F.ScalingType.BlockWise1x128, 128: F.ScalingType.BlockWise128x128}
        sa, sb = (x if height == 1 else x.T for x, height in zip((sa, sb), heights, strict=True))
        return F.scaled_mm(a, b.T, sa, kinds[heights[0]], sb, kinds[heights[1]])

    with einsmith.torch.use(only=["_scaled_mm", "_scaled_mm_v2"]) as log:
        result = (with_recipes if by_recipe else by_scaled_mm)(a, sa, b, sb)
    assert log.served.total() == 1, log
    assert_same(result.double(), exact, 2**-8)


def levels(rows, depth, group, device="cpu", dtype=torch.bfloat16):
    """Levels from 0 to 15, ATen's pairs of a scale and a zero, and the weights that they mean."""
    q = torch.randint(16, (rows, depth), dtype=torch.int32, device=device)
    pairs = torch.randn(depth // group, rows, 2, device=device).to(dtype)
    scales, zeros = pairs.double().repeat_interleave(group, 0).permute(2, 1, 0)
    return q, pairs, (q - 8) * scales + zeros


def in_tiles(q, tiles):
    if q.is_cuda:
        return aten._convert_weight_to_int4pack((q[:, ::2] << 4 | q[:, 1::2]).byte(), tiles)
    # ATen packs so only on a GPU: tile, row, run of tiles, word, pair, lane, half.
    fields = q.view(len(q) // 8, 8, -1, tiles // 2, 4, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
    words = (fields.flatten(-2) << torch.arange(0, 32, 4)).sum(-1)
    return words.flatten(2, 3).int().contiguous()


@pytest.mark.parametrize(
    ("rows", "tiles", "group"), [(1, 8, 128), (3, 4, 128), (2, 8, 32), (70, 2, 256)]
)
def test_tile_packed_weights(device, rows, tiles, group):
    q, pairs, weights = levels(40, 1024, group, device)
    x = torch.randn(rows, 1024, device=device).bfloat16()
    function, report = compiled(lambda x, w, pairs: aten._weight_int4pack_mm(x, w, group, pairs))
    assert_same(function(x, in_tiles(q, tiles), pairs).double(), x.double() @ weights.T, 2**-7)
    assert not report.fallbacks


def test_tile_packed_weights_of_run_time_sizes(device):
    function, report = compiled(lambda *a: aten._weight_int4pack_mm(*a[:2], 128, a[2]), True)
    for rows, width, tiles in [(3, 40, 8), (70, 56, 8), (9, 40, 4)]:
        q, pairs, weights = levels(width, 1024, 128, device)
        x = torch.randn(rows, 1024, device=device).bfloat16()
        assert_same(function(x, in_tiles(q, tiles), pairs).double(), x.double() @ weights.T, 2**-7)
    assert not report.fallbacks


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX"
)
@pytest.mark.parametrize(("rows", "width"), [(1, 128), (20, 80), (3, 16)])
def test_panel_packed_weights(rows, width):
    q, pairs, weights = levels(width, 256, 64, dtype=torch.float32)
    x, packed = torch.randn(rows, 256), aten._convert_weight_to_int4pack_for_cpu(q, 1)
    function, report = compiled(lambda *a: aten._weight_int4pack_mm_for_cpu(*a[:2], 64, a[2]))
    assert_same(function(x, packed, pairs).double(), x.double() @ weights.T, 1e-5)
    assert not report.fallbacks


@pytest.fixture
def mslk():
    """The schema of MSLK's operator, which torchao's default int4 format calls, with no kernel."""
    if hasattr(torch.ops.mslk, "bf16i4bf16_rowwise"):
        pytest.skip("MSLK itself is loaded")
    with torch.library._scoped_library("mslk", "FRAGMENT") as library:
        library.define("bf16i4bf16_rowwise(Tensor X, Tensor W, Tensor s, Tensor z) -> Tensor")
        library.impl("bf16i4bf16_rowwise", lambda x, w, *_: x.new_empty(len(x), len(w)), "Meta")
        yield


def test_torchao_default_int4(device, mslk):
    workflows = pytest.importorskip("torchao.quantization.quantize_.workflows")
    q, pairs, weights = levels(48, 512, 128, device)
    packed = ((q[:, ::2] - 8) & 15 | (q[:, 1::2] - 8) << 4).to(torch.int8)
    scales, zeros = pairs.permute(2, 0, 1).contiguous()
    weight = workflows.Int4Tensor(packed, scales, zeros, [1, 128], q.shape)
    x = torch.randn(3, 512, device=device).bfloat16()
    function, report = compiled(lambda x: F.linear(x, weight))
    assert_same(function(x).double(), x.double() @ weights.T, 2**-7)
    assert not report.fallbacks


@pytest.mark.parametrize("form", ["int8", "intx", "float8", "tile-packed int4"])
def test_torchao_weight_only(device, form):
    ao = pytest.importorskip("torchao.quantization")
    if device == "cpu" and form == "tile-packed int4":
        pytest.skip("only a GPU packs so")
    config = {
        "int8": ao.Int8WeightOnlyConfig(),
        "intx": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "float8": ao.Float8WeightOnlyConfig(),
        "tile-packed int4": ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
    }[form]
    config.set_inductor_config = False
    model = nn.Sequential(nn.Linear(256, 384), nn.ReLU(), nn.Linear(384, 48, bias=False))
    ao.quantize_(model.to(device, torch.bfloat16), config)
    x = torch.randn(2, 3, 256, device=device).bfloat16()
    function, report = compiled(model)
    with torch.no_grad():
        assert_same(function(x), model(x), 2**-6)
    assert report.served and not report.fallbacks


@pytest.mark.parametrize("form", ["int8", "tile-packed"])
def test_many_rows_unpack_their_weights_in_the_one_kernel(form):
    def linear(x, q, words, pairs):
        x = F.pad(x, (0, 0))  # as torchao does
        if form == "int8":
            return aten._weight_int8pack_mm(x, q, pairs[0, :, 0])
        return aten._weight_int4pack_mm(x, words, 128, pairs)

    with torch.device("meta"):
        x, pairs = torch.empty(512, 2048).bfloat16(), torch.empty(16, 4096, 2).bfloat16()
        q, words = torch.empty(4096, 2048).char(), torch.empty(512, 16, 32, 4).int()
    function, report = compiled(linear, target="cuda:sm_90")
    function(x, q, words, pairs)
    (kernel,) = report.kernels
    assert kernel.launches == 1 and "wgmma.mma_async" in kernel.source
    assert report.served.total() == 1 and not report.fallbacks
