"""Loop-to-instruction mappings: how many there are, that each is right, and what gets built."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import einsmith as es
from einsmith.backends.cuda.build import TritonBuilder
from einsmith.backends.registry import builder_for
from einsmith.codegen.access import positions
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.compiler.config import Config
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.instructions import instructions_for
from einsmith.devices.profiles import load_profile
from einsmith.ir.expr import Read
from einsmith.ir.walk import find
from einsmith.lower.tile import Loop
from einsmith.plan.contraction import contraction
from einsmith.plan.mapping import mappings
from tests.plan.plans import compiler_for, launches, normal

CONVOLUTIONS = {
    1: "y[N, K, P] +=! x[N, C, P + R] * w[K, C, R]",
    2: "y[N, K, P, Q] +=! x[N, C, P + R, Q + S] * w[K, C, R, S]",
    3: "y[N, K, O, P, Q] +=! x[N, C, O + T, P + R, Q + S] * w[K, C, T, R, S]",
}
PADDED = (
    "y[N, K, P, Q] +=! x[N, C, P * 2 + R - 1, Q + S - 1].pad(0) * w[K, C, R, S]"
    " where P in 3, Q in 6"
)
PRODUCT = "c[M, N] +=! a[M, K] * b[N, K]"


def group_of(compiler):
    (group,) = compiler.plan("full").groups
    return group


def is_strict(mapping, found):
    """AMOS's rule: each mapped loop has a partner that shares no tensor dimension with it."""
    reads = find(Read, *(product.fold for product in found.products))
    dimensions = [index.free for read in reads for index in read.indices]

    def has_partner(axis, others):
        return any(not any({axis, other} <= free for free in dimensions) for other in others)

    return all(
        all(has_partner(axis, mapping.depth) for axis in side)
        and all(has_partner(axis, side) for axis in mapping.depth)
        for side in (mapping.rows, mapping.cols)
    )


@pytest.mark.parametrize(("rank", "every", "strict"), [(1, 9, 6), (2, 49, 35), (3, 225, 180)])
def test_counts_match_amos(rank, every, strict):
    compiler = compiler_for(CONVOLUTIONS[rank], x=(2, 4, *[8] * rank), w=(5, 4, *[3] * rank))
    found = contraction(group_of(compiler))
    assert len(set(mappings(found))) == every
    assert sum(is_strict(mapping, found) for mapping in mappings(found)) == strict


def convolve_with(target, **fields):
    arrays = normal(0, x=(2, 3, 5, 6), w=(5, 3, 3, 3))
    config = Config("full", (TritonSchedule("contract", m=16, n=16, k=16, **fields),))
    got = target.call(target.op(PADDED, config=config.to_text()), **arrays)
    exact = F.conv2d(*(torch.tensor(a).double() for a in arrays.values()), stride=(2, 1), padding=1)
    np.testing.assert_allclose(got, exact, atol=1e-5)


@pytest.mark.sampled(4)
@pytest.mark.mostly_slow(8)
@pytest.mark.parametrize("number", range(49))
def test_every_mapping_of_a_convolution_is_right(target, number):
    group = group_of(compiler_for(PADDED, x=(2, 3, 5, 6), w=(5, 3, 3, 3)))
    mapping = mappings(contraction(group))[number]
    convolve_with(
        target,
        rows=positions(mapping.rows, group.axes),
        cols=positions(mapping.cols, group.axes),
        depth=positions(mapping.depth, group.reduced),
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"staged": ("pad", "pad")},
        {"staged": ("depth", "depth"), "tma": "all", "row_box": (2, 2, 4)},
        {"staged": ("lane", "lane"), "split": 3},
        {"rows": (1,), "cols": (0, 2, 3), "unroll": 3, "swizzle": 2, "resident": 1},
    ],
    ids=str,
)
def test_pre_passes_boxes_and_splits_are_right(target, fields):
    convolve_with(target, **{"rows": (0, 2, 3), "cols": (1,), "depth": (0,), **fields})


def test_a_tile_stored_in_halves_is_whole(target):
    a, b = normal(3, a=(70, 32), b=(200, 32)).values()
    schedule = TritonSchedule("contract", (0,), (1,), (0,), m=32, n=128, k=32, tma="halves")
    op = target.op(PRODUCT, config=Config("full", (schedule,)).to_text())
    assert ("tl.split" in op.source(target.put(a), target.put(b))) == (target.name != "cpu")
    np.testing.assert_allclose(target.call(op, a, b), a.astype(float) @ b.T, atol=2e-5)


