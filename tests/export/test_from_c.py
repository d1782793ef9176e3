"""Exports, built with make and called from C."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.backends.registry import device_for
from einsmith.export.folder import write_package
from einsmith.export.package import Package, read_package
from einsmith.export.templates import shared_text
from einsmith.ir.dtypes import DType
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.launch_plan import LaunchPlan
from tests.backends.cuda.mock_gpu import compile_c
from tests.backends.cuda.rig import built, product
from tests.export.caller import Refused, run, without_python

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
ARGUMENT, SHAPE, STRIDE, ALIGNMENT, OVERLAP, INDEX, MEMORY, DEVICE = range(1, 9)


def only(*kinds):
    cases = [pytest.param(k, marks=[pytest.mark.gpu] if k == "cuda" else []) for k in kinds]
    return pytest.mark.parametrize("bench", cases, indirect=True)


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def blank(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def test_a_dynamic_product(bench):
    dtype = np.float32 if bench.target == "cpu" else np.float16
    b = whole(128, 264, dtype=dtype)
    folder = bench.export(PRODUCT, es.Spec(b.dtype.name, (2240, 128)), b, dynamic={"a": [0]})
    for rows in (300, 1, 0):
        a, c = whole(rows, 128, dtype=dtype), blank(rows, 264, dtype=dtype)
        bench.call(folder, a=a, b=b, c=c)
        assert_array_equal(c, a.astype(np.float64) @ b)


@pytest.mark.mostly_slow(2)
def test_a_dynamic_program_of_several_kernels_with_scalars(bench):
    text = """
    h[M, N] +=! x[M, K] * w[K, N]
    total[N] +=! h[M, N]
    g[M, N] = h[M, N] * alpha - total[N] + (shift if lifted else 0)
    gram[N, P] +=! g[M, N] * h[M, P]
    """
    w = whole(64, 72)
    sample = {"x": whole(400, 64), "w": w, "alpha": 0.5, "shift": 1, "lifted": True}
    folder = bench.export(text, sample, outputs=["gram", "total"], dynamic={"x": [0]})
    (artifact,) = read_package(folder).plan.artifacts
    assert len(artifact.kernels) > 1
    assert artifact.scratch
    own_workspace = "TRY(op_allocate(handle, bytes, &workspace));"
    for rows, lifted, tamper in [(70, True, ""), (3, False, own_workspace)]:
        x, gram, total = whole(rows, 64), blank(72, 72), blank(72)
        scalars = {"alpha": 1.5, "shift": -7, "lifted": lifted}
        bench.call(folder, tamper=tamper, x=x, w=w, gram=gram, total=total, **scalars)
        h = x.astype(np.float64) @ w
        assert_array_equal(total, h.sum(0))
        assert_array_equal(gram, (h * 1.5 - h.sum(0) - 7 * lifted).T @ h)


@only("mock", "cuda")
def test_descriptors_are_encoded_in_c(bench):
    """A kernel written by hand, so that the test does not depend on the compiler's choices."""
    device, source = device_for(bench.target), product(DType.BFLOAT16, k=64)
    if "tma" not in device.features:
        pytest.skip("this GPU has no TMA")
    waiting = source.text.replace("    row =", "    tl.extra.cuda.gdc_wait()\n    row =")
    source = replace(source, text=waiting, overlaps=True)
    a, b, c = source.written
    kernels = ((source, built(source, device)),)
    artifact = Artifact(f"cuda:{device.arch}", "", (a, b), (c,), (), (), kernels)
    package = Package.of(LaunchPlan.of(artifact), artifact.target)
    write_package(bench.folder / "made", package, device)
    folder = bench.make(bench.folder / "made")
    for rows, depth in [(200, 208), (3, 0)]:
        a, b = (whole(n, depth, dtype=ml_dtypes.bfloat16) for n in (rows, 72))
        bench.call(folder, a=a, b=b, c=(c := blank(rows, 72)))
        assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)
    if bench.mock:
        assert [config.numAttrs for config in bench.mock.launches] == [1, 1]
        assert [(each["type"], each["swizzle"]) for each in bench.mock.maps[:2]] == [(9, 3)] * 2
    with pytest.raises(Refused, match="is 8, and must be a multiple of 16"):
        bench.call(folder, a=a.reshape(0, 8), b=whole(72, 8, dtype=a.dtype), c=blank(0, 72))


@only("cpu")
def test_a_processor_that_lacks_a_feature_is_an_error(bench):
    if "amx-tile" in (features := device_for("cpu").features) or "sse2" not in features:
        pytest.skip("this processor has every feature, or is of another family")
    folder = bench.make(es.op("y[I] = x[I]", target="cpu:amx").export(bench.folder, whole(4)))
    with pytest.raises(Refused, match="which this processor lacks"):
        bench.call(folder, x=whole(4), y=blank(4))
    with pytest.raises(es.TargetError, match="lacks"):
        es.load(folder)(whole(4))


