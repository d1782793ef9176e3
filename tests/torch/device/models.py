"""Whole models on the device, with no call left to the CPU, against the same on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("on_device_only")


def losses(model, images, labels, steps=8):
    optimizer, found = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_small_cnn_trains_along_the_cpus_loss_curve(device, is_compiled):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 3)),
    )
    images, labels = torch.randn(12, 1, 8, 8), torch.arange(12) % 3
    moved = copy.deepcopy(model).to(device)
    if is_compiled:
        moved.compile(backend="einsmith")
    wanted = losses(model, images, labels)
    assert wanted[-1] < wanted[0] / 3
    assert_close(losses(moved, images.to(device), labels.to(device)), wanted, rtol=2e-3, atol=1e-4)


def test_distilgpt2_gives_the_cpus_greedy_tokens(device):
    """Its embedding is larger than a binding of lavapipe's."""
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    wanted = model.generate(**prompt, **options)
    assert model.to(device).generate(**prompt.to(device), **options).tolist() == wanted.tolist()


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.time = nn.Linear(width, width)
        self.first, self.down = nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, width, 3, 2, 1)
        self.norm, self.last = nn.GroupNorm(2, width), nn.Conv2d(2 * width, 1, 3, padding=1)

    def forward(self, x, step):
        angles = step * torch.exp(-torch.arange(self.time.in_features // 2, device=x.device))
        skip = self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()]))[:, None, None]
        low = functional.silu(self.norm(self.down(skip)))
        tokens = low.flatten(2).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens)
        up = functional.interpolate(low + mixed.transpose(1, 2).view_as(low), scale_factor=2)
        return self.last(torch.cat([up, skip], 1))


@torch.no_grad()
def sample(model, x):
    """DDIM, with each step looked up among the timesteps as diffusers' schedulers do."""
    alphas = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 100, device=x.device), 0)
    steps = torch.arange(99, -1, -33, device=x.device)
    for step in steps[:-1]:
        now, then = alphas[step], alphas[steps[(steps - step).abs().argmin() + 1]]
        noise = model(x, step)
        clean = ((x - (1 - now).sqrt() * noise) / now.sqrt()).clamp(-3, 3)
        x = then.sqrt() * clean + (1 - then).sqrt() * noise
    return x


def test_a_diffusion_sampling_loop_matches(device):
    torch.manual_seed(0)
    model, noise = UNet().eval(), torch.randn(2, 1, 8, 8)
    wanted = sample(model, noise)
    assert_close(sample(model.to(device), noise.to(device)).cpu(), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(device, kind):
    torch.manual_seed(0)
    layer, x = kind(3, 4), torch.randn(2, 2, 3)
    moved = copy.deepcopy(layer).to(device)
    for each, given in ((layer, x), (moved, x.to(device))):
        each(given)[0].sum().backward()
    assert_close(moved.weight_hh_l0.grad.cpu(), layer.weight_hh_l0.grad)
