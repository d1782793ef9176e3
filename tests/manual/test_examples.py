"""Everything in examples/ runs as written. Each checks its own values."""

import runpy
import timeit

import pytest

from tests.manual.pages import ROOT, read

SHOWN = {
    "demo": "with the same result",
    "export_to_c": "softmax_run",
    "heat_stencil": "mean temperature",
    "int4_product": "roofline",
    "sliding_attention": "1 pass over (J)",
}
RUN_ELSEWHERE = {
    "compile_model": "torch/bench/test_bench.py",
    "fine_tune": "torch/compile/test_loops.py",
    "generate": "torch/compile/test_generation.py",
    "plugin": "backends/test_plugins.py",
    "smollm": "model/test_language_model.py",
    "train_classifier": "torch/test_training.py",
}
EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("[a-z]*"))


@pytest.mark.mostly_slow(5)
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in RUN_ELSEWHERE])
def test_an_example(name, new_user, capfd, monkeypatch):
    monkeypatch.setattr(timeit, "repeat", lambda call, **_: [timeit.timeit(call, number=1)])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert SHOWN[name] in capfd.readouterr().out


@pytest.mark.parametrize(("name", "test"), RUN_ELSEWHERE.items())
def test_another_test_runs_the_example(name, test):
    source = read(ROOT / "tests" / test)
    assert f"from examples.{name}" in source or f'"examples" / "{name}"' in source
