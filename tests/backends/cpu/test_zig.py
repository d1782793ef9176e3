"""Kernels on a machine with no C compiler but the `ziglang` package, and so with no OpenMP."""

import ctypes
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.backends.cpu.build import compiler_command, glue_text
from einsmith.backends.cpu.detect import _numpy_flags, host_device, host_family
from einsmith.backends.tools import find_command, tool_output

pytest.importorskip("ziglang")
random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "3")
    for name in ("CC", "EINSMITH_CC"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("target", ["cpu", "cpu:avx2"])
def test_math_and_narrow_floats(target):
    if target != "cpu" and "avx2" not in host_device().features:
        pytest.skip("the processor lacks AVX2")
    x = (random.random((300, 1001)) + 0.5).astype(np.float16)
    text = "v[M, N] = x[M, N].cast(float32); y[M] +=! sqrt(v[M, N]) * exp(v[M, N]) + atan(v[M, N])"
    wide = x.astype(np.float64)
    expected = (np.sqrt(wide) * np.exp(wide) + np.arctan(wide)).sum(1)
    assert_allclose(es.op(text, target=target)(x), expected, rtol=2e-6)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_threaded_product_from_many_threads_and_a_forked_child():
    a, b = random.integers(-9, 9, (2, 500, 500)).astype(np.float32)
    op, expected = es.op("c[M, N] +=! a[M, K] * b[K, N]"), a.astype(np.float64) @ b

    def check(_=None):
        assert_array_equal(op(a, b), expected)

    check()
    ((source, binary), *_) = op._variant(a, b).artifact.kernels
    assert "#pragma omp" in source.text and b"es_share" in binary.code
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(12)))
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


MEETING = """
int meet(_Atomic int *visits, int blocks, int threads) {
  _Atomic int present = 0;
  static _Thread_local int has_come;
  _Pragma(LOOP)
  for (int64_t block = 0; block < blocks; block++) {
    if (!has_come++) present++;
    while (present < threads) {}
    visits[block]++;
  }
  es_dismiss();
  has_come = 0;
  return present;
}
"""


@pytest.mark.parametrize("schedule", ["guided", "dynamic, 7"])
def test_every_thread_takes_part_and_every_block_runs_once(tmp_path, schedule):
    """No block ends before each thread has begun one, so too few threads would never return."""
    loop = f'-DLOOP="omp parallel for num_threads(threads) schedule({schedule})"'
    (tmp_path / "meet.c").write_text(glue_text("team.h") + glue_text("threads.c") + MEETING)
    flags = ["-O1", "-w", "-shared", "-fPIC", "-nostdlib", "-Xclang", "-fopenmp", loop, "meet.c"]
    tool_output([*compiler_command(host_device()), *flags], str(tmp_path), "meet.so", "failed")
    meet, visits = ctypes.CDLL(str(tmp_path / "meet.so")).meet, np.zeros(1001, np.int32)
    for threads in (4, 2):
        assert meet(ctypes.c_void_p(visits.ctypes.data), 1000, threads) == threads
    assert_array_equal(visits, [2] * 1000 + [0])


def test_without_proc_the_features_come_from_numpy():
    if host_family() != "x86_64":
        pytest.skip("this processor is of another family")
    vectors = {"sse2", "avx2", "fma", "f16c", "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl"}
    assert vectors & set(_numpy_flags()) == vectors & set(host_device().features)


def test_a_compiler_may_lie_in_a_folder_with_spaces(tmp_path):
    (program := Path(tmp_path, "Program Files", "cc")).parent.mkdir()
    program.touch(0o755)
    assert find_command(str(program)) == [str(program)]
    assert find_command(f'"{program}" -g') == [str(program), "-g"]
    assert find_command(f'"{program}') is None
