"""Pretrained models, compiled and from C. All but the smallest need `--full`, and downloads."""

from contextlib import chdir

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einsmith as es
from tests.export.caller import Bench

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
needs_full = pytest.mark.unsampled


def sentences(batch, length):
    """Each but the first ends in padding."""
    mask = np.arange(length) < np.linspace(length, 1, batch + 1)[:-1, None]
    ids = RANDOM.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


@pytest.fixture(scope="module")
def minilm():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path)
    return path, lambda given: session.run(None, given)[0]


def check(found, expected):
    assert_allclose(found, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def check_from_c(bench, folder, given, name, expected):
    found = np.zeros_like(expected)
    with chdir(folder):
        bench.call(folder, "model", **given, **{name: found})
    check(found, expected)


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("webgpu", marks=[pytest.mark.needs("webgpu"), needs_full])]
)
def test_minilm(minilm, target):
    path, expected = minilm
    model = es.model(path, target=target, dynamic=True)
    for given in (sentences(3, 20), sentences(2, 37)):
        check(model(given), expected(given))


@needs_full
def test_minilm_from_c(minilm, tmp_path):
    path, expected = minilm
    bench = Bench("cpu", tmp_path)
    folder = bench.make(es.model(path).export(tmp_path / "out", sentences(1, 16)))
    for given in (sentences(1, 16), sentences(1, 1), sentences(5, 131)):
        check_from_c(bench, folder, given, "last_hidden_state", expected(given))
        check(es.load(folder)(given), expected(given))


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("microsoft/resnet-50", "ResNetForImageClassification", (1, 3, 224, 224)),
        ("openai/whisper-tiny", "WhisperModel", (1, 80, 3000)),
    ],
)
@needs_full
def test_a_module(tmp_path, name, kind, shape):
    import torch
    import transformers

    module = getattr(transformers, kind).from_pretrained(name).eval()
    module = module.encoder if kind == "WhisperModel" else module
    x = RANDOM.standard_normal(shape, np.float32)
    with torch.no_grad():
        expected = module(torch.from_numpy(x))[0].numpy()
    model = es.model(module, x)
    check(model(x), expected)
    bench = Bench("cpu", tmp_path)
    folder = bench.make(model.export(tmp_path / "out", x))
    check_from_c(bench, folder, {model.inputs[0]: x}, model.outputs[0], expected)
