"""What is too long for every change: `python -m pytest tests/torch/compile/thorough.py`.

It downloads five pretrained models, 1.7 GB in all.
"""

import copy
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import einsmith.torch
from einsmith.torch.bench.architectures import ARCHITECTURES
from einsmith.torch.bench.subjects import named_model
from einsmith.torch.compile import Report
from tests.torch.compile.graphs import check_graph, check_random_graph
from tests.torch.compile.joint_graphs import check_joint_graph
from tests.torch.compile.operators import OPERATORS, with_gradient
from tests.torch.compile.resnet import resnet18
from tests.torch.compile.support import assert_same, devices, interpret, shorten_windows, strict
from tests.torch.compile.training import check_random_training
from tests.torch.compile.updates import check_random_updates

pytestmark = strict
doors = pytest.mark.parametrize("door", ["compile", "enable"])


@contextmanager
def through(door, model, **options):
    """Sends a model's `forward` through a door, and holds it to 95% of its compute calls."""
    if door == "compile":
        counts = Report()
        model.forward = torch.compile(
            model.forward, backend="einsmith", options={"report": counts}, **options
        )
        yield
        del model.forward
    else:
        with einsmith.torch.use() as counts:
            yield
    served, left = counts.served.total(), counts.fallbacks.total()
    print(f"\n{door}: {served} served, {dict(counts.fallbacks)} in ATen", file=sys.stderr)
    assert served > 0 and served >= 0.95 * (served + left), str(counts)


@doors
@torch.no_grad()
def test_pretrained_bert(door):
    name = "google-bert/bert-base-uncased"
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is [MASK].", "A [MASK] barks."]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    expected = model(**batch).logits
    with through(door, model):
        logits = model(**batch).logits
    assert_same(logits, expected)
    assert tokenizer.decode(logits[0, 6].argmax()) == "paris"


@doors
def test_pretrained_gpt2_gives_the_same_greedy_tokens(door):
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    settings = {"max_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, **settings)
    with through(door, model):
        result = model.generate(**prompt, **settings)
    assert result.sequences.tolist() == expected.sequences.tolist()
    assert_same(result.logits, expected.logits)


@doors
@torch.no_grad()
def test_pretrained_resnet(door):
    model = resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bilinear")
    expected = model(images)
    with through(door, model):
        logits = model(images)
    assert_same(logits, expected)


@doors
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_architectures(name, door):
    subject = named_model(name, 2, 32, small=True)
    expected = subject.module(*subject.args, **subject.kwargs)
    with through(door, subject.module):
        result = subject.module(*subject.args, **subject.kwargs)
    assert_same(result, expected)


@doors
def test_a_bert_training_step_matches_in_its_gradients(door):
    sizes = {**ARCHITECTURES["bert"].small, "vocab_size": 300}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    ours = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **steady)).train()
    theirs = copy.deepcopy(ours)
    ids = torch.randint(300, (3, 20))
    mask = (torch.arange(20) < torch.tensor([[20], [13], [7]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    (expected := theirs(**batch).loss).backward()
    with through(door, ours):
        (loss := ours(**batch).loss).backward()
    assert_same(loss, expected)
    # A softmax ignores the keys' bias, so its gradient is only rounding noise.
    names = [name for name, _ in ours.named_parameters() if not name.endswith("key.bias")]
    assert_same(*([model.get_parameter(name).grad for name in names] for model in (ours, theirs)))


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_and_their_gradients_at_sizes_that_vary(name, monkeypatch):
    interpret(monkeypatch)
    shapes = [(2, 4, 7, 9), (3, 4, 10, 6), (5, 4, 6, 13)]
    inputs = [[torch.randn(shape), torch.randn(4, 4, 3, 3)] for shape in shapes]
    report, count = check_graph(with_gradient(OPERATORS[name]), *inputs)
    assert count == len(shapes) and not report.fallbacks


@pytest.mark.parametrize("seed", range(10, 300))
def test_random_graphs_in_the_reference_evaluator(seed, monkeypatch):
    interpret(monkeypatch)
    if seed % 2:
        shorten_windows(monkeypatch)
    check_random_graph(seed, length=8 + seed % 24)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_in_kernels(seed):
    check_random_graph(seed)


@pytest.mark.parametrize("seed", range(2, 200))
def test_random_training_in_the_reference_evaluator(seed, monkeypatch):
    interpret(monkeypatch)
    check_random_training(seed, "compile", length=6 + seed % 12)


@pytest.mark.parametrize("seed", range(300))
def test_random_losses_and_attention(seed):
    check_joint_graph(seed)


@doors
@pytest.mark.parametrize("seed", range(200, 230))
def test_random_training_in_kernels(seed, door):
    check_random_training(seed, door)


@pytest.mark.parametrize("seed", range(150))
@devices
def test_random_updates(seed, device, monkeypatch):
    if seed % 2:
        shorten_windows(monkeypatch)
    check_random_updates(seed, device)


@pytest.mark.parametrize("options", [[], ["--int8"]])
def test_generating_with_a_pretrained_model(options, monkeypatch, capsys):
    from examples.generate import main

    monkeypatch.setattr(sys, "argv", ["generate.py", *options])
    main()
    assert "light" in capsys.readouterr().out.partition("sky blue?")[2].partition(">")[0]


def test_fine_tuning_a_pretrained_model(monkeypatch):
    from examples.fine_tune import main

    monkeypatch.setattr(sys, "argv", ["fine_tune.py"])
    main()