def test_a_grouped_convolution_multiplies_within_its_groups():
    text = "y[K, P] +=! x[K // 16 * 8 + C, P + R] * w[K, C, R]"
    group = group_of(compiler_for(text, x=(32, 40), w=(64, 8, 3)))
    found = contraction(group)
    assert sorted(axis.extent for axis in (*found.rows, *found.cols)) == [16, 38]


def test_a_transposed_convolution_skips_the_taps_that_its_guard_zeroes():
    text = (
        "y[K, P] +=! x[C, (P + 1 - R) // 2].pad(0).when((P + 1 - R) % 2 == 0, 0) * w[C, K, R]"
        " where P in 56"
    )
    group = group_of(compiler_for(text, x=(32, 28), w=(32, 64, 4)))
    assert contraction(group)
    assert sorted(axis.extent for axis in group.reduced) == [2, 32]


def assemblies(compiler):
    """The last kernel of the default, and of Triton's default, as the assembler gets them."""
    tritons = Compiler(compiler.program, compiler.device, ["triton"])
    sources = {launches(each)[-1] for each in (compiler, tritons)}
    return [builder_for(s.language, compiler.device).assembly(s, compiler.device) for s in sources]


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("target_name", "dtype", "instruction"),
    [
        ("cuda:sm_90", "bfloat16", "wgmma.mma_async"),
        ("cuda:sm_90", "float8_e4m3fn", "e4m3.e4m3"),
        ("cuda:sm_90", "int8", "s32.s8.s8"),
        ("cuda:sm_80", "float16", "mma.sync"),
        ("rocm:gfx942", "float16", "v_mfma"),
        ("rocm:gfx1100", "float16", "v_wmma"),
    ],
)
def test_the_matrix_instruction_is_in_the_built_code(target_name, dtype, instruction):
    compiler = compiler_for(PRODUCT, target_name, dtype, a=(2048, 512), b=(2048, 512))
    assert len(launches(compiler)) == 1
    assert all(instruction in text for text in assemblies(compiler))


@pytest.mark.parametrize("tf32", [False, True])
def test_float32_meets_the_matrix_unit_only_on_request(tf32):
    compiler = compiler_for(PRODUCT, tf32=tf32, a=(2048, 256), b=(2048, 256))
    assert all(("tf32" in text) == tf32 for text in assemblies(compiler))


def test_explain_lists_the_candidates_and_the_choice():
    x, w = es.Spec("float16", (8, 64, 30, 30)), es.Spec("float16", (64, 64, 3, 3))
    text = es.op(CONVOLUTIONS[2], target="cuda:sm_90").explain(x, w)
    assert "wgmma" in text
    assert "49 candidates" in text
    assert text.count("<- chosen") == 1


TABLE = """version = 1
[wide_mma]
targets = ["cuda"]
meaning = "{meaning}"
shape = [16, 8, 64]
operands = ["float16"]
accumulator = "float32"
"""


def test_a_user_registers_an_instruction(tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text(TABLE.format(meaning=PRODUCT))
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(tmp_path / "mine.toml"))
    a, b = (each.astype(np.float16) for each in normal(1, a=(200, 128), b=(200, 128)).values())
    op = es.op(PRODUCT, target="cuda:interpreter")
    assert "wide_mma 16x8x64" in op.explain(a, b)
    np.testing.assert_allclose(op(a, b), a.astype(float) @ b.astype(float).T, rtol=1e-3, atol=1e-3)


