"""Which of Triton's and NVIDIA's releases build a kernel, and what users are told of the others."""

import ctypes
import json
import re
import subprocess
import warnings
from dataclasses import replace
from importlib import metadata
from unittest.mock import patch

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cuda import nvrtc, ptxas, triton_package
from einsmith.backends.cuda.driver import CudaDriver
from einsmith.backends.cuda.library import SharedLibrary
from einsmith.backends.cuda.releases import CudaCompiler, choose
from einsmith.backends.registry import backend_named, device_for
from einsmith.cli.doctor import doctor
from einsmith.compiler import missing_tools
from einsmith.kernel_cache import batch
from einsmith.kernel_cache.context import BuildContext
from einsmith.kernel_cache.program_kernel import ProgramKernel
from tests.backends.cuda.mock_gpu import MockGpu

pytest.importorskip("triton")

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
HALF = es.Spec("float16", (2048, 2048))


def gpu(arch, driver=0):
    return replace(device_for(f"cuda:{arch}"), cuda_major=driver)


def chosen(versions, device):
    installed = [CudaCompiler("", tuple(map(int, each.split(".")))) for each in versions.split()]
    return choose("NVRTC", installed, device, "mend it").version


@pytest.fixture
def packages(monkeypatch, tmp_path):
    """A folder that stands for site-packages, where Triton and NVRTC are looked for."""
    cached = triton_package.installed_triton, triton_package._fix, nvrtc.installed_nvrtcs
    (folder := tmp_path / "venv.alt [3.11]").mkdir()
    monkeypatch.setattr(missing_tools, "_warned", set())
    monkeypatch.setattr(
        triton_package, "package_folder", lambda name: next(folder.glob(name), None)
    )
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path / "store"))
    for each in cached:
        each.cache_clear()
    yield folder
    for each in cached:
        each.cache_clear()


def put_triton(packages, version, **assemblers):
    (tools := packages / "triton/backends/nvidia/bin").mkdir(parents=True)
    (packages / "triton/__init__.py").write_text(f"__version__ = '{version}'\n")
    for name, release in assemblers.items():
        (tool := tools / name.replace("_", "-")).write_text(f"#!/bin/sh\necho release {release},\n")
        tool.chmod(0o755)


@pytest.fixture
def mock_cuda(tmp_path):
    """Meanwhile, `cuda` is an H100 whose driver is for CUDA 12.4."""
    mock, backend = MockGpu(tmp_path), backend_named("cuda")
    mock.variable("version").value = 12040
    mock.variable("on_load", ctypes.c_void_p).value = None

    def opened(index):
        return CudaDriver(index, SharedLibrary(mock.path))

    with patch.object(backend, "open", opened), patch.dict(vars(backend), _drivers={}):
        yield mock


@pytest.mark.parametrize(
    ("versions", "arch", "driver", "wanted"),
    [
        ("13.4 12.9", "sm_90", 13, "13.4"),
        ("13.4 12.9", "sm_90", 12, "12.9"),
        ("13.4 12.9", "sm_90", 0, "12.9"),
        ("13.4", "sm_90", 0, "13.4"),
        ("13.4 12.4", "sm_120", 0, "13.4"),
        ("12.9 13.0", "sm_110", 0, "13.0"),
        ("13.4 12.4", "sm_70", 13, "12.4"),
        ("12.4", "sm_80", 14, "12.4"),
    ],
)
def test_a_release_suits_the_architecture_and_the_driver(versions, arch, driver, wanted):
    assert chosen(versions, gpu(arch, driver)) == wanted


@pytest.mark.parametrize(
    ("versions", "arch", "driver", "message"),
    [
        ("", "sm_90", 0, "NVRTC is missing; mend it"),
        ("13.0", "sm_90", 12, "a driver for CUDA 12, needs NVRTC 12.0 to 12.x, not 13.0; mend it"),
        ("12.8 12.9", "sm_110", 0, "sm_110 needs NVRTC 13.0 or later, not 12.8 and 12.9"),
        ("13.0", "sm_110", 12, "needs NVIDIA's driver for CUDA 13"),
    ],
)
def test_where_none_suits_the_error_says_why(versions, arch, driver, message):
    with pytest.raises(es.TargetError, match=message):
        chosen(versions, gpu(arch, driver))