def test_a_scatter_updates_in_place_and_reports_a_bad_index(bench):
    ids, source, target = np.array([4, 0, 4, 2, 4]), whole(5, 6), whole(7, 6)
    arrays = {"dst": target, "ids": ids, "src": source}
    folder = bench.export("dst[ids[I], J] +=. src[I, J]", arrays)
    expected = target.copy()
    np.add.at(expected, ids, source)
    bench.call(folder, **arrays)
    assert_array_equal(target, expected)
    ids[1] = 7
    with pytest.raises(Refused, match="dst") as refusal:
        bench.call(folder, **arrays)
    assert refusal.value.status == INDEX


@only("cpu", "mock")
def test_strides_may_vary_run_backward_and_broadcast(bench):
    def arguments(rows, pitch):
        memory = whole(rows, pitch)
        one = np.full(1, 2, np.float32)
        spread = np.ndarray((4,), np.float32, one, strides=(0,))
        return {"a": memory[:, :4], "b": whole(5)[::-1], "s": np.array(3, np.float32), "t": spread}

    text = "y[M, N] = a[M, N] * b[N + 1] + s[] * t[N] where N in 4"
    folder = bench.export(text, arguments(6, 8), dynamic={"a": [0]})
    given, y = arguments(9, 12), blank(9, 4)
    bench.call(folder, y=y, **given)
    assert_array_equal(y, given["a"] * given["b"][1:] + 6)


@only("cpu")
@pytest.mark.parametrize(
    ("tamper", "status", "message"),
    [
        ("arguments.b.shape[0] = 9;", SHAPE, r"b.shape\[0\] is 9, and must be 8"),
        ("arguments.c.shape[0] = 4;", SHAPE, r"c.shape\[0\] is 4, and must be 5"),
        ("arguments.a.shape[0] = -1;", SHAPE, "is -1, and must be from 0 to"),
        ("arguments.a.shape[0] = INT64_MAX;", SHAPE, "must be from 0 to"),
        ("arguments.b.strides[0] = 1, arguments.b.strides[1] = 8;", STRIDE, r"b.strides\[0\] is 1"),
        ("arguments.a.data++;", ALIGNMENT, "a.data must lie at a multiple of 16"),
        ("workspace = (void *)8;", ALIGNMENT, "workspace"),
        ("arguments.b.data = NULL;", ARGUMENT, "b.data is NULL"),
        ("arguments.c.data = (float *)arguments.a.data + 4;", OVERLAP, "a and c share memory"),
    ],
)
def test_guards(bench, guarded_product, tamper, status, message):
    with pytest.raises(Refused, match=message) as refusal:
        bench.call(
            guarded_product(bench), tamper=tamper, a=whole(5, 8), b=whole(8, 4), c=blank(5, 4)
        )
    assert refusal.value.status == status


@pytest.fixture(scope="module")
def guarded_product():
    folders = []

    def folder(bench):
        if not folders:
            folders.append(bench.export(PRODUCT, whole(6, 8), whole(8, 4), dynamic={"a": [0]}))
        return folders[0]

    return folder


@only("cpu")
def test_a_scalar_that_its_operand_s_type_cannot_hold_is_refused(bench):
    x, y = np.uint8([10, 250]), np.zeros(2, np.uint8)
    folder = bench.export("y[I] = min(x[I], (1 << k) - 1)", x, 4)
    bench.call(folder, x=x, y=y, k=7)
    assert y.tolist() == [10, 127]
    with pytest.raises(Refused, match="fit in uint8"):
        bench.call(folder, x=x, y=y, k=9)
    with pytest.raises(es.ShapeError, match="fit in uint8"):
        es.load(folder)(x, 9)


@only("cpu")
def test_a_size_that_would_read_out_of_bounds_is_refused(bench):
    folder = bench.export("y[I] = x[I + 3] where I in 5", whole(10), dynamic=True)
    y = blank(5)
    bench.call(folder, x=(x := whole(8)), y=y)
    assert_array_equal(y, x[3:])
    with pytest.raises(Refused, match=r"x.shape\[0\]") as refusal:
        bench.call(folder, x=whole(7), y=y)
    assert refusal.value.status == SHAPE


@only("cpu", "cuda")
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2fnuz])
def test_the_example_prints_right_values(bench, dtype):
    x = es.Spec(np.dtype(dtype).name, (10, 3))
    text = "y[M, N] = (x[M, N].cast(float32) * -2).cast(x.dtype); s[] +=! x[M, N].cast(float32)"
    folder = bench.export(text, x, outputs=["y", "s"], dynamic={"x": [0]})
    data = np.resize([0.25, 1.0, 0.5, 2.0, 0.75, 1.5, 1.25], 21 * 3)
    lines = run(folder / "example", 21, env=without_python()).splitlines()
    found = {line.split()[0]: [float(word) for word in line.split()[2:]] for line in lines}
    assert found == {"y": (-2 * data[:8]).tolist(), "s": [data.sum()]}


