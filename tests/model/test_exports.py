"""A model's export, from C and through `es.load`."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einsmith as es
from einsmith.graph.sizes import Formula
from tests.backends.rocm.mock_gpu import MockHip
from tests.export.caller import Bench, OtherSystem, Refused, run
from tests.export.conftest import bench  # noqa: F401
from tests.model.sources import (
    W1,
    Written,
    accumulator,
    model_of,
    normal,
    perceptron,
    perceptron_in_numpy,
)
from tests.needs import require

RUN = "TRY(model_run(handle, &arguments, NULL, NULL));"


def exported(bench, source, *args, **options):  # noqa: F811
    model = model_of(source, target=bench.target, providers=bench.providers, **options)
    return bench.make(model.export(bench.folder / "export", *args))


def check_perceptron(bench, monkeypatch):  # noqa: F811
    folder = exported(bench, perceptron(), es.Spec("float32", (2, 7, 16)))
    monkeypatch.chdir(folder)
    for shape in [(2, 7), (1, 40)]:
        x, y = normal(*shape, 16), np.zeros((*shape, 5), np.float32)
        bench.call(folder, "model", x=x, y=y)
        assert_allclose(y, perceptron_in_numpy(x), rtol=1e-4, atol=1e-4)
    return folder


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    own = Bench("cpu", tmp_path_factory.mktemp("model"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        return own, check_perceptron(own, monkeypatch)


def test_the_example_finds_its_weights_and_takes_sizes(on_cpu):
    _, folder = on_cpu
    x = np.resize(np.float32([0.25, 1, 0.5, 2, 0.75, 1.5, 1.25]), (3, 2, 16))
    printed = run(folder / "example", 3, 2).removeprefix("y =").split()
    assert_allclose(np.float32(printed), perceptron_in_numpy(x).ravel()[:8], rtol=1e-4, atol=1e-4)
    assert "x, read: float32[batch, length, 16]" in (folder / "model.h").read_text()
    assert (folder / "model.c").stat().st_size < 32_000


def test_load_takes_any_size_and_layout(on_cpu):
    loaded = es.load(on_cpu[1])
    assert (loaded.inputs, loaded.outputs) == (("x",), ("y",))
    for x in (normal(2, 7, 16), normal(1, 1, 16), normal(16, 9, 3).T):
        assert_allclose(loaded(x=x), perceptron_in_numpy(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(
        es.ShapeError, match=r"exported for x=float32\[batch,length,16\], and cannot"
    ):
        loaded(normal(2, 7, 15))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: None, "cannot open model.weights"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:-256], "bytes, and was exported with"),
        (lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], "is damaged"),
        (lambda data: data[:256] + data[264:272] + data[256:264] + data[272:], "is damaged"),
        (lambda data: data[:24] + bytes(8) + data[32:], "another export"),
    ],
)
def test_wrong_weights_are_refused(on_cpu, tmp_path, monkeypatch, damage, message):
    own, folder = on_cpu
    copy = shutil.copytree(folder, tmp_path / "copy")
    data = damage((copy / "model.weights").read_bytes())
    (copy / "model.weights").unlink()
    if data is not None:
        (copy / "model.weights").write_bytes(data)
    monkeypatch.chdir(copy)
    with pytest.raises(Refused, match=f"^9 .*{message}"):
        own.call(copy, "model")
    with pytest.raises(es.Error, match=r"model\.weights"):
        es.load(copy)


def test_the_manifest_has_a_version(on_cpu, tmp_path):
    manifest = json.loads((on_cpu[1] / "manifest.json").read_text())
    assert manifest["version"] == 3
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 4}))
    with pytest.raises(es.Error, match="upgrade Einsmith"):
        es.load(tmp_path)


def test_state_lasts_between_calls_in_c(bench, monkeypatch):  # noqa: F811
    folder = exported(bench, accumulator(), es.Spec("float32", (1, 4)))
    monkeypatch.chdir(folder)
    x, y = normal(3, 4), np.zeros(4, np.float32)
    rows = "arguments.x.shape[0] = {};".format
    before = f"{rows(2)} {RUN} TRY(model_reset(handle)); {rows(1)} {RUN} {rows(3)}"
    bench.call(folder, "model", before, x=x, y=y)
    assert_allclose(y, 2 * (np.arange(4) + x[0] + x.sum(0)), atol=1e-5)
    if bench.mock:  # it counts a graph's launches, and runs none of them
        bench.call(folder, "model", RUN * 4, x=x, y=y)
        assert bench.mock.variable("captured").value > 0
        assert bench.mock.variable("objects").value == 0
        assert bench.mock.variable("allocations").value == 4, "only the caller's x and y are left"
        return
    bench.call(folder, "model", RUN * 4, x=x, y=y)
    assert_allclose(y, 2 * (np.arange(4) + 5 * x.sum(0)), atol=1e-4)
    loaded = es.load(folder)
    loaded(x)
    assert_allclose(loaded(x[:1]), 2 * (np.arange(4) + x[0] + x.sum(0)), atol=1e-5)
    loaded.reset()
    assert_allclose(loaded(x), 2 * (np.arange(4) + x.sum(0)), atol=1e-5)


@pytest.mark.needs("opencl")
def test_an_export_for_opencl(tmp_path, monkeypatch):
    check_perceptron(Bench("opencl", tmp_path), monkeypatch)


def test_an_export_for_rocm(tmp_path, monkeypatch):
    check_perceptron(Bench("rocm:mi300x", tmp_path, MockHip(tmp_path), "triton"), monkeypatch)


def check_layers(bench, monkeypatch):  # noqa: F811
    """They are large enough for a team of threads."""
    folder = exported(bench, perceptron(), es.Spec("float32", (64, 256, 16)), dynamic=False)
    monkeypatch.chdir(folder)
    x, y = normal(64, 256, 16), np.zeros((64, 256, 5), np.float32)
    bench.call(folder, "model", x=x, y=y)
    assert_allclose(y, perceptron_in_numpy(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [(), ("OPENMP=",), ("CC=clang-19",)])
def test_each_kind_of_threads(tmp_path, monkeypatch, settings):
    require(*(each.removeprefix("CC=") for each in settings if "CC" in each))
    check_layers(OtherSystem("cpu", tmp_path, settings=settings), monkeypatch)


@pytest.mark.slow
def test_an_export_for_arm(tmp_path, monkeypatch):
    require("qemu-aarch64", "aarch64-linux-gnu-gcc")
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    check_layers(OtherSystem("cpu:aarch64", tmp_path, emulator=emulator), monkeypatch)


def test_names_are_never_code_and_floats_follow_from_sizes(tmp_path, monkeypatch):
    def build(b, x):
        return b.call("mul.Tensor", x, Formula(1 / x.shape[0] ** 0.5)), x

    name = 'a"); abort(); /* */ %s\n#error?'
    source = Written(build, [(name, "float32", ("n */ \\",))], outputs=("int", name))
    own = Bench("cpu", tmp_path)
    folder = exported(own, source, normal(4), dynamic=True)
    monkeypatch.chdir(folder)
    x, y, same = normal(9), np.zeros(9, np.float32), np.zeros(9, np.float32)
    own.call(folder, "model", a_abort_s_error=x, int_1=y, a_abort_s_error_2=same)
    assert_allclose([y, same], [x / 3, x], rtol=1e-6)
    assert_allclose(es.load(folder)({name: x}), [x / 3, x], rtol=1e-6)


def test_a_size_of_one_that_the_general_graph_excludes_gets_a_plan(tmp_path):
    def build(b, x):
        return b.call("neg" if b.holds("eq", x.shape[1], 1) else "abs", x)

    source = Written(build, [("x", "float32", ("m", "n"))])
    loaded = es.load(model_of(source, dynamic=True).export(tmp_path, normal(2, 3)))
    for x in (normal(1, 1), normal(4, 1), normal(1, 4), normal(5, 4)):
        assert_allclose(loaded(x), -x if x.shape[1] == 1 else abs(x))
    assert source.builds == 2


def test_an_example_with_an_empty_cache_serves_any_first_step_and_those_after(tmp_path):
    ports = [("past", "float32", ("seen", 3)), ("new", "float32", ("length", 3))]
    model = model_of(Written(lambda b, past, new: b.call("cat", [past, new], 0), ports))
    loaded = es.load(model.export(tmp_path, normal(0, 3), normal(4, 3)))
    for seen, length in [(0, 4), (0, 9), (0, 1), (1, 1), (9, 1), (9, 3)]:
        past, new = normal(seen, 3), normal(length, 3)
        assert_allclose(loaded(past, new), np.concatenate([past, new]))


@pytest.mark.needs("webgpu")
def test_load_runs_a_target_with_no_launcher_on_its_own_arrays(tmp_path):
    x = normal(3, 4)
    loaded = es.load(model_of(accumulator(), target="webgpu", dynamic=False).export(tmp_path, x))
    loaded(x)
    found = loaded(es.to_device(np.ascontiguousarray(x.T), "webgpu").T)
    assert_allclose(found.numpy(), 2 * (np.arange(4) + 2 * x.sum(0)), atol=1e-5)


def test_a_weight_is_not_held_twice_for_one_row_and_for_many(tmp_path):
    weight = normal(640, 512)

    def build(b, x):
        return b.call("mm", x, b.constant(weight).permuted([1, 0]))

    folder = model_of(Written(build, [("x", "float32", ("rows", 512))])).export(
        tmp_path, weight[:1]
    )
    assert (folder / "model.weights").stat().st_size < 1.25 * weight.nbytes
    for x in (normal(1, 512), normal(50, 512)):
        assert_allclose(es.load(folder)(x), x.astype(np.float64) @ weight.T, atol=1e-3)


def test_equal_weights_are_held_once_and_a_users_file_is_kept(tmp_path):
    def build(b, x):
        return tuple(b.call("mul.Tensor", x, b.constant(W1.copy())) for _ in range(2))

    model = model_of(Written(build, [("x", "float32", W1.shape)], outputs="yz"))
    weights = model.export(tmp_path, W1, name="twice") / "twice.weights"
    assert weights.stat().st_size == 256 + W1.nbytes
    weights.write_bytes(b"mine")
    with pytest.raises(es.Error, match="has been edited"):
        model.export(tmp_path, W1, name="twice")
    assert weights.read_bytes() == b"mine"
