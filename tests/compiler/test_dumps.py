"""EINSMITH_DEBUG, and the printers behind it."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.backends.registry import device_for
from einsmith.compiler.pipeline import Compiler
from einsmith.ir.printer import print_program
from einsmith.lower.printer import print_kernel
from einsmith.plan.printer import print_plan
from tests.programs.corners import CornerWriter
from tests.programs.generator import random_case

PAGE = Path(__file__).parents[2] / "docs" / "internals" / "architecture.md"


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("EINSMITH_DEBUG", str(tmp_path / "dumps"))
    return lambda pattern: [
        p.read_text("utf-8") for p in sorted(tmp_path.glob(f"dumps/*/{pattern}"))
    ]


def test_the_architecture_page_shows_real_dumps(dumps):
    page = PAGE.read_text("utf-8")
    (text,) = re.findall(r"```einsmith\n(.*?)```", page, re.DOTALL)
    shapes = {"x": (1024, 512), "w": (1024, 512), "b": (1024,)}
    es.op(text, target="cuda:sm_80").source({n: es.Spec("float16", s) for n, s in shapes.items()})
    for dump in dumps("[1-4]_*"):
        assert dump in page
    (source,) = dumps("5_source_0.py")
    assert source[source.rindex("@triton.jit") :] in page


def test_a_stored_kernel_is_dumped_too(tmp_path, monkeypatch):
    x = np.ones(5, "float32")
    es.op("y[I] = x[I] * 3")(x)
    monkeypatch.setenv("EINSMITH_DEBUG", str(tmp_path))
    assert es.op("y[I] = x[I] * 3")(x).tolist() == [3] * 5
    (program,) = tmp_path.glob("cpu_*_y-*/1_program.txt")
    assert "y[I] = x[I] * 3.0" in program.read_text("utf-8")


def test_a_compiled_graph_is_dumped_with_its_kernels(dumps):
    torch.compile(lambda x: x.sin() + 1, backend="einsmith")(torch.ones(4))
    (graph,), (tiles,) = dumps("0_graph.py"), dumps("4_tiles.txt")
    assert "aten.sin" in graph
    assert "sin(" in tiles


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EINSMITH_DEBUG", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="EINSMITH_DEBUG: cannot write"):
        assert es.op("y[] +=! x[I]")(np.ones(3)) == 3


def test_a_shared_value_is_printed_once(dumps):
    text = "t0[I] = x[I]; " + "; ".join(f"t{n + 1}[I] = t{n}[I] * t{n}[I] + 1" for n in range(40))
    es.op(text).source(es.Spec("float32", (8,)))
    assert 0 < max(map(len, dumps("[124]_*"))) < 6000


def test_a_scatter_and_its_check_are_printed(dumps):
    arrays = es.Spec("float32", (9,)), es.Spec("int64", (500,)), es.Spec("float32", (500,))
    es.op("h[ids[I]] +=. x[I] - (x[I] - 1)", target="cuda:sm_80").source(*arrays)
    (program,), (plan,), (tiles,) = dumps("[1]_*"), dumps("2_*"), dumps("4_*")
    assert "h[ids[I]] sum= x[I] - (x[I] - 1.0)  # scatter, checked" in program
    for text in (plan, tiles):
        assert 'fail "an index is out of range' in text
        assert "atomic" in text


@pytest.mark.parametrize("seed", range(16))
def test_every_stage_of_a_random_program_names_its_results(seed):
    program = random_case(seed, 2000, writer=CornerWriter if seed % 2 else None).program()
    compiler = Compiler(program, device_for(random.Random(seed).choice(["cpu", "cuda:sm_90"])))
    config = compiler.default()
    tiles = [print_kernel(kernel) for own in compiler.kernels(config) for kernel in own]
    for tensor in (each for each in program.outputs if 0 not in each.shape):
        for text in (print_program(program), print_plan(compiler.plan("full"))):
            assert f"  {tensor.name}[" in text
    assert all(text.startswith("kernel ") for text in tiles)


def test_explain_gives_the_size_of_a_stored_tensor():
    op = es.op("p[M, N] +=! a[M, K] * a[K, N]; y[M, N] +=! p[M, K] * p[K, N]")
    said = op.explain(es.Spec("float32", (512, 512)))
    assert re.search(r"p is stored: .* \(float32\[512, 512\], 1,048,576 bytes\)", said)
