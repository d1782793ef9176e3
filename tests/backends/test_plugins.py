"""Back ends outside the package, and the kit that judges them."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import einsmith as es
from einsmith.backends import registry
from einsmith.backends.webgpu.driver import WebGpuDriver
from einsmith.codegen.simt.wgsl import Wgsl
from einsmith.conformance import CHECKS, Failure, check

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.mark.needs("opencl")
def test_the_example_is_installed_and_passes_the_kit(tmp_path):
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("*.*")) < 150
    project, site = shutil.copytree(EXAMPLE, tmp_path / "project"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "-t", site, project], check=True
    )
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-m", "einsmith.conformance", "wide"],
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(CHECKS)} passed, 0 failed" in done.stdout
    assert "float64-math    passed: float64 is refused by name" in done.stdout


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("no_such_module:Backend", "failed to load: ModuleNotFoundError"),
        ("builtins:dict", "must be a Backend class"),
        ("einsmith.backends.cpu.backend:CpuBackend", "whose name is 'faulty'"),
    ],
)
def test_a_faulty_plug_in_is_named_and_harms_no_other(tmp_path, monkeypatch, place, message):
    (info := tmp_path / "faulty-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[einsmith.backends]\nfaulty = {place}\ncpu = {place}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(es.TargetError, match=message):
        es.op("y[I] = x[I]", target="faulty")
    with pytest.raises(es.TargetError, match="sycl, faulty"):
        es.op("y[I] = x[I]", target="fault")
    assert registry.target_names().count("cpu") == 1


@pytest.mark.needs("webgpu")
def test_the_kit_finds_wrong_arithmetic(monkeypatch):
    infix = Wgsl.infix
    monkeypatch.setattr(
        Wgsl, "infix", lambda self, name, *rest: infix(self, {"xor": "or"}.get(name, name), *rest)
    )
    with pytest.raises(Failure, match="values are wrong"):
        check("uint32-math", "webgpu")


@pytest.mark.needs("webgpu")
def test_the_kit_finds_a_write_that_ignores_its_offset(monkeypatch):
    write = WebGpuDriver.write
    monkeypatch.setattr(WebGpuDriver, "write", lambda self, to, _, data: write(self, to, 0, data))
    with pytest.raises(Failure, match="at any offset"):
        check("memory", "webgpu")


def test_the_kit_finds_a_candidate_beyond_the_limits(monkeypatch):
    backend = registry.backend_named("webgpu")
    (family,) = backend.families(backend.profile("generic"))
    greedy = replace(family, emit=lambda *job: replace(family.emit(*job), static_shared=1 << 20))
    monkeypatch.setattr(backend, "families", lambda device: [greedy])
    with pytest.raises(Failure, match="exceeds the profile"):
        check("limits", "webgpu:generic")
