"""Split float32 products keep the reference's float32 bound, on any data."""

import numpy as np
import pytest

import einsmith as es
from einsmith.compiler.config import Config
from einsmith.reference.sampling import expect

random = np.random.default_rng()
ON_MATRIX_UNITS = pytest.mark.parametrize(
    "target", ["cuda:interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
PRODUCT = "c[M, N] +=! a[M, K] * b[N, K]"
LARGEST = np.finfo(np.float32).max
PROGRAMS = {
    "linear": (PRODUCT, (136, 160), (72, 160)),
    "odd and batched": ("c[B, M, N] +=! a[B, K, M] * b[B, K, N]", (3, 75, 67), (3, 75, 53)),
    "shallow": (PRODUCT, (72, 32), (40, 32)),
    "deep": (PRODUCT, (24, 1100), (40, 1100)),
    "siblings": (
        "p[M, N] +=! a[M, K] * b[N, K] where N in 48; q[M, N] +=! a[M, K] * b[N + 48, K];"
        "c[M, N] = max(p[M, N], 0) + q[M, N]",
        (80, 96),
        (96, 96),
    ),
    "computed": ("c[M, N] +=! a[M, K] * abs(b[N, K]).when(K <= N + 30, 0)", (64, 96), (48, 96)),
    "guarded": ("c[M, N] +=! a[M, K] * (0 if K > N + 30 else b[N, K])", (64, 96), (48, 96)),
    "convolution": (
        "c[B, F, P] +=! a[B, C, 2 * P + R - 1].pad(0) * b[F, C, R] where P in 40",
        (3, 40, 80),
        (48, 40, 3),
    ),
}


def normal(shape):
    return random.standard_normal(shape)


def spread(low, high):
    return lambda shape: normal(shape) * 2.0 ** random.integers(low, high, shape)


def sprinkled(*values):
    def make(shape):
        array = normal(shape).round(1)  # with zeros, and with numbers that have no low parts
        for value in values * 2:
            array[tuple(map(random.integers, shape))] = value
        return array

    return make


def lopsided(shape):
    """In a product of two, one term is 1, and a matrix unit that aligns to it drops the rest."""
    array = np.full(shape, 0.999 * 2**-12.5)
    array[..., 0] = 1
    return array


DATA = {
    "lopsided": (lopsided, lopsided),
    "normal": (normal, normal),
    "offset": (lambda shape: 1000 + normal(shape), lambda shape: 1 + normal(shape) / 1000),
    "constant": (lambda shape: np.full(shape, 1 / 3), lambda shape: np.full(shape, 0.7)),
    "wide rows": (spread(-30, 30), spread(-30, 30)),
    "subnormal by huge": (spread(-150, -120), spread(80, 100)),
    "huge by subnormal": (spread(100, 125), spread(-150, -120)),
    "tiny": (spread(-80, -60), spread(-80, -60)),
    "large sums": (spread(36, 44), spread(36, 44)),
    "largest": (sprinkled(LARGEST, -LARGEST), lambda shape: normal(shape) / 64),
    "not finite": (sprinkled(np.inf, -np.inf, np.nan), sprinkled(np.inf, np.nan)),
}


def split_ops(target, text, arrays, **options):
    """The op under the best split schedule of each emitter, and its program."""
    variant = es.op(text, target=target.name, **options)._variant(arrays)
    (group,) = variant.compiler.plan("full").groups
    split = [s for s in variant.compiler.ranking(group) if s.instruction.endswith("split")]
    best = {s.emitter: s for s in reversed(split)}.values()
    fitting = [*filter(variant.compiler.space(group).accepts, best)]
    assert fitting
    for schedule in fitting:
        config = Config("full", (schedule,)).to_text()
        yield target.op(text, config=config, **options), variant.compiler.program


def made(makers, shapes):
    return {n: make(s).astype(np.float32) for n, make, s in zip("ab", makers, shapes, strict=True)}


@pytest.mark.sampled(3)
@ON_MATRIX_UNITS
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_data_meets_the_bound(target, name):
    text, *shapes = PROGRAMS[name]
    for op, program in split_ops(target, text, made(DATA["normal"], shapes)):
        for kind, makers in DATA.items():
            arrays = made(makers, shapes)
            expected = expect(program, arrays)["c"]
            assert expected.accepts(target.call(op, **arrays)).all(), kind


@ON_MATRIX_UNITS
def test_exact_products_stay_exact_and_lost_sums_stay_apart(target):
    shapes = (128, 128), (128, 128)
    bits = random.integers(0, 2**32, shapes[0], np.uint32).view(np.float32)
    bits = np.where(np.isfinite(bits), bits, LARGEST)
    modest = np.where(np.abs(bits) < 2.0**80, bits, np.float32(1 / 3))  # none of these is lost
    order = random.permutation(128)
    choice = np.eye(128, dtype=np.float32)[order]
    wide, narrow = (random.integers(-top, top, shapes[0]) for top in (2**14, 2**3))
    both = random.integers(-360, 360, (2, *shapes[0]))
    for op, _ in split_ops(target, PRODUCT, made(DATA["normal"], shapes)):
        for values in (bits, modest):
            assert np.array_equal(target.call(op, values, choice), values[:, order])
            assert np.array_equal(target.call(op, choice, values), values.T[order])
        for a, b in ((wide, narrow), (narrow, wide), both):
            got = target.call(op, a.astype(np.float32), b.astype(np.float32))
            assert np.array_equal(got, a @ b.T)
        a, b = made(DATA["normal"], shapes).values()
        before = target.call(op, a, b)
        a[5, 7] = np.nan
        assert np.array_equal(*(np.delete(c, 5, 0) for c in (before, target.call(op, a, b))))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_run_time_sizes_that_rule_out_stream_k_keep_the_pipeline(dtype):
    sizes = (2048, 8192), (2304, 8192)
    op = es.op(PRODUCT, target="cuda:sm_90", dynamic=True)
    (schedule,) = op._variant(*(es.Spec(dtype, each) for each in sizes)).plan[0].schedules
    assert schedule.emitter == "hopper"


def test_a_deep_product_that_is_only_folded_is_split_unless_it_is_huge():
    op = es.op("p[M, N] +=! a[M, K] * b[N, K]; c[M] >=! p[M, N]", target="cuda:sm_90")
    for rows, skeleton in ((4096, "contract"), (65536, "chain")):
        side = es.Spec("float32", (rows, 256))
        assert op._variant(side, side).plan[0].schedules[0].skeleton == skeleton


@pytest.mark.parametrize("device", ["cuda:sm_90", "cuda:sm_80", "rocm:gfx942"])
def test_the_tuner_is_offered_both_paths(device):
    square = es.Spec("float32", (2048, 2048))
    compiler = es.op(PRODUCT, target=device)._variant({"a": square, "b": square}).compiler
    config = compiler.default()
    early = [*config.schedules, *(m.schedule for m in compiler.ranked(config)[:24] if m.schedule)]
    assert {s.instruction.endswith("split") for s in early} == {True, False}


def test_a_config_that_names_no_instruction_keeps_its_fmas():
    square = es.Spec("float32", (256, 256))
    kernel = '{"skeleton": "contract", "rows": [0], "cols": [1], "depth": [0], "m": 64, "n": 64'
    config = f'{{"version": 1, "fusion": "full", "kernels": [{kernel}, "k": 16}}]}}'
    text = str(es.op(PRODUCT, target="cuda:sm_90", config=config).explain(square, square))
    assert "simt_fma" in text and "mma_split" not in text


def test_only_float32_is_split():
    square = es.Spec("float16", (256, 256))
    kernel = '{"skeleton": "contract", "rows": [0], "cols": [1], "depth": [0], "m": 64, "n": 64'
    config = f'{{"version": 1, "fusion": "full", "kernels": [{kernel}, "k": 16'
    config += ', "instruction": "mma_split"}]}'
    with pytest.raises(es.ProgramError, match="cannot compute this product"):
        es.op(PRODUCT, target="cuda:sm_90", config=config).explain(square, square)


def test_triton_does_not_pipeline_the_loops_that_repair_a_sum():
    """With run-time sizes, their copies took the assembler minutes."""
    specs = [es.Spec("float32", (2048, 2048))] * 2
    source = es.op(PRODUCT, target="cuda:sm_90", providers="triton").source(*specs)
    assert "plain_sum" in source and "num_stages" not in source
