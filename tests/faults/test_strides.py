"""Results have eager mode's strides, so views of them work and take writes."""

import pytest
import torch
import torch.nn.functional as F

from tests.faults.support import COMPILE, ENABLE, assert_eager, channels_last, randn, through

CALLS = {
    "roll": lambda x: x.roll(1, 2),
    "pads": lambda x: (F.pad(x, (1, 1, 1, 1), "reflect"), F.pad(x, (1, 2))),
    "norms": lambda x: (F.group_norm(x, 2), F.layer_norm(x, [6]), x.softmax(1)),
    "sorts": lambda x: (*x.sort(1), *x.topk(2, 2), *x.max(1, keepdim=True)),
    "index": lambda x: x[:, torch.arange(3, device=x.device)],
    "masked": lambda x: (x.masked_fill(x > 0, 1), x.tril(), x.cumsum(2)),
    "shuffles": lambda x: (
        F.pixel_shuffle(x, 2),
        F.channel_shuffle(channels_last(x) if x.is_cuda else x, 2),  # CUDA's takes no transpose
    ),
}


@pytest.fixture
def image(device):
    return channels_last(randn(2, 4, 5, 6, device=device))


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", CALLS)
def test_channels_last_and_transposed(image, name):
    assert_eager(CALLS[name], image, then=[(image.mT.contiguous().mT,)])


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_either_operand_makes_a_convolution_channels_last(image, convolve):
    w = randn(4, 4, 1, 1, device=image.device)
    marked = w.to(memory_format=torch.channels_last)
    assert_eager(convolve, image, w, then=[(image.contiguous(), marked)])


@pytest.mark.slow
def test_gradients_of_a_convolution(image):
    assert_eager(F.conv2d, image, randn(4, 4, 3, 3, device=image.device), ways=ENABLE, grad=True)


@pytest.mark.parametrize("make", [F.conv2d, lambda x, w: x.roll(1, 2)], ids=["conv", "roll"])
def test_a_write_through_reshape_is_kept(image, make):
    def blank(x, w):
        y = make(x, w)
        y.permute(0, 2, 3, 1).reshape(-1, 4)[:, 0] = 0
        return y

    assert_eager(blank, image, randn(4, 4, 3, 3, device=image.device))


def test_at_other_sizes(image):
    larger = channels_last(randn(3, 5, 7, 4, device=image.device))
    assert_eager(lambda x: x.roll(1, 2) * 2, image, then=[(larger,)], ways=COMPILE, dynamic=True)


def test_a_compiled_result_can_be_changed_in_place(image):
    x = image.requires_grad_()
    through("compile", CALLS["roll"])(x).mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))


def test_finding_strides_draws_no_random_number(image):
    def after(x):
        torch.manual_seed(0)
        through("enable", torch.rand_like)(x)
        return torch.rand(4, device=x.device)

    assert torch.equal(after(image[:1, :3]), after(image[:1, :3].contiguous()))