def test_the_table_of_architectures_agrees_with_the_compilers():
    known = {}
    for compiler in nvrtc.installed_nvrtcs():
        library, count = nvrtc._library(compiler.path), ctypes.c_int()
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)())
        known[compiler.version] = set(numbers)
    for compiler in filter(None, map(ptxas._examined, ptxas._paths(gpu("sm_90")))):
        text = subprocess.run([compiler.path, "--help"], capture_output=True, text=True).stdout
        known[compiler.version] = set(map(int, re.findall(r"'sm_(\d+)'", text)))
    assert len(known) > 1
    for version, numbers in known.items():
        for number in (61, 70, 75, 80, 86, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121):
            try:
                is_chosen = bool(chosen(version, gpu(f"sm_{number}")))
            except es.TargetError:
                is_chosen = False
            assert is_chosen == (number in numbers), (version, number)


@pytest.mark.parametrize(
    ("version", "arch", "driver", "wanted"),
    [
        ("3.8.0", "sm_90", 13, "12.9"),
        ("3.8.0", "sm_100", 13, "13.4"),
        ("3.8.0", "sm_100", 12, "12.9"),
        ("3.9.0", "sm_80", 13, "12.9"),
        ("3.9.0", "sm_90", 13, "13.4"),
        ("3.9.0", "sm_90", 12, "12.9"),
        ("3.10.0+git1234", "sm_90", 0, "12.9"),
    ],
)
def test_tritons_assembler_gives_way_to_one_that_loads(packages, version, arch, driver, wanted):
    put_triton(packages, version, ptxas="12.9", ptxas_blackwell="13.4")
    assert ptxas.ptxas_for(gpu(arch, driver)).version == wanted


@pytest.mark.parametrize(("driver", "release"), [(12, (12, 4)), (13, (13, 2)), (0, (12, 4))])
def test_nvrtc_is_found_for_the_driver(packages, monkeypatch, driver, release):
    for folder, version in (("cuda_nvrtc", "12.4"), ("cu13", "13.2")):
        (place := packages / "nvidia" / folder / "lib").mkdir(parents=True)
        (place / f"libnvrtc.so.{version[:2]}").touch()
        (place / f"libnvrtc-builtins.so.{version}").touch()
    monkeypatch.setattr("sys.path", [str(packages)])
    found = nvrtc.nvrtc_for(gpu("sm_90", driver))
    assert found.release == release and found.path.startswith(str(packages))


@pytest.mark.parametrize(
    ("requirement", "fix"),
    [
        ("sympy>=1.13", "install it with: pip install 'triton>=3.6'"),
        ('triton==3.7.1; platform_system == "Linux"', "pip install 'triton==3.7.1'"),
        ('triton~=3.8.0; platform_system == "Linux"', "pip install 'triton~=3.8.0'"),
        ("triton-rocm==3.6.0", "install triton-rocm==3.6.0 from the index that your PyTorch"),
        ("triton==3.5.1", "your PyTorch needs triton==3.5.1, so upgrade it to 2.11"),
    ],
)
def test_the_install_line_keeps_pytorchs_triton(packages, monkeypatch, requirement, fix):
    put_triton(packages, "3.5.1")
    monkeypatch.setattr(metadata, "requires", lambda name: ["filelock", requirement])
    with pytest.raises(es.TargetError, match=f"3.6 or later, not 3.5.1; .*{re.escape(fix)}"):
        triton_package.installed_triton()


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
def test_a_product_that_loses_its_matrix_unit_says_so_once(packages, target):
    def source(text, *specs, **options):
        return warned(lambda: es.op(text, target=target, **options).source(*specs))

    single, half = es.Spec("float32", (16, 16)), es.Spec("float16", (32, 32))
    assert not source("y[M, N] = a[M, N] + 1", half) + source(PRODUCT, single, single)
    assert not source(PRODUCT, half, half, providers="native")
    (message,) = source(PRODUCT, half, half)
    assert f"on {target} run without the matrix unit" in message
    assert "Triton is missing; install" in message
    assert not source("c[M, N] +=! a[M, K] * b[N, K]", half, half)


