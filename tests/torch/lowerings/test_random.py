import math

import pytest
import torch
from scipy import stats

import einsmith.torch
from einsmith.ir.philox import philox
from einsmith.ops.philox import signed
from einsmith.torch.eager_ops.eager_op import EagerOp

COUNT = 200_000
UNLIKELY = 1e-4


def test_philox_gives_the_answers_that_its_authors_publish(device):
    """Random123's known-answer vectors for philox4x32-10: zeros, ones, and the digits of pi."""
    seeds = [0, 2**64 - 1, 0x299F31D0_A4093822]
    blocks = [0, 2**64 - 1, 0x85A308D3_243F6A88]
    streams = [0, 2**64 - 1, 0x03707344_13198A2E]
    inputs = (torch.tensor([*map(signed, x)], device=device) for x in (seeds, blocks, streams))
    words = EagerOp(lambda b, *arrays: philox(*arrays))(*inputs)
    assert [*zip(*(word.tolist() for word in words), strict=True)] == [
        (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8),
        (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ]


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("name", "arguments", "dtype", "law"),
    [
        ("uniform_", (-3, 5), torch.float32, stats.uniform(-3, 8)),
        ("uniform_", (), torch.float64, stats.uniform()),
        ("normal_", (1, 2), torch.float32, stats.norm(1, 2)),
        ("normal_", (), torch.float64, stats.norm()),
        ("normal_", (), torch.float16, stats.norm()),
        ("exponential_", (4,), torch.float32, stats.expon(scale=0.25)),
        ("cauchy_", (1, 3), torch.float32, stats.cauchy(1, 3)),
        ("log_normal_", (0.5, 0.7), torch.float32, stats.lognorm(0.7, scale=math.exp(0.5))),
        ("random_", (-(2**40), 2**41), torch.int64, stats.uniform(-(2**40), 3 * 2**40)),
    ],
)
def test_kolmogorov_smirnov(device, served, name, arguments, dtype, law):
    x = torch.empty(COUNT, dtype=dtype, device=device)
    with served(name):
        getattr(x, name)(*arguments)
    assert stats.kstest(x.double().cpu(), law.cdf).pvalue > UNLIKELY


def test_constructors_are_uniform_or_normal_and_independent(device, served):
    with served("rand", "randn", "rand_like", "randn_like", "normal"):
        x = torch.rand(COUNT, device=device)
        uniform = x, torch.rand_like(x)
        normal = torch.randn(COUNT, device=device), torch.randn_like(x), torch.normal(x, x + 1)
    normal = (*normal[:2], (normal[2] - x) / (x + 1))
    for samples, law in ((uniform, "uniform"), (normal, "norm")):
        assert all(stats.kstest(each.cpu(), law).pvalue > UNLIKELY for each in samples)
    rows = torch.stack([*uniform, *normal, x.roll(1)])
    assert rows.corrcoef().triu(1).abs().max() < 5 / math.sqrt(COUNT)


def test_rounding_never_reaches_the_upper_end(device, served):
    x = torch.empty(COUNT, dtype=torch.bfloat16, device=device)
    with served("uniform_"):
        x.uniform_(100, 102)
    assert x.unique().tolist() == [100, 100.5, 101, 101.5]


def assert_frequencies(draws, weights):
    counts = draws.flatten().bincount(minlength=len(weights)).cpu()
    weights = torch.as_tensor(weights).double().cpu()
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    assert stats.chisquare(counts[weights > 0], expected).pvalue > UNLIKELY


def test_discrete_laws(device, served):
    x = torch.empty(COUNT, dtype=torch.int64, device=device)
    with served("randint", "bernoulli_", "geometric_"):
        dice = torch.randint(2, 7, (COUNT,), device=device)
        coins, waits = x.clone().bernoulli_(0.3), x.geometric_(0.5)
    assert_frequencies(dice, [0, 0, 1, 1, 1, 1, 1])
    assert_frequencies(coins, [7, 3])
    assert_frequencies(waits.clamp(max=4), [0, 4, 2, 1, 1])


def test_dropout_and_its_gradient_share_a_mask(device, served):
    x = torch.randn(COUNT, device=device, requires_grad=True)
    with served("native_dropout", "native_dropout_backward"):
        y, kept = torch.native_dropout(x, 0.25, True)
        y.backward(x.detach())
    assert_frequencies(kept.long(), [1, 3])
    torch.testing.assert_close((y, x.grad), (x * kept / 0.75,) * 2)


@pytest.mark.slow
def test_multinomial(device, served):
    weights = torch.tensor([0, 1, 2, 0, 5, 0.0], device=device)
    many = weights.expand(20_000, -1)
    with served("multinomial"):
        again, one, pairs = (
            weights.multinomial(COUNT, True),
            many.multinomial(1),
            many.multinomial(2),
        )
    assert_frequencies(again, weights)
    assert_frequencies(one, weights)
    second = (weights * (1 - torch.eye(6, device=device))) / (8 - weights[:, None])
    assert_frequencies(pairs[:, 0] * 6 + pairs[:, 1], (weights[:, None] * second).flatten())


def test_weights_that_are_no_distribution_get_the_error_of_aten():
    weights = torch.tensor([1, -1, 2.0])
    with einsmith.torch.use(), pytest.raises(RuntimeError, match="probability"):
        weights.multinomial(1)


def test_randperm_makes_every_order_equally_likely(device, served):
    with served("randperm"):
        long = torch.randperm(60, device=device)
        short = torch.stack([torch.randperm(3, device=device) for _ in range(1200)])
    assert sorted(long.tolist()) == [*range(60)]
    assert_frequencies(short[:, 0] * 3 + short[:, 1], [0, 1, 1, 1, 0, 1, 1, 1, 0])


def test_seeds_and_generators_decide_the_numbers(device, served):
    def draw(**options):
        with served("rand"):
            return torch.rand(COUNT, device=device, **options).tolist()

    def seeded(seed):
        return torch.Generator(device).manual_seed(seed)

    torch.manual_seed(5)
    first, second = draw(), draw()
    after = torch.rand(4, device=device)
    torch.manual_seed(5)
    assert not torch.equal(after, torch.rand(4, device=device)), "ATen's state did not advance"

    torch.manual_seed(5)
    own = seeded(5)
    assert draw(generator=own) == first != second
    state = own.get_state()
    assert draw(generator=own) == second == draw(generator=own.set_state(state))
    assert draw(generator=seeded(2**63 + 5)) != second
    assert draw() == first, "another generator's draws moved the default one"
