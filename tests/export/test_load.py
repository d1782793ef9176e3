"""The folder that an export writes, and `es.load`."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.backends.registry import builder_for, device_for
from einsmith.cli.main import main
from einsmith.codegen.source import ErrorFlag, Source
from einsmith.ir.dtypes import FLOAT32, INT64
from einsmith.ir.expr import Param, Sym, Tensor

TEXT = "p[M, N] +=! a[M, K] * b[K, N]; c[M, N] = p[M, N] * alpha"
random = np.random.default_rng(0)


def whole(*shape):
    return random.integers(-3, 4, shape).astype(np.float32)


@pytest.fixture
def folder(tmp_path):
    op = es.op(TEXT, dynamic={"a": [0]})
    return op.export(tmp_path / "build", whole(6, 8), whole(8, 4), 2.0)


def test_load_needs_no_compiler_and_no_store(folder, tmp_path):
    script = f"""
import sys, numpy as np, einsmith as es
op = es.load({str(folder)!r})
a, b = np.arange(88, dtype="f").reshape(11, 8), np.arange(32, dtype="f").reshape(8, 4)
assert (op(a, b, 0.5) == a @ b / 2).all()
stages = ("einsmith.language.bind", "einsmith.plan.", "einsmith.lower.", "triton", "torch")
assert not [name for name in sys.modules if name.startswith(stages)]
"""
    source = str(Path(es.__file__).parent.parent)
    environment = {"PATH": "", "PYTHONPATH": source, "EINSMITH_CACHE_DIR": str(tmp_path / "none")}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
    assert not (tmp_path / "none").exists()


def test_a_loaded_op_is_called_as_its_op_was(folder):
    op, b = es.load(folder), whole(8, 4)
    assert (op.text, op.inputs, op.outputs) == (TEXT, ("a", "b", "alpha"), ("c",))
    for rows in (0, 1, 33):
        a, c = whole(rows, 8), np.empty((rows, 4), np.float32)
        assert_array_equal(op(a, b, 3), a @ b * 3)
        assert op(b=b, a=a, alpha=-0.5, out=c) is c
        assert_array_equal(c, a @ b * -0.5)


@pytest.mark.parametrize(
    "a",
    [
        whole(3, 9),
        whole(8),
        whole(3, 8).astype(np.float64),
        whole(8, 3).T,
        whole(25)[1:].reshape(3, 8),
    ],
)
def test_arguments_that_do_not_fit_are_refused(folder, a):
    with pytest.raises(es.ShapeError, match=r"exported for a=float32\[~6,8\].*cannot take a="):
        es.load(folder)(a, whole(8, 4), 1.0)


def test_scalars_keep_their_kind_and_sizes_their_value(tmp_path):
    x = np.arange(6)
    es.op("y[I] = x[I] * k where I in n").export(tmp_path, {"x": x, "k": 2, "n": 4})
    op = es.load(tmp_path)
    assert op(x=x, k=3, n=4).tolist() == [0, 3, 6, 9]
    with pytest.raises(es.ShapeError, match="n sets an extent, and was exported as 4"):
        op(x=x, k=3, n=5)
    with pytest.raises(es.ShapeError, match="k was exported as int"):
        op(x=x, k=0.5, n=4)


def test_an_output_written_in_part_keeps_the_form_it_was_exported_in(tmp_path):
    op, x, out = es.op("y[I] = x[I - 1] where I in range(1, 4)"), whole(4), np.full(4, 9, "f")
    kept = es.load(op.export(tmp_path / "kept", x, out=out))
    zeroed = es.load(op.export(tmp_path / "zeroed", x))
    assert kept(x, out=out).tolist() == [9, *x[:3]]
    assert zeroed(x).tolist() == [0, *x[:3]]
    with pytest.raises(es.ShapeError, match="exported with out="):
        kept(x)
    with pytest.raises(es.ShapeError, match="exported without out="):
        zeroed(x, out=out)


def test_earlier_calls_do_not_make_an_export_dynamic(tmp_path):
    op = es.op("y[I] = x[I] + 1")
    op(whole(4)), op(whole(5))
    with pytest.raises(es.ShapeError, match=r"exported for x=float32\[7\]"):
        es.load(op.export(tmp_path, whole(7)))(whole(8))


@pytest.mark.gpu
def test_a_gpu_export_loads_and_reports_a_bad_index(tmp_path):
    torch = pytest.importorskip("torch")
    x, ids = torch.randn(9, device="cuda"), torch.tensor([8, 0], device="cuda")
    op = es.load(es.op("y[I] = x[ids[I]]").export(tmp_path, x, ids))
    assert torch.equal(op(x, ids), x[ids])
    assert_array_equal(op(x.cpu().numpy(), ids.cpu().numpy()), x[ids].cpu().numpy())
    op(x, ids + 1)
    with pytest.raises(IndexError):
        es.synchronize()


def test_exporting_again_replaces_only_its_own_files(folder):
    (folder / "notes.txt").write_text("mine")
    es.op("y[I] = -x[I]").export(folder, whole(4), name="other")
    assert not (folder / "op.h").exists()
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "example.c").write_text("edited")
    with pytest.raises(es.Error, match=r"example\.c, which has been edited"):
        es.op("y[I] = x[I]").export(folder, whole(4))
    assert es.load(folder)(np.ones(4, "f")).tolist() == [-1] * 4


@pytest.mark.parametrize("file", ["Makefile", "manifest.json"])
def test_a_users_file_is_never_replaced(tmp_path, file):
    (tmp_path / file).write_text("{}")
    with pytest.raises(es.Error, match=f"export would replace .*{file}"):
        es.op("y[I] = x[I]").export(tmp_path, whole(4))
    assert [path.name for path in tmp_path.iterdir()] == [file]


def test_a_call_of_the_vendor_library_is_not_exported(tmp_path):
    pytest.importorskip("torch")
    op = es.op("c[M, N] +=! a[M, K] * b[K, N]", providers=["aten"])
    with pytest.raises(es.TargetError, match="vendor's library"):
        op.export(tmp_path, whole(4, 4), whole(4, 4))
    assert not list(tmp_path.iterdir())


def test_mistakes_are_explained(tmp_path):
    op, x = es.op("y[I] = x[I]"), whole(4)
    for name in ["", "a b", "$(shell false)", "../up", "example", "es_min", "é", "a\n", 3]:
        with pytest.raises(es.ProgramError, match="name"):
            op.export(tmp_path, x, name=name)
    with pytest.raises(es.Error, match="folder's path"):
        op.export(x, x)
    (tmp_path / "file").touch()
    with pytest.raises(es.Error, match="cannot write"):
        op.export(tmp_path / "file", x)
    with pytest.raises(es.TargetError, match="no launcher in C"):
        es.op("y[I] = x[I]", target="cuda:interpreter").export(tmp_path, x)
    with pytest.raises(es.Error, match=r"cannot read .*manifest\.json"):
        es.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "has version 4, and this Einsmith reads version 3"),
        ({"files": {"../outside": "0"}}, "outside its folder"),
        ({"arguments": ["a"]}, "malformed"),
        ({"artifact": []}, "malformed"),
    ],
)
def test_a_damaged_manifest_is_explained(folder, change, message):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(es.Error, match=message):
        es.load(folder)


def test_a_changed_kernel_is_not_run(folder):
    path = next(folder.glob("kernels/*.so"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(es.Error, match=f"{path.name} has changed"):
        es.load(folder)


def test_a_manifest_of_version_1_still_loads(tmp_path):
    """The manifest is frozen. Its kernel is built here, so that no binary is in the repository."""
    frozen = Path(__file__).with_name("version_1")
    text, device = (frozen / "gather.c").read_text(), device_for("cpu")
    tensors = [Tensor.dense("", dtype, ()) for dtype in (FLOAT32, INT64, FLOAT32)]
    arguments = (*tensors, Sym("n", 1), Param("alpha", FLOAT32), ErrorFlag())
    code = (
        builder_for("c", device).build(Source("gather", "c", text, arguments, (), 1), device).code
    )
    manifest = (frozen / "manifest.json").read_text()
    for file, mark, data in [("c", "1" * 64, text.encode()), ("so", "2" * 64, code)]:
        manifest = manifest.replace(mark, hashlib.sha256(data).hexdigest())
        (tmp_path / f"gather.{file}").write_bytes(data)
    (tmp_path / "manifest.json").write_text(manifest)
    op, x = es.load(tmp_path), whole(5)
    assert_array_equal(op(x, np.array([4, 4, 0]), 0.5), x[[4, 4, 0]] / 2)
    with pytest.raises(IndexError, match="x is read out of bounds"):
        op(x, np.array([5]), 1.0)


def test_a_new_manifest_keeps_the_field_names_of_version_1(folder):
    """Loading passes over a kernel's field that it does not know, so it would miss a renaming."""
    folders = Path(__file__).with_name("version_1"), folder
    old, new = (json.loads((each / "manifest.json").read_text()) for each in folders)
    assert old.keys() == new.keys() and old["artifact"].keys() == new["artifact"].keys()
    assert old["artifact"]["kernels"][0].keys() <= new["artifact"]["kernels"][0].keys()


def test_the_command_exports_for_an_absent_gpu(tmp_path, capsys):
    pytest.importorskip("triton")
    words = ["-i", "x=float16[64]", "--dynamic", "x:0", "-t", "cuda:sm_80", "--name", "twice"]
    with pytest.raises(SystemExit) as ending:
        main(["export", "y[I] = x[I] * 2", *words, "-o", str(tmp_path)])
    assert not ending.value.code
    assert "libtwice.a" in capsys.readouterr().out
    assert "twice_run" in (tmp_path / "twice.h").read_text()
    assert next(tmp_path.glob("kernels/*.cubin")).read_bytes().startswith(b"\x7fELF")
    assert es.load(tmp_path).target == "cuda:sm_80"