def test_hopper_keeps_its_matrix_unit_without_triton(packages):
    op, texts = es.op(PRODUCT, target="cuda:sm_90"), []
    assert not warned(lambda: texts.append(op.source(HALF, HALF))) and "wgmma" in texts[0]


def test_doctor_flags_a_lost_matrix_unit(packages, monkeypatch, capsys):
    monkeypatch.setattr("einsmith.cli.doctor.target_names", lambda: ["cpu"])
    doctor(quick=True, as_json=True)
    found = json.loads(capsys.readouterr().out)
    (warning,) = found["targets"]["rocm:gfx942"]["warnings"]
    assert "without the matrix unit" in warning and "pip install" in warning
    assert found["versions"]["triton"] is None and not found["targets"]["cpu"]["warnings"]


def test_an_architecture_that_tritons_assemblers_lack_gets_cuda_c(packages, monkeypatch):
    put_triton(packages, "3.6.0", ptxas="12.8", ptxas_blackwell="12.9")
    paths = ptxas._paths
    monkeypatch.setattr(ptxas, "_paths", lambda d: (p for p in paths(d) if str(packages) in p))
    small = es.Spec("float16", (64, 64))
    with pytest.warns(RuntimeWarning, match="needs ptxas 13.0 or later, not 12.9 and 12.8; name"):
        artifact = es.op(PRODUCT, target="cuda:sm_110")._variant(small, small).artifact
    assert {source.language for source, _ in artifact.kernels} == {"cuda"}


def test_a_driver_for_cuda_12_gets_a_kernel_that_it_loads(mock_cuda):
    assert device_for("cuda").cuda_major == 12
    variant = es.op(PRODUCT, target="cuda")._variant(HALF, HALF)
    assert not warned(lambda: variant.executable)
    assert mock_cuda.variable("modules").value == len(variant.artifact.kernels)
    ((source, binary),) = variant.artifact.kernels
    assert binary.facts["cuda_major"] == 12 and re.search("wgmma|tl.dot", source.text)


@pytest.fixture
def only_nvrtc_13(monkeypatch):
    newer = tuple(each for each in nvrtc.installed_nvrtcs() if each.release >= (13, 0))
    monkeypatch.setattr(nvrtc, "installed_nvrtcs", lambda: newer)


def test_a_kernel_that_will_not_load_gives_way_to_one_that_will(
    mock_cuda, only_nvrtc_13, monkeypatch
):
    monkeypatch.setattr("einsmith.providers.generated._MOST_RIVALS", 1)
    variant = es.op(PRODUCT, target="cuda:sm_90")._variant(HALF, HALF)
    assert variant.artifact.kernels[-1][0].language == "cuda"
    with pytest.warns(RuntimeWarning, match="built by CUDA 13, and the driver is for CUDA 12"):
        executable = variant.executable
    assert executable.artifact is variant.artifact
    assert "tl.dot" in variant.artifact.kernels[-1][0].text
    again = es.op(PRODUCT, target="cuda:sm_90")._variant(HALF, HALF)
    assert not warned(lambda: again.executable)


def test_with_no_compiler_for_the_driver_the_error_gives_the_fix(mock_cuda, only_nvrtc_13):
    op = es.op("y[I] = x[I] + 1", target="cuda", providers="native")
    with pytest.raises(es.TargetError, match=r"not 13\..*pip install nvidia-cuda-nvrtc-cu12$"):
        op(np.ones(4, np.float32))


def test_a_compiled_graph_warns_though_workers_build_it(packages, monkeypatch):
    context = BuildContext("cuda:sm_80", 0, gpu("sm_80"), ("generated",), False, False)
    half = es.Spec("float16", (32, 32))
    variant = es.op(PRODUCT, target="cuda:sm_80")._variant(half, half)
    with warnings.catch_warnings(action="ignore"):
        artifact = variant.job.build()
    missing_tools._warned.clear()
    monkeypatch.setattr(batch, "run_all", lambda tasks: [artifact] * len(tasks))
    with pytest.warns(RuntimeWarning, match="without the matrix unit"):
        assert not batch.build_kernels([ProgramKernel(context, variant.program, "", "product")])
