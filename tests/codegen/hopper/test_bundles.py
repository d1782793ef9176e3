"""Skinny products that share a launch with each other, and with the work round them."""

from dataclasses import replace

import numpy as np
import pytest

import einsmith as es
from einsmith.api.plan_function import PlanCallable
from einsmith.backends.registry import device_for
from einsmith.codegen.source import SourceModule
from einsmith.codegen.triton.emit import emit
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.compiler.build import build_artifact
from einsmith.compiler.pipeline import Compiler, Move
from einsmith.reference.sampling import expect
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.store.store import default_store
from tests.codegen.hopper.cases import BF16
from tests.codegen.hopper.test_kernels import ON_THE_GPU, hopper  # noqa: F401
from tests.plan.plans import compiler_for, launches
from tests.programs import fuzz
from tests.programs.decoding import DecodingWriter
from tests.programs.generator import random_case

NORM = """
    ss[B] +=! x[B, K].cast(float32) ** 2
    n[B, K] = (x[B, K] * rsqrt(ss[B] / 512 + 0.001)).cast(bfloat16) * g[K]
"""
PRODUCTS = "".join(f"{y}[B, N] +=! n[B, K] * w{y}[N, K]\n" for y in "qkv")
TURNED = "{0}[B, H * 32 + D] * cos[D] + {0}[B, H * 32 + (D + 16) % 32] * sin[D]"
LAYER = f"""{NORM}{PRODUCTS}
    y[B, H, D] = {TURNED.format("q")} where H in 10
    keys[B, H, at[B], D] =. {TURNED.format("k")}
    values[B, H, at[B], D] =. v[B, H * 32 + D]
"""


def shapes(batch):
    cache = batch, 2, 9, 32
    weights = {"wq": (320, 512), "wk": (64, 512), "wv": (64, 512), "g": (512,)}
    rest = {"cos": (32,), "sin": (32,), "keys": cache, "values": cache, "at": ("int64", (batch,))}
    return {"x": (batch, 512)} | weights | rest


def layer(batch, text=LAYER, target="cuda:sm_90", outputs=("y",)):
    return compiler_for(text, target, "bfloat16", list(outputs), **shapes(batch))


@pytest.mark.parametrize("batch", [1, 3, 16])
def test_a_norm_three_products_rotations_and_cache_writes_are_one_launch(batch):
    compiler = layer(batch)
    (source,) = launches(compiler)
    assert {each.name for each in source.written} == {"y", "keys", "values"}
    assert len(source.faults) == 2
    assert "bundle: each block first computes n" in compiler.explain(compiler.default())


def test_rows_that_are_split_for_their_scales_keep_their_epilogues():
    text = LAYER.replace("wk[N, K]", "(wk[N, K] * scales[N // 16, K // 128])")
    compiler = compiler_for(text, "cuda:sm_90", "bfloat16", ["y"], **shapes(1), scales=(4, 4))
    (source,) = launches(compiler)
    assert {each.name for each in source.written} == {"y", "keys", "values"}


def test_what_is_asked_for_reaches_memory_too():
    (source,) = launches(layer(2, outputs=["y", "n", "k"]))
    assert {each.name for each in source.written} == {"y", "n", "k", "keys", "values"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("H * 32 + (D + 16) % 32] * sin[D] where", "(H * 32 + D + 16) % 320] * sin[D] where"),
        ("* sin[D] where", "* v[B, D + 1] where"),
    ],
    ids=["a neighbouring head", "another product"],
)
def test_work_that_reads_beyond_its_tile_stays_outside(old, new):
    compiler = layer(2, LAYER.replace(old, new))
    (bundle,) = compiler.plan("full").bundles
    assert "y" not in {write.tensor.name for each in bundle.groups for write in each.writes}
    assert "q" in bundle.kept


def test_a_write_to_what_other_blocks_read_stays_outside():
    text = f"{NORM}{PRODUCTS} x[B, H * 32 + D] =. q[B, H * 32 + D] where H in 10, D in 32"
    compiler = compiler_for(text, "cuda:sm_90", "bfloat16", ["k"], **shapes(2))
    written = [{each.name for each in source.written} for source in launches(compiler)]
    assert "k" in written[0] and "x" not in written[0]


def test_only_the_leader_of_a_bundle_may_say_so():
    compiler = layer(2)
    config = compiler.default()
    (leader,) = (each for each in config.schedules if each.bundled)
    with pytest.raises(es.ProgramError, match="leads no bundle"):
        compiler.generate(compiler.apply(config, Move("full", 0, leader)))
    assert not layer(2, target="cuda:sm_80").plan("full").bundles


def interpreted(case):
    """The results of a bundle's tile IR, which Triton's interpreter runs one block at a time."""
    compiler = Compiler(case.program(), device_for("cuda:sm_90"))
    config, device = compiler.default(), device_for("cuda:interpreter")
    for bundle in compiler.plan("full").bundles:
        schedule = TritonSchedule("contract", m=bundle.rows or 32, n=32, k=64, bundled=True)
        config = compiler.apply(
            config, Move("full", bundle.leader, replace(schedule, emitter="skinny"))
        )
    kernels = [each for own in compiler.kernels(config) for each in own]
    plain = [replace(k, schedule=TritonSchedule(k.schedule.skeleton), local=()) for k in kernels]
    module = SourceModule(compiler.program, tuple(emit(each, device) for each in plain))
    plan = LaunchPlan.of(build_artifact(module, device, default_store()))
    arguments = {each.name: case.arguments[each.name].copy() for each in plan.inputs}
    results = PlanCallable(plan, "cuda:interpreter")(*arguments.values())
    return arguments | {each.name: got for each, got in zip(plan.outputs, results, strict=True)}


class TritonsWriter(DecodingWriter):
    """Triton's tiles are powers of two."""

    head_sizes, head_counts = (16, 32, 64), (1, 2, 4)


@pytest.mark.sampled(3)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("seed", range(24))
def test_the_tile_ir_of_a_bundle_is_right(seed):
    case = random_case(seed, writer=TritonsWriter)
    results = interpreted(case)
    for name, wanted in expect(case.program(), case.arguments).items():
        assert name not in results or wanted.accepts(results[name]).all(), name


@ON_THE_GPU
@pytest.mark.parametrize("seed", range(12))
def test_random_steps_of_decoding(hopper, seed):  # noqa: F811
    fuzz.check(seed, "cuda", DecodingWriter, put=hopper.put, get=hopper.get)


@ON_THE_GPU
def test_a_cache_write_out_of_range_is_reported_and_not_made(hopper):  # noqa: F811
    rng = np.random.default_rng(0)
    sizes = {name: shape for name, shape in shapes(2).items() if name != "at"}
    given = {n: hopper.put(rng.standard_normal(shape).astype(BF16)) for n, shape in sizes.items()}
    before = given["keys"].clone()
    es.op(LAYER, outputs=["y"])(**given, at=hopper.put(np.array([3, 9])))
    with pytest.raises(IndexError, match="dimension 2"):
        es.synchronize()
    assert (given["keys"] != before).any(dim=(1, 3)).nonzero().tolist() == [[0, 3]]
