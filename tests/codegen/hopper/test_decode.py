"""Chains with few rows: built anywhere, and run where there is a Hopper GPU."""

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cuda.nvrtc import NvrtcBuilder
from einsmith.backends.registry import backend_named, device_for
from einsmith.codegen.hopper.emitter import SPECIALISTS
from einsmith.codegen.hopper.writer import header
from tests.codegen.hopper.decode_cases import DECODE_CASES
from tests.codegen.hopper.test_kernels import ON_THE_GPU, assert_right_and_repeatable, hopper  # noqa: F401
from tests.codegen.simt.shim import Builder, shimmed

PLAIN = DECODE_CASES["one query"].text


def specs(heads=8, rows=4, keys=1024, depth=64):
    cache = es.Spec("bfloat16", (heads, keys, depth))
    return {"q": es.Spec("bfloat16", (heads, rows, depth)), "k": cache, "v": cache}


def default(**sizes):
    op = es.op(PLAIN, target="cuda:sm_90", outputs=["o"])
    return json.loads(op._variant(specs(**sizes)).plan[0].to_text())


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", DECODE_CASES)
def test_each_builds(name):
    case = DECODE_CASES[name]
    launches = case.op("cuda:sm_90")._variant(case.arrays()).plan[1].launches
    (source,) = (each for each in launches if "es_mma" in each.text)
    assert "registers" in NvrtcBuilder().compile(source, device_for("cuda:sm_90"))[1]


class EmulatingBuilder(Builder):
    def build(self, source, device):
        if "es_mma" not in (text := source.text):
            return super().build(source, device)
        for name in ("common", "decode"):
            text = text.replace(header(name), "")
        text = re.sub(r".*griddepcontrol.*", "", text)
        text = re.sub(r"extern __shared__.*", f"static float memory[{source.shared // 4}];", text)
        emulation = Path(__file__).with_name("decode_shim.h").read_text()
        text = f"#define THREADS {32 * source.warps}\n{emulation}{text}"
        return super().build(replace(source, text=text), device)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", DECODE_CASES)
def test_each_is_right_on_an_emulated_warp(name):
    """With its cluster's blocks as parts for a second kernel."""
    case, backend = DECODE_CASES[name], backend_named("cuda")
    parts = min(case.schedule.get("cluster", 1), 2)
    case = replace(case, schedule=case.schedule | {"cluster": 1, "split": parts})
    ours = next(each for each in SPECIALISTS if each.name == "decode")
    with shimmed("cuda:sm_90") as target:
        emitters = [*backend.families(device_for(target)), ours]
        with patch.multiple(
            backend, families=lambda _: emitters, builders=lambda _: {"cuda": EmulatingBuilder()}
        ):
            arrays = case.arrays()
            case.check(case.op(target)(**arrays), arrays)


@ON_THE_GPU
@pytest.mark.parametrize("name", DECODE_CASES)
def test_each_is_right_and_repeats_its_bits(hopper, name):  # noqa: F811
    assert_right_and_repeatable(hopper, DECODE_CASES[name])


@ON_THE_GPU
def test_a_page_that_does_not_exist_is_reported(hopper):  # noqa: F811
    case = DECODE_CASES["pages"]
    op, arrays = es.op(case.text.replace(" % 50", ""), target="cuda", outputs=["o"]), case.arrays()
    arrays["pages"] %= 50
    case.check(hopper.call(op, **arrays), arrays)
    arrays["pages"][4, 69] = np.int32(50)
    with pytest.raises(IndexError, match="out of range"):
        hopper.call(op, **arrays)
        es.synchronize()


def test_few_rows_get_it_in_one_launch_and_many_do_not():
    (few,), (many,) = default()["kernels"], default(rows=512)["kernels"]
    assert (few["emitter"], few.get("split", 1)) == ("decode", 1) and few["cluster"] > 1
    assert many.get("emitter") != "decode"


def test_a_cache_of_run_time_length_is_shared_out_though_it_starts_short():
    op = es.op(PLAIN, target="cuda:sm_90", outputs=["o"], dynamic={"k": [1], "v": [1]})
    (schedule,) = op._variant(specs(keys=40)).plan[0].schedules
    assert schedule.sharers >= 16


@pytest.mark.parametrize(
    ("change", "depth", "cause"),
    [
        ({"m": 32}, 64, "16 rows"),
        ({"cluster": 9}, 64, "cluster must be"),
        ({"cluster": 1, "warps": 1}, 64, "several warps"),
        ({}, 60, "contiguous and aligned"),
    ],
)
def test_a_config_that_cannot_work_is_refused(change, depth, cause):
    config = default()
    config["kernels"][0] |= change
    op = es.op(PLAIN, target="cuda:sm_90", outputs=["o"], config=json.dumps(config))
    with pytest.raises(es.ProgramError, match=cause):
        op.source(specs(depth=depth))
