import json
from dataclasses import replace
from itertools import pairwise

import pytest

from einsmith.backends.driver import Binary
from einsmith.codegen.source import Descriptor, ErrorFlag, Source
from einsmith.ir.build import apply
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Param, Sym, Tensor, ceil_div
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import FormatError, dump_artifact, load_artifact
from einsmith.runtime.layout import normalised, span
from einsmith.runtime.memory_plan import LiveRange, arrange
from einsmith.runtime.signature import Signature

N = Sym("n", 1000, 4)
ALPHA = Param("alpha", FLOAT32)


def chain(length):
    """Kernels that each read what the one before wrote."""
    tensors = [Tensor.dense(f"t{i}", FLOAT32, (N, 3)) for i in range(length + 1)]
    kernels = []
    for i, (read, written) in enumerate(pairwise(tensors)):
        view = Descriptor(read, (N * 3,), (1,), (64,))
        arguments = (view, written, N, ALPHA, ErrorFlag())
        source = Source(f"k{i}", "c", f"text {i}", arguments, (written,), ceil_div(N, 64), ("bad",))
        kernels.append((source, Binary(bytes([i]) * 9, {"shared": i})))
    conditions = (apply("lt", 8, N),)
    ends = (tensors[0],), (tensors[-1],)
    return Artifact("cpu:avx2", "{}", *ends, (ALPHA,), conditions, tuple(kernels))


def tensor(shape, strides, alignment=16):
    return Tensor("x", FLOAT32, shape, strides, alignment)


def test_an_artifact_survives_json():
    manifest, blobs = dump_artifact(chain(3))
    assert load_artifact(json.loads(json.dumps(manifest)), blobs.__getitem__) == chain(3)


def test_loading_refuses_other_versions_damage_and_paths():
    manifest, blobs = dump_artifact(chain(1))
    with pytest.raises(FormatError, match="version 9"):
        load_artifact(manifest | {"version": 9}, blobs.__getitem__)
    with pytest.raises(FormatError, match="damaged"):
        load_artifact(manifest, lambda name: blobs[name][:-1])
    manifest["kernels"][0]["source"] = "../elsewhere"
    with pytest.raises(FormatError, match="malformed"):
        load_artifact(manifest, lambda name: pytest.fail(f"{name} was read"))


def test_scratch_is_shared_only_by_tensors_that_never_meet():
    places = (
        chain(7).lifetimes,
        arrange([LiveRange(*each, 256) for each in chain(7).lifetimes.values()])[0],
    )
    assert dict(zip(*places, strict=True)) == {f"t{i}": 0 if i % 2 else 256 for i in range(1, 7)}


def test_assumptions_guard_the_sizes():
    assert chain(1).allows({"n": 12}) and not chain(1).allows({"n": 8})


def test_a_span_covers_negative_strides():
    assert span(tensor((3, 4), (-10, 2))) == (-80, 28)
    assert span(tensor((3, 0), (1, 1))) == (0, 0)
    assert span(tensor((), ())) == (0, 4)


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (2, 1, 3), (1, 1), (4, 0, 2)])
def test_strides_that_reach_nothing_are_normalised(shape):
    dense = Tensor.dense("x", FLOAT32, shape)
    odd = [77 if n == 1 or 0 in shape else s for n, s in zip(shape, dense.strides, strict=True)]
    assert normalised(replace(dense, strides=tuple(odd))) == dense


@pytest.mark.parametrize(
    ("actual", "sizes"),
    [
        (tensor((8, 3), (3, 1)), {"n": 8}),
        (tensor((0, 3), (0, 0)), {"n": 0}),
        (tensor((6, 3), (3, 1)), None),
        (tensor((8, 4), (4, 1)), None),
        (tensor((8, 3), (1, 8)), None),
        (tensor((8, 3), (3, 1), alignment=4), None),
        (tensor((2**31, 3), (3, 1)), None),
        (tensor((8,), (1,)), None),
    ],
)
def test_a_signature_admits_only_what_its_kernels_assume(actual, sizes):
    assert Signature((tensor((N, 3), (3, 1)),)).match(Signature((actual,))) == sizes
