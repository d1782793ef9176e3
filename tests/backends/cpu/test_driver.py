"""Launches from threads and forked children, and builds that cannot work."""

import json
import multiprocessing
import threading
from dataclasses import replace

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cpu.build import CBuilder
from einsmith.backends.cpu.detect import host_device
from einsmith.backends.cpu.driver import CpuDriver
from einsmith.codegen.cpu.emit import emit
from einsmith.errors import TargetError
from tests.codegen.cpu.harness import HOST, link
from tests.codegen.cpu.test_statements import product_kernel

A, B = np.random.default_rng(2).integers(-9, 9, (2, 300, 300)).astype(np.float32)
EXPECTED = (A.astype(int) @ B.astype(int)).astype(np.float32)
KERNEL = product_kernel(A, B, EXPECTED, tile=(192, 256, 128))


@pytest.fixture(scope="module")
def is_right():
    launch = link(KERNEL, ["a", "b", "y"])

    def check():
        y = np.zeros_like(EXPECTED)
        launch(0, 0, A.ctypes.data, B.ctypes.data, y.ctypes.data)
        return bool((y == EXPECTED).all())

    return check


def test_many_threads_with_small_stacks(is_right):
    results = []
    previous = threading.stack_size(128 * 1024)
    try:
        threads = [threading.Thread(target=lambda: results.append(is_right())) for _ in range(6)]
        for thread in threads:
            thread.start()
    finally:
        threading.stack_size(previous)
    for thread in threads:
        thread.join()
    assert results == [True] * 6


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_launch(is_right):
    def child():
        assert is_right()

    assert is_right()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0
    assert is_right()


def test_a_launch_checks_its_arguments():
    launch = link(KERNEL, ["a", "b", "y"])
    for arguments in [(0, 0), (0, 0, "a", 0, 0)]:
        with pytest.raises(TypeError):
            launch(*arguments)


def test_an_unthreaded_kernel_needs_no_openmp():
    serial = replace(KERNEL, schedule=replace(KERNEL.schedule, threaded=False))
    assert "omp " in emit(KERNEL, HOST).text
    assert b"libgomp" not in CBuilder().build(emit(serial, HOST), HOST).code


def test_the_thread_count_follows_the_environment(monkeypatch):
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "3")
    assert host_device().units == 3


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-cc", "needs a C compiler"), ("false", "could not build")]
)
def test_a_missing_or_broken_compiler_is_named(compiler, message, monkeypatch):
    monkeypatch.setenv("EINSMITH_CC", compiler)
    with pytest.raises(TargetError, match=message):
        CBuilder().build(emit(KERNEL, HOST), HOST)


def test_a_launcher_may_stand_before_the_compiler(monkeypatch):
    monkeypatch.setenv("EINSMITH_CC", "env cc")  # as in `ccache cc`
    x = np.arange(5, dtype=np.float32)
    np.testing.assert_array_equal(es.op("launched[I] = x[I] * 3")(x), x * 3)


def test_a_new_compiler_behind_a_launcher_is_another_toolchain(monkeypatch, tmp_path):
    compiler, seen = tmp_path / "cc", set()
    monkeypatch.setenv("EINSMITH_CC", f"env {compiler}")
    for release in ("9", "12"):
        compiler.write_text(release)
        compiler.chmod(0o755)
        seen.add(CBuilder().toolchain(HOST))
    assert len(seen) == 2


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(TargetError, match=r"temporary folder.*absent.*TMPDIR"):
        CBuilder().build(emit(KERNEL, HOST), HOST)


@pytest.mark.parametrize("micro", [[5], [5, 2, 3]])
def test_a_register_tile_has_two_sides(micro):
    lanes = {"rows": [0], "cols": [1], "depth": [0], "m": 30, "n": 32, "k": 32}
    kernels = [{"skeleton": "contract", **lanes, "micro": micro}]
    config = json.dumps({"version": 1, "fusion": "full", "kernels": kernels})
    with pytest.raises(es.ProgramError, match="rows and one of vectors"):
        es.op("c[M, N] +=! a[M, K] * b[K, N]", config=config).explain(A, B)


def test_a_binary_for_another_processor_is_refused():
    source = emit(KERNEL, HOST)
    binary = replace(CBuilder().build(source, HOST), facts={"features": ["future"]})
    with pytest.raises(TargetError, match="future"):
        CpuDriver().link([(source, binary)], ["a", "b", "y"], [])
