"""A product with its loss, by chunks of rows, against float64."""

import pytest
import torch
import torch.nn.functional as F

from einsmith.torch.compile import chunked_loss
from tests.torch.compile.support import compiled, interpret, strict
from tests.torch.compile.test_memory import assert_near_float64, largest_saved

pytestmark = strict

BATCH, LENGTH, DEPTH, CLASSES = 3, 13, 8, 67
ROWS = BATCH * LENGTH


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_LEAST_BYTES", 0)
    monkeypatch.setattr(chunked_loss, "_LEAST_ROWS", 4)


def entropy(z, y, **options):
    return F.cross_entropy(z.flatten(0, -2), y.flatten(), **options)


def by_hand(z, y):
    picked = z.gather(-1, y.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    total = z.logsumexp(-1)
    return ((total - picked + 1e-2 * total**2) * (y >= 0)).sum() / (y >= 0).sum()


def ramp(z):
    return torch.linspace(0.5, 2, CLASSES, dtype=z.dtype, device=z.device)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.002, 0.002)


CHUNKED = {
    "mean": entropy,
    "smoothed": lambda z, y: entropy(z, y, label_smoothing=0.2),
    "capped": lambda z, y: entropy(3 * torch.tanh(z / 3), y, reduction="sum"),
    "weighted": lambda z, y: entropy(z, y, weight=ramp(z), label_smoothing=0.1),
    "padded labels": lambda z, y: entropy(z, F.pad(y, (0, 1), value=-100)[..., 1:]),
    "sliced logits": lambda z, y: entropy(z[..., :-1, :].contiguous(), y[..., 1:]),
    "perplexity": lambda z, y: entropy(z, y).exp() / 7,
    "by texts": lambda z, y: (entropy(z, y, reduction="none").view_as(y) * y[:, :1]).mean(),
    "by hand": by_hand,
    "soft": lambda z, y: F.kl_div(
        z.log_softmax(-1), (y[..., None] * ramp(z) / 50).softmax(-1), reduction="batchmean"
    ),
    "binary": lambda z, y: F.softplus(z * ramp(z)).mean(),
    "with accuracy": lambda z, y: entropy(z, y) + (z.argmax(-1) == y).to(z.dtype).mean(),
    "offset": lambda z, y: entropy(z + 3000, y),
}
WHOLE = {
    "each row": lambda z, y: entropy(z, y, reduction="none"),
    "with logits": lambda z, y: entropy(z, y) + z,
    "along rows": lambda z, y: entropy(z - z.mean(1, keepdim=True), y),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "squared by texts": lambda z, y: (
        entropy(z, y, reduction="none").view_as(y).sum(1).square().sum()
    ),
    "clipped gradient": lambda z, y: entropy(Clipped.apply(z), y),
}


def operands(dtype=torch.float32, device="cpu", length=LENGTH, depth=DEPTH, classes=CLASSES):
    shapes = (BATCH, length, depth), (classes, depth), (classes,)
    floats = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    labels = torch.randint(classes, (BATCH, length), device=device)
    labels[1, 2:9] = -100
    return [floats[0], floats[1] / depth**0.5, floats[2], labels]


def step(loss):
    def run(x, w, b, y):
        z = F.linear(x, w, b)
        return loss(z.to(torch.promote_types(z.dtype, torch.float32)), y)

    return run


@pytest.mark.sampled(3, first=2)
@pytest.mark.parametrize("name", [*CHUNKED, *WHOLE])
def test_losses_match_and_those_of_rows_save_no_logits(name, monkeypatch):
    interpret(monkeypatch)
    function, arguments = step((CHUNKED | WHOLE)[name]), operands()
    ours, report = compiled(function)
    assert_near_float64(ours, function, arguments)
    assert (largest_saved(ours, arguments) < ROWS * CLASSES) == (name in CHUNKED)
    assert not report.fallbacks


@pytest.mark.sampled(2, first=1)
@pytest.mark.parametrize("length", [LENGTH, 27])
def test_bfloat16_is_summed_over_few_chunks_or_in_float32(length, device, monkeypatch):
    if device == "cpu":
        interpret(monkeypatch)
    function, arguments = step(entropy), operands(torch.bfloat16, device, length)
    assert_near_float64(compiled(function)[0], function, arguments)


@pytest.mark.slow
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["padded labels", "smoothed", "binary", "by hand"])
def test_lengths_that_vary_share_one_graph(name, monkeypatch):
    interpret(monkeypatch)
    function = step(CHUNKED[name])
    ours, report = compiled(function, dynamic=None)
    for length in (LENGTH, 18, 21):
        arguments = operands(length=length)
        assert_near_float64(ours, function, arguments)
        assert largest_saved(ours, arguments) < BATCH * length * CLASSES
    assert report.graphs == 4 and not report.fallbacks


@pytest.mark.unsampled
def test_a_length_that_varies_may_fall_below_the_number_of_chunks(monkeypatch):
    interpret(monkeypatch)
    function = step(entropy)
    ours = compiled(function, dynamic=None)[0]
    x, w, b, y = operands(length=40)
    for rows in (39, 40, 5, 2):
        assert_near_float64(ours, function, [x[0, :rows], w, b, y[0, :rows]])


def test_a_matrix_times_itself_is_no_loss(monkeypatch):
    interpret(monkeypatch)
    assert_near_float64(compiled(lambda x: x @ x)[0], lambda x: x @ x, [torch.randn(9, 9)])


def test_float16_gradients_take_the_losses_scale_before_they_are_rounded(monkeypatch):
    interpret(monkeypatch)
    function, arguments = step(lambda z, y: entropy(z, y) * 1e-6), operands(torch.float16)
    assert_near_float64(compiled(function)[0], function, arguments, scale=2.0**22)


def test_a_batch_with_no_label_has_gradients_of_zero(monkeypatch):
    interpret(monkeypatch)
    x, w, b, y = operands()
    loss = compiled(step(entropy))[0](x.requires_grad_(), w.requires_grad_(), b, y.fill_(-100))
    assert loss.isnan() and not any(each.any() for each in torch.autograd.grad(loss, (x, w)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_out_of_range_raises(label):
    x, w, b, y = operands()
    y[2, 5] = label
    with pytest.raises(IndexError):
        compiled(step(entropy))[0](x.requires_grad_(), w, b, y)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["smoothed", "capped", "sliced logits"])
def test_an_odd_vocabulary_on_a_gpu(name, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_LEAST_ROWS", 512)
    function, arguments = step(CHUNKED[name]), operands(torch.bfloat16, "cuda", 700, 256, 50257)
    assert_near_float64(compiled(function)[0], function, arguments)
