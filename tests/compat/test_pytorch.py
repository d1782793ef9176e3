"""`CustomOp` and AutoRT's interface, against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.cli.autort import main
from einsmith.compat import autort
from einsmith.compat.antares import CustomOp
from einsmith.store.store import default_store

LAYER = """
  p[N, M] += data[N, K] * weight[K, M];
  y[N, M] = (p[N, M] + bias[M]).call("max", [0.0]);
"""
SIGMOID = "sigmoid_f32[N] = 1 - 1 / (1 + data[N].call(strs.exp))"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.mark.slow
def test_custom_ops_chain_tune_and_differentiate(device):
    x, w, b = (torch.randn(shape, device=device) for shape in [(6, 8), (8, 8), (8,)])
    first = CustomOp(LAYER, input_orders={"weight": w, "data": x, "bias": b}, device=device)
    assert first.tune(step=2, timeout=600).emit() is first
    assert first.output(0) == ("y", torch.float32, [6, 8])
    (record,) = default_store().records()
    inputs = {"data": first.output(0), "unused": x, "weight": w, "bias": b}
    second = CustomOp(LAYER, inputs, device=device).tune(use_cache=True).emit()
    assert default_store().records() == [record]
    w.requires_grad_()
    found = second(first(w, x.cpu(), b), x, w, b)
    wanted = torch.relu(torch.relu(x @ w + b) @ w + b)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (found, wanted)))


def test_several_outputs_come_sorted_by_name(device):
    x = torch.randn(9, device=device)
    op = CustomOp("z[N] = x[N] * 2; b[N] = z[N] > 0; m[] >=! x[N]", {"x": x}, ["z", "b"]).emit()
    assert isinstance(op, torch.nn.Module) and op.output_names == ["b", "m", "z"]
    torch.testing.assert_close(op(x), ((x > 0).to(torch.int8), x.max().reshape(1), 2 * x))
    with pytest.raises(es.ShapeError, match=r"takes \(x\)"):
        op(x, x)
    with pytest.raises(es.ProgramError, match="`x`, which the inputs lack"):
        CustomOp("y[N] = x[N]", {"data": x})


@pytest.mark.slow
def test_an_export_has_dynamic_sizes_and_outlives_its_process():
    f = autort.export(ir=SIGMOID, inputs=["data=float32[N:4096]"], config="tune:2")
    assert autort.ops.sigmoid_f32 is f and len(default_store().records()) == 1
    for count in (10, 1, 777):
        data = torch.randn(count, device=autort.device())
        torch.testing.assert_close(f(data), torch.sigmoid(data))
    assert default_store().usage().artifacts <= 2
    code = (
        "import numpy; from einsmith.compat import autort;"
        "print('sigmoid_f32' in dir(autort.ops), autort.ops.sigmoid_f32(numpy.zeros(2, 'float32')))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == "True [0.5 0.5]\n"


def test_the_command_exports_a_scatter(capsys):
    inputs = "-i", "data=int32[N]", "-i", "space=int32[2, N]"
    with pytest.raises(SystemExit, match="0"):
        main(["--ir", "space[data[N] % 2, N] = 1", *inputs, "-c", "~N~:[1,256,1]", "-n", "parity"])
    assert "autort.ops.parity" in capsys.readouterr().out
    data = torch.tensor([3, -4, -1], dtype=torch.int32, device=autort.device())
    space = torch.zeros(2, 3, dtype=torch.int32, device=autort.device())
    autort.ops.parity(data, space)
    assert space.tolist() == [[0, 1, 0], [1, 0, 1]]
    for arguments, words in [
        ((data, space[:, :2]), "N is 3 in data, but 2 in space"),
        ((data, space[:1]), r"exported as int32\[2, N\]"),
        ((data.float(), space), "but is float32"),
    ]:
        with pytest.raises(es.ShapeError, match=words):
            autort.ops.parity(*arguments)


def test_packed_weights_with_sizes_that_the_program_ties():
    gemv = autort.export(
        ir="""
          digit[S, N] = ((packed[S / 8, N] >> (S % 8 * 4)) & 15) * x[S].like(1)
          y[N] +=! x[S] * (scales[S / 16, N] * (digit[S, N] - 8)).to(x.dtype())
        """,
        inputs=["x=float32[S:64]", "packed=int32[L:8, N:32]", "scales=float16[K, N]"],
    )
    random = np.random.default_rng(0)
    for depth, width in [(64, 32), (96, 5)]:
        x = random.standard_normal(depth, np.float32)
        packed = random.integers(-(2**31), 2**31, (depth // 8, width), np.int32)
        scales = (2.0 ** random.integers(-2, 2, (depth // 16, width))).astype("float16")
        digits = (packed[:, None] >> np.arange(0, 32, 4)[:, None] & 15).reshape(depth, width)
        wanted = x @ (np.repeat(scales, 16, 0) * (digits - 8))
        np.testing.assert_allclose(gemv(x, packed, scales), wanted, atol=1e-3)
    with pytest.raises(es.ShapeError, match="`packed` is read out of bounds"):
        gemv(x, packed[:-1], scales)


def test_out_and_extra():
    f = autort.export(ir="y[N] = x[N] * gain", inputs=["x=float32[N]"], name="scaled")
    x, out = np.float32([1, 2]), np.empty(2, "float32")
    assert f(x, out=out, extra=[0.5]) is out and out.tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": ["data:float32[8]"]}, "is written as"),
        ({"inputs": ["data=float32[8, 8]"]}, "its shape is"),
        ({"inputs": ["x=float32[8]"]}, "`data`, which `inputs` lacks"),
        ({"config": "tune:many"}, "tune:N"),
        ({"name": "../outside"}, "name is a letter"),
        ({"ir": None, "source": "void main() {}"}, "never runs"),
    ],
)
def test_a_wrong_export_keeps_nothing(options, words, store_folder):
    with pytest.raises(es.Error, match=words):
        autort.export(**{"ir": SIGMOID, "inputs": ["data=float32[8]"]} | options)
    assert not (store_folder / "autort").exists()


def test_an_absent_or_damaged_op_is_named(store_folder):
    assert not hasattr(autort.ops, "absent")
    (store_folder / "autort").mkdir()
    (store_folder / "autort" / "broken.json").write_text("{")
    with pytest.raises(es.Error, match="the op broken"):
        _ = autort.ops.broken


def test_the_benchmarks_print_the_rate_of_what_they_run(capsys, monkeypatch):
    moved = []

    def one_second(program, artifact, target, values):
        moved.append(program.inputs[0].shape)
        return 1.0

    monkeypatch.setattr("einsmith.tune.measure.measure", one_second)
    assert autort.utils.memtest() == 2 * 4 * moved[0][0]
    assert autort.utils.mmtest() == 2 * moved[1][0] ** 3
    assert autort.utils.fp32test() > 500 * moved[2][0]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["AutoRT"] * 3
