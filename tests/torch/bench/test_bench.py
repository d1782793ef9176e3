"""`einsmith bench --model`, and the published figures."""

import json
import re

import pytest
import torch
from torch import nn

from benchmarks import models as published
from einsmith.cli.main import main
from einsmith.torch.bench import contenders
from einsmith.torch.bench.layers import distinct_layers
from einsmith.torch.bench.subjects import named_model
from tests.torch.compile.support import interpret


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """A small model's file. Inductor would take long, so plain tracing stands in for it."""
    compile_with = torch.compile

    def without_inductor(model, backend, **options):
        return compile_with(model, backend="eager" if backend == "inductor" else backend, **options)

    monkeypatch.setattr(torch, "compile", without_inductor)
    monkeypatch.setattr(contenders, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(contenders, "_ROUND_SECONDS", 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    torch.export.save(torch.export.export(model, (torch.randn(3, 8),)), tmp_path / "tiny.pt2")
    return str(tmp_path / "tiny.pt2")


def bench(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["bench", *map(str, arguments)])
    return ended.value.code


def test_an_exported_program_is_checked_timed_and_drawn(exported, tmp_path, capsys):
    assert bench("--model", exported, "--json", "--chart", tmp_path / "times.png") == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert set(row["seconds"]) == {"eager", "inductor", "einsmith"}
    assert row["errors"]["einsmith"] < 1e-5 and (row["lowered"], row["wrong"]) == (1, [])
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_has_no_ratio_and_fails(exported, monkeypatch, capsys):
    monkeypatch.setattr(
        contenders, "backend", lambda graph, *_, **__: lambda *x: (graph(*x)[0] + 1,)
    )
    assert bench("--model", exported) == 1
    printed = capsys.readouterr()
    assert "wrong" in printed.out and "differs from eager mode" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "resnt"], "did you mean 'resnet'"),
        (["--model", "__import__('os').abort()"], "there is no architecture"),
        (["--model", "absent.pt2"], "cannot read absent.pt2"),
        (["--model", "a.pt2", "--batch", "2"], "its own inputs"),
        (["--model", "bert", "--dtype", "int8"], "cannot be 'int8'"),
        (["--model", "bert", "--small", "--length", "9999"], "at most 512 tokens"),
        (["--model", "bert", "--chart", "times.txt"], "must end in .png"),
        (["--model", "bert", "--providers", "cublas"], "no provider"),
        (["y[I] = x[I]", "--model", "bert"], "takes no program"),
        (["--batch", "2"], "need --model"),
    ],
)
def test_mistakes_exit_2(arguments, message, capsys):
    assert bench(*arguments) == 2
    assert message in capsys.readouterr().err


def test_a_folders_own_code_is_never_run(tmp_path, capsys):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert bench("--model", tmp_path) == 2
    assert "cannot load the model" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_equal_layers_are_timed_once():
    layers = distinct_layers(named_model("bert", 1, 4, small=True))
    found = [(layer.name, layer.count) for layer in layers]
    assert found == [("embeddings", 1), ("encoder.layer.0", 2), ("pooler", 1)]


def test_the_page_holds_the_published_figures():
    assert published.PAGE.read_text(encoding="utf-8") == published.page()


def test_the_pages_examples_run_as_shown(monkeypatch, capsys):
    interpret(monkeypatch)
    page = published.PAGE.read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert f"```text\n{capsys.readouterr().out}```" in page


@pytest.mark.slow
def test_the_example_compiles_every_operator(monkeypatch):
    from examples.compile_model import main as example

    report = example(seconds=0)
    assert report.share == 1 and max(kernel.uses for kernel in report.kernels) >= 4