def test_an_instruction_that_is_no_product_is_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text(TABLE.format(meaning="c[M, N] = a[M, N] + b[M, N]"))
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(tmp_path / "mine.toml"))
    with pytest.raises(es.TargetError, match=r"wide_mma.*must be a product"):
        es.op(PRODUCT)(**normal(1, a=(20, 8), b=(20, 8)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[16, 8, 64]", "[16, 8, inf]", "three positive integers"),
        ("[16, 8, 64]", "[16, 8]", "three positive integers"),
        ('["cuda"]', '"cuda"', "targets must be a list"),
        ("accumulator", "rate = []\naccumulator", "rate must be text"),
        ("accumulator", "acumulator", "unknown or missing 'acumulator'"),
        ("[wide_mma]", "stray = 3\n[wide_mma]", "must be a table"),
    ],
)
def test_a_malformed_instruction_is_refused_with_its_cause(tmp_path, monkeypatch, old, new, cause):
    (tmp_path / "mine.toml").write_text(TABLE.format(meaning=PRODUCT).replace(old, new))
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(tmp_path / "mine.toml"))
    with pytest.raises(es.TargetError, match=cause):
        instructions_for(load_profile("cuda", "sm_90"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rows": (5,)}, "axes"),
        ({"m": 0}, "positive"),
        ({"m": 48}, "powers of two"),
        ({"skeleton": "scan"}, "not a scan"),
        ({"instruction": "mfma"}, "mfma"),
        ({"row_box": (4,)}, "box"),
    ],
)
def test_a_config_for_something_else_is_refused(fields, cause):
    own = {
        "skeleton": "contract",
        "rows": (0,),
        "cols": (1,),
        "depth": (0,),
        "m": 16,
        "n": 16,
        "k": 16,
    }
    op = es.op(
        PRODUCT,
        target="cuda:sm_90",
        config=Config("full", (TritonSchedule(**own | fields),)).to_text(),
    )
    with pytest.raises(es.ProgramError, match=cause):
        op.source(normal(1, a=(20, 8), b=(20, 8)))


def test_no_loop_reloads_registers_that_a_running_product_reads():
    """Triton passes a reshaped box through registers, and would leave its product running."""
    compiler = compiler_for(
        CONVOLUTIONS[1].replace("C, P + R", "P + R, C"),
        dtype="float16",
        x=(16, 70, 128),
        w=(128, 128, 3),
    )
    tile = {"m": 128, "n": 128, "k": 64, "row_box": (2, 64), "tma": "all", "stages": 3, "warps": 8}
    schedule = TritonSchedule("contract", (0, 2), (1,), (1,), staged=("", "depth"), **tile)
    source = compiler.generate(Config("full", (schedule,))).launches[-1]
    ptx = TritonBuilder().assembly(source, compiler.device)
    assert re.search(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{", ptx)
    assert re.findall(r"wgmma\.wait_group\.sync\.aligned (\d)", ptx)[3] == "0"


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize(
    ("stride", "taps", "padding"), [(2, 4, 1), (2, 3, 0), (3, 5, 2), (4, 4, 0)]
)
def test_transposed_convolutions_are_right(target, stride, taps, padding):
    x, w = normal(2, x=(2, 18, 5, 9), w=(18, 7, taps, taps)).values()
    exact = F.conv_transpose2d(
        torch.tensor(x).double(), torch.tensor(w).double(), None, stride, padding
    )
    down, across = f"(P + {padding} - R)", f"(Q + {padding} - S)"
    text = (
        f"y[N, K, P, Q] +=! x[N, C, {down} // {stride}, {across} // {stride}].pad(0)"
        f".when([{down} % {stride} == 0, {across} % {stride} == 0], 0) * w[C, K, R, S]"
        f" where P in {exact.shape[2]}, Q in {exact.shape[3]}"
    )
    np.testing.assert_allclose(target.call(text, x, w), exact, atol=3e-5)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("split", [1, 3])
def test_a_guard_that_a_whole_tile_shares_ends_its_loop(target, split):
    """The first sample has no term at all, and what the guard hides is not finite."""
    arrays = normal(4, a=(4, 3, 20, 24), b=(4, 3, 24, 18))
    is_kept = np.arange(3) < np.arange(4)[:, None]
    exact = np.einsum("bj,bjmk,bjkn->bmn", is_kept, *(a.astype(float) for a in arrays.values()))
    arrays["a"][~is_kept], arrays["b"][~is_kept] = np.inf, np.nan
    text = "y[B, M, N] +=! (a[B, J, M, K] * b[B, J, K, N]).when(J < B, 0)"
    compiler = compiler_for(text, target.name, **arrays)
    (group,) = compiler.plan("full").groups
    tiled = next(s for s in compiler.space(group).general if s.skeleton == "contract")
    config = Config("full", (replace(tiled, depth=(1,), staged=(), unroll=1, split=split),))
    (loop,) = (step for step in compiler.kernels(config)[0][0].body if isinstance(step, Loop))
    assert not isinstance(loop.stop, int)
    result = target.call(target.op(text, config=config.to_text()), **arrays)
    np.testing.assert_allclose(result, exact, atol=2e-5)