@only("cpu", "mock")
def test_names_and_comments_never_become_code(bench):
    text = """# */ #error /* $(shell false) $name ??/ \\
    EOF[I] = int[I] + errno[I] * größe[I] + gr_e[I] * SIZE_MAX - new[I]  # */ "\\
    """
    arrays = [whole(n + 4)[:4] for n in range(5)]
    arrays.insert(4, 2.0)
    folder = bench.export(text, *arrays, name="math")
    header = (folder / "math.h").read_text()
    *inputs, output = re.findall(r"\} (\w+);", header.partition("typedef struct {")[2])[:6]
    assert "gr_e" in inputs[3:], "a name that C can take must stay as it is"
    (scalar,) = re.findall(r"double (\w+);", header)
    a, b, c, d, _, e = arrays
    y = blank(4)
    bench.call(
        folder, "math", **dict(zip([*inputs, output, scalar], [a, b, c, d, e, y, 2.0], strict=True))
    )
    assert_array_equal(y, a + b * c + d * 2 - e)
    if shutil.which("c++"):
        run("c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", folder / "math.h")


@only("cpu")
def test_two_exports_link_into_one_program(bench):
    first = bench.export("y[I] = exp(x[I])", whole(4), name="first")
    second = bench.export("y[I] = exp(x[I]) * 2", whole(4), name="second")
    (main := bench.folder / "both.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        int main(void) {
          _Alignas(16) float x[4] = {0}, y[4], z[4];
          first_handle *one; second_handle *two;
          if (first_create(&one, 1) || second_create(&two, 2)) return 1;
          if (first_run(one, &(first_arguments){{x, {4}}, {y, {4}}}, NULL, NULL)) return 2;
          if (second_run(two, &(second_arguments){{y, {4}}, {z, {4}}}, NULL, NULL)) return 3;
          printf("%f", z[3]);
        }
    """)
    libraries = [first / "libfirst.a", second / "libsecond.a", "-fopenmp", "-lm"]
    run("cc", "-I", first, "-I", second, main, *libraries, "-o", bench.folder / "both")
    assert_allclose(float(run(bench.folder / "both")), 2 * np.e, rtol=1e-6)


@only("mock")
def test_another_gpu_or_a_failing_one_is_an_error(bench):
    folder = bench.export("y[I] = x[I] + 1", whole(4))
    for variable, value, message in [
        ("launch_status", 1, "cuLaunchKernelEx failed"),
        ("major", 8, "the kernels are for sm_90, and GPU 0 is sm_80"),
        ("init_status", 100, "cuInit failed"),
    ]:
        bench.mock.variable(variable).value = value
        with pytest.raises(Refused, match=message) as refusal:
            bench.call(folder, x=whole(4), y=blank(4))
        assert refusal.value.status == DEVICE


def test_the_launcher_declares_the_driver_as_its_header_does(tmp_path):
    for file in ("sizes.h", "guards.h", "gpu.h"):
        (tmp_path / file).write_text(shared_text(file))
    text = shared_text("cuda.h")
    checks = [
        f"(int)ES{name} == (int)CU{name}" for name in re.findall(r"^  ES(\w+) = ", text, re.M)
    ]
    assert len(checks) > 10
    pairs = {
        "es_map": "CUtensorMap",
        "es_attribute": "CUlaunchAttribute",
        "es_config": "CUlaunchConfig",
    }
    checks += [f"sizeof({ours}) == sizeof({theirs})" for ours, theirs in pairs.items()]
    fields = {"block": "blockDimX", "shared": "sharedMemBytes", "stream": "hStream"}
    fields |= {"attributes": "attrs", "count": "numAttrs"}
    checks += [
        f"offsetof(es_config, {a}) == offsetof(CUlaunchConfig, {b})" for a, b in fields.items()
    ]
    checks.append("offsetof(es_attribute, value) == offsetof(CUlaunchAttribute, value)")
    lines = [
        "#include <stddef.h>\n#include <cuda.h>",
        "typedef enum { ES_OK, ES_ERROR_ARGUMENT, ES_ERROR_SHAPE, ES_ERROR_STRIDE,"
        " ES_ERROR_ALIGNMENT, ES_ERROR_OVERLAP, ES_ERROR_MEMORY, ES_ERROR_DEVICE } es_status;",
        '#include "guards.h"',
        text,
        *(f'_Static_assert({check}, "{check}");' for check in checks),
    ]
    (tmp_path / "check.c").write_text("\n".join(lines))
    compile_c("-fsyntax-only", tmp_path / "check.c")


@only("cpu")
def test_the_manual_runs_as_written(bench, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "export.md").read_text()
    monkeypatch.chdir(bench.folder)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.S)), names)
    assert_array_equal(names["c"], np.full((100, 32), 64))
    Path("main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.S)[1])
    run("make", "-C", "build", "OPENMP=")
    run("cc", "-Ibuild", "main.c", "build/libmm.a", "-lm", "-o", "main")
    assert run("./main") == "6\n"
