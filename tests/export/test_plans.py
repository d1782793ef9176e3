"""Exports of launch plans that have several artifacts, and constants."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.backends.registry import device_for
from einsmith.export.constants import string_literal
from einsmith.export.folder import export_plan
from tests.export.caller import Bench, Refused, run
from tests.runtime.plans import ROWS, WIDTH, cache_update, perceptron, whole


def exported(bench, plan):
    export_plan(bench.folder / "made", plan, device_for(bench.target), "net", "a network")
    return bench.make(bench.folder / "made")


def check_perceptron(bench):
    plan, expected = perceptron(bench.target)
    folder, x = exported(bench, plan), whole(ROWS, WIDTH)
    bench.call(folder, "net", x=x, leak=-1.5, y=(y := np.full_like(x, np.nan)))
    assert_array_equal(y, expected(x, -1.5))
    assert len({path.stem for path in (folder / "kernels").iterdir()}) == len(
        plan.artifacts[0].kernels
    )
    return folder


def test_c_calls_a_perceptron_that_holds_its_weights(bench):
    check_perceptron(bench)


@pytest.mark.needs("opencl")
def test_opencl_reads_parts_of_a_constant(tmp_path):
    check_perceptron(Bench("opencl:generic", tmp_path))


def test_c_updates_an_input_in_place_and_reports_a_bad_index(tmp_path):
    bench = Bench("cpu", tmp_path)
    folder = exported(bench, cache_update("cpu"))
    cache, new, total = whole(8, WIDTH), whole(2, WIDTH), whole(WIDTH)
    expected = cache.copy()
    expected[[7, 5]] += new
    bench.call(folder, "net", cache=cache, at=np.int32([3, 1]), rows=new, total=total)
    assert_array_equal(cache, expected)
    assert_array_equal(total, expected.sum(0))
    with pytest.raises(Refused, match=r"6 .*'cache', whose size is 4"):
        bench.call(folder, "net", cache=cache, at=np.int32([4, 1]), rows=new, total=total)
    assert "total =" in run(folder / "example")


def test_load_opens_a_plan_and_notices_damage(tmp_path):
    plan, expected = perceptron("cpu")
    export_plan(tmp_path, plan, device_for("cpu"))
    x = whole(ROWS, WIDTH)
    assert_array_equal(es.load(tmp_path)(x, 0.5)[0], expected(x, 0.5))

    text = (tmp_path / "manifest.json").read_text()
    manifest = json.loads(text)
    manifest["plan"]["launches"][2]["arguments"][1][1] += 1024
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(es.Error, match="reaches outside w"):
        es.load(tmp_path)

    (tmp_path / "manifest.json").write_text(text)
    (weights,) = tmp_path.glob("constants/*_w.bin")
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(es.Error, match=r"_w\.bin has changed"):
        es.load(tmp_path)


@pytest.mark.parametrize("size", [0, 1, 1024, 2500])
def test_every_byte_survives_as_a_string(size):
    data = bytes(n * 7 % 256 for n in range(size))
    rows = string_literal(data).splitlines()
    assert "".join(row[1:-1] for row in rows).encode().decode("unicode_escape") == data.decode(
        "latin-1"
    )
    assert rows
