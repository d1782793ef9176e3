"""What every test shares: a store of its own, the `target` fixture, and the rules for skips."""

import gc
import os
import re
import shutil
import tempfile
import zlib
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

import einsmith as es
from einsmith.api.device_array import upload
from einsmith.api.library import Location
from einsmith.backends.cpu import build
from einsmith.backends.registry import device_for, driver_for
from tests.needs import DRIVERS, require

pytest_plugins = ["tests.sweeps"]

_EXCUSABLE = re.compile(r"gpu|hardware|cpu lacks|processor|shared", re.IGNORECASE)
"""In CI a test may skip only for absent hardware or an absent ../shared, and must say so."""
_BEYOND_A_DRIVER = re.compile(r"needs float64|the limit for one tensor|needs the default emitter")


_USUAL = ["cpu", "cuda:interpreter", "cuda"]
_PER_THREAD = ["opencl", "webgpu", "cuda/native", "opencl/gpu"]
"""The SIMT emitter's targets. Emulating them is slow, so only tests marked `every_target` do."""
_ON_A_GPU = ("cuda", "cuda/native", "cuda/simt", "opencl/gpu")


_BUILT_AS_SHIPPED = (
    *(f"tests/{name}/" for name in ("backends", "codegen", "compiler", "export", "faults")),
    *(f"tests/{name}/" for name in ("graph", "programs", "store")),
    "tests/benchmarks/test_suite.py",
    "tests/torch/bench/",
    "tests/torch/compile/test_updates.py",
    "tests/torch/compile/thorough.py",
)
"""These build with users' flags and workers. With --full, all tests do."""


def pytest_addoption(parser):
    names = ", ".join([*_USUAL, *_PER_THREAD, "cuda/simt"])
    parser.addoption("--targets", help=f"the `target` fixture's, with commas between: {names}")


def pytest_generate_tests(metafunc):
    own = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "target" not in metafunc.fixturenames or any("target" in names for names in own):
        return
    names = _USUAL + _PER_THREAD * bool(metafunc.definition.get_closest_marker("every_target"))
    if chosen := metafunc.config.getoption("--targets"):
        names = chosen.split(",")
    cases = [pytest.param(name, marks=[pytest.mark.gpu] * (name in _ON_A_GPU)) for name in names]
    metafunc.parametrize("target", cases, indirect=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "every_target: `target` is also OpenCL, WGSL and CUDA C")
    config.addinivalue_line("markers", "needs(*names): drivers or programs, as in needs.py")
    folder = tempfile.mkdtemp(prefix="einsmith-tests-")
    os.environ["EINSMITH_CACHE_DIR"] = folder
    # PoCL's optimiser takes most of a kernel's time, and minutes for the longest.
    os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
    # Tests run side by side, so a thread that spins takes its core from another test.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin from the first import
    # Hundreds of processes are started, and each would compile Einsmith's Python again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    """PyTorch and the collected tests are millions of objects, which need no sweeping."""
    gc.freeze()
    gc.set_threshold(20_000)


@cache
def has_gpu():
    try:
        driver_for("cuda")
    except es.TargetError:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    for mark in item.iter_markers("needs"):
        require(*mark.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """`--targets opencl,webgpu` also reaches tests that such a device must refuse."""
    target = getattr(item, "funcargs", {}).get("target")
    try:
        return (yield)
    except es.Error as error:
        is_forced = item.config.getoption("--targets") and getattr(target, "name", "") in DRIVERS
        if is_forced and _BEYOND_A_DRIVER.search(str(error)):
            pytest.skip(f"beyond this hardware: {error}")
        raise


def _fail_unexcused_skip(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not _EXCUSABLE.search(reason):
            report.outcome = "failed"
            report.longrepr = f"CI must have what this test needs. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_unexcused_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_unexcused_skip((yield))


@pytest.fixture(autouse=True)
def store_folder(tmp_path_factory, monkeypatch):
    """No test sees another's tuning records."""
    folder = tmp_path_factory.mktemp("store")
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _own_random_data(request):
    """A module's generator starts afresh for each test, so no test depends on those before it."""
    generator = getattr(request.module, "random", None)
    if isinstance(generator, np.random.Generator):
        seed = zlib.crc32(request.node.name.encode())
        generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state


@pytest.fixture
def no_build_workers(monkeypatch):
    """A graph's kernels are built in this process. A new store would need new workers."""
    monkeypatch.setattr("einsmith.kernel_cache.batch._LEAST_JOBS", float("inf"))


@pytest.fixture(autouse=True)
def _cheap_builds(request, monkeypatch):
    """Where the built C is not the subject, -Og gives the same bits in two thirds of the time."""
    is_as_shipped = request.config.getoption("--full") or request.node.get_closest_marker("gpu")
    if not is_as_shipped and not request.node.nodeid.startswith(_BUILT_AS_SHIPPED):
        monkeypatch.setattr(build, "_LIBRARY", (*build._LIBRARY, "-Og"))
        request.getfixturevalue("no_build_workers")


class Target:
    """Where a test runs: `name` is for `target=`, and arrays are NumPy's outside it."""

    def __init__(self, name, providers=None):
        self.name, self.providers = name, providers
        self.is_gpu = name == "cuda"

    def put(self, array):
        """The array on the target. On a GPU it keeps its strides, where PyTorch can hold them."""
        if self.name in ("opencl", "webgpu") and isinstance(array, np.ndarray):
            return upload(array, Location(self.name))
        if not self.is_gpu or not isinstance(array, np.ndarray):
            return array
        from einsmith.api.pytorch import from_numpy

        if not array.size or any(step < 0 for step in array.strides):
            return from_numpy(array.copy()).cuda()
        strides = [step // array.itemsize for step in array.strides]
        extent = 1 + sum((size - 1) * step for size, step in zip(array.shape, strides, strict=True))
        bits = array.view(f"u{array.itemsize}")
        flat = np.lib.stride_tricks.as_strided(bits, (extent,), (array.itemsize,))
        return from_numpy(flat.copy().view(array.dtype)).cuda().as_strided(array.shape, strides)

    def get(self, result):
        """A result, or a tuple of them, as NumPy's."""
        if isinstance(result, tuple):
            return tuple(map(self.get, result))
        if isinstance(result, np.ndarray):
            return result
        if isinstance(result, es.DeviceArray):
            return result.numpy()
        from einsmith.api.pytorch import PYTORCH

        es.synchronize()
        return PYTORCH.to_numpy(result)

    def op(self, text, **options):
        return es.op(text, target=self.name, **{"providers": self.providers, **options})

    def call(self, op, /, *args, **named):
        """Calls an op, or a program's text, on NumPy arrays, and gives NumPy arrays."""
        op = self.op(op) if isinstance(op, str) else op
        moved = {name: self.put(value) for name, value in named.items()}
        return self.get(op(*map(self.put, args), **moved))


@pytest.fixture
def target(request):
    name, _, way = request.param.partition("/")
    package = {"cpu": "numpy", "opencl": "pyopencl", "webgpu": "wgpu"}.get(name, "triton")
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    if name in DRIVERS:
        require(name)
        if way == "gpu" and "NVIDIA" not in device_for(name).name:
            pytest.skip("OpenCL does not reach the GPU")
    return Target(name, way if name == "cuda" and way else None)
