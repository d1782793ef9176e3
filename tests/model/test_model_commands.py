"""The command line, on .onnx and .pt2 files."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.testing import assert_allclose

import einsmith as es
from tests.cli.test_commands import einsmith  # noqa: F401
from tests.model.sources import normal

TEXT = """
<ir_version: 9, opset_import: ["" : 18]>
layer (float[batch, 3] x, float[batch, 3] shift, float scale) => (float[batch, 3] y, float[batch] z)
<float[3] w = {1, -2, 3}> {
    scaled = Mul(x, scale)
    y = Add(scaled, shift)
    z = MatMul(y, w)
}
"""


@pytest.fixture
def command(einsmith, monkeypatch):  # noqa: F811
    monkeypatch.setattr("einsmith.cli.model_job._BLOCK_SECONDS", 0)
    monkeypatch.setattr("einsmith.cli.model_job._PAUSE_SECONDS", 0)
    onnx.save(onnx.parser.parse_model(TEXT), "layer.onnx")
    return einsmith


def test_run_takes_files_and_makes_up_the_other_inputs(command):
    x, shift = normal(2, 5, 3)
    np.savez("given.npz", x=x, shift=shift)
    given = "-i", "x=given.npz", "-i", "scale=2"
    out = command("run", "layer.onnx", *given, "-i", "shift=given.npz", "-o", "z=z.npy")
    assert "z = float32[5], saved to z.npy" in out and "correct" not in out
    assert_allclose(np.load("z.npy"), (2 * x + shift) @ [1, -2, 3], atol=1e-5)
    found = json.loads(command("run", "layer.onnx", *given, "--json"))
    assert found["inputs"]["shift"]["shape"] == [5, 3] and found["seconds"] > 0


def test_explain_source_and_export(command):
    assert "x=float32[1,3]" in command("explain", "layer.onnx", "-t", "cuda:sm_90")
    assert "__kernel" in command("source", "layer.onnx", "-t", "opencl:generic")
    assert "liblayer.a" in command("export", "layer.onnx", "-o", "out", "--name", "layer")
    x = normal(7, 3)
    assert_allclose(es.load("out")(x, x, 3.0)[0], 4 * x, atol=1e-5)
    command("export", "layer.onnx", "-o", "fixed", "--dynamic", "none")
    assert "x, read: float32[1, 3]" in Path("fixed/model.h").read_text()


def test_bench_compares_with_onnx_runtime(command):
    found = json.loads(command("bench", "--model", "layer.onnx", "--batch", "5", "--json"))
    (row,) = found["rows"]
    assert found["inputs"]["x"] == [5, 3] and row["difference"] < 1e-6
    assert row["seconds"].keys() == {"einsmith", "onnxruntime"}


def test_an_exported_program_has_its_examples_sizes(command):
    import torch

    module, x = torch.nn.Linear(3, 2), normal(6, 3)
    shapes = [{0: torch.export.Dim("rows")}]
    torch.export.save(
        torch.export.export(module, (torch.ones(6, 3),), dynamic_shapes=shapes), "f.pt2"
    )
    assert "input=float32[6,3]" in command("explain", "f.pt2")
    np.save("x.npy", x)
    command("run", "f.pt2", "-i", "input=x.npy", "-o", "y.npy")
    assert_allclose(np.load("y.npy"), module(torch.from_numpy(x)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.onnx"], "cannot read absent.onnx"),
        (["run", "layer.onnx", "-i", "xx=float32[2,3]"], "no input 'xx'; did you mean 'x'"),
        (["run", "layer.onnx", "-i", "x=float32[2,4]"], "takes x: float32[batch, 3], but"),
        (["run", "layer.onnx", "--trials", "3"], "by --tune alone"),
        (["explain", "layer.onnx", "--outputs", "y"], "not for a model"),
        (["export", "layer.onnx", "-o", "out", "--name", "a b"], "an export's name"),
        (["bench", "layer.onnx", "--small"], "an .onnx file takes no"),
    ],
)
def test_a_mistake_gets_one_message(command, arguments, message):
    assert message in command(*arguments, code=2)
