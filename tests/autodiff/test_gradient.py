"""Derived programs, run by the reference, against finite differences and PyTorch."""

import numpy as np
import pytest
import torch

from einsmith.autodiff.derive import derive
from einsmith.autodiff.gradient import gradient_program
from einsmith.language.functions import FUNCTIONS
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate
from tests.language.typed import describe, typed
from tests.programs.generator import random_case

random = np.random.default_rng(0)


def gradients(text, arguments, seeds):
    """The gradient of each float input, and the text that gave them."""
    parsed = parse(text)
    tensors = {n: describe(n, v) for n, v in arguments.items() if n not in parsed.scalars}
    wanted = [name for name, tensor in tensors.items() if tensor.dtype.is_float]
    scalars = {name: type(arguments[name]) for name in parsed.scalars}
    gradient = derive(parsed, tensors, scalars, wanted, list(seeds))
    found = {name: np.zeros(tensors[name].shape) for name in wanted}
    if gradient.parsed is None:
        return found, ""
    backward = gradient.parsed
    values = arguments | {name: seeds[of] for of, name in gradient.seeds.items()}
    values = {name: values[name] for name in backward.arguments}
    results = evaluate(typed(backward.text, inputs=backward.arguments, **values), values)
    return found | {of: results[name] for of, name in gradient.outputs.items()}, backward.text


def check(text, arguments, outputs=None):
    program = typed(text, outputs=outputs, **arguments)
    results = [tensor for tensor in program.outputs if tensor.dtype.label == "float64"]
    seeds = {tensor.name: np.array(random.standard_normal(tensor.shape)) for tensor in results}
    found, backward = gradients(text, arguments, seeds)
    direct = gradient_program(program, list(found), list(seeds))
    values = evaluate(direct.program, arguments | {direct.seeds[n]: v for n, v in seeds.items()})
    for name, gradient in found.items():
        without_text = values[direct.outputs[name]] if name in direct.outputs else 0
        np.testing.assert_allclose(without_text, gradient, rtol=1e-9, atol=1e-12)

    def loss(name, step):
        values = evaluate(program, arguments | {name: arguments[name] + step})
        return sum((values[each] * seed).sum() for each, seed in seeds.items())

    for name, gradient in found.items():
        assert gradient.shape == arguments[name].shape
        step = random.standard_normal(gradient.shape) * 1e-7
        slope, noise = (loss(name, step) - loss(name, -step)) / 2, 1e-13 * (1 + abs(loss(name, 0)))
        scale = np.abs(gradient * step).sum()
        assert abs((gradient * step).sum() - slope) <= 1e-5 * scale + 10 * noise, (name, backward)
    return backward


def arrays(**shapes):
    return {name: random.standard_normal(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"isnan", "isinf", "isfinite"}))
def test_each_function(name):
    inputs = "abc"[: FUNCTIONS[name].arity or 2]
    values = {each: random.uniform(0.1, 0.9, 9) + (name == "acosh") for each in inputs}
    check(f"y[I] = {name}({', '.join(f'{each}[I]' for each in inputs)})", values)


@pytest.mark.parametrize(
    "index",
    [
        *("I * 2 + R", "I * 3 + R", "I * 2 + R * 2", "8 - I - R", "I // 2 + R", "(I + R) // 2"),
        *("(I - R) % 4", "I // 2 * 3 + R", "I // 2 + I % 2", "(I * 2 + R) // 3", "4", "I + k"),
        *("I * R + 1", "min(I + R, 4)", "I % 3 // 2", "-I * 3 + 15 - R", "I * 4 + R - 2"),
    ],
)
def test_indices_invert_to_gathers_where_they_can(index):
    text = f"y[I] +=! tanh(x[J, {index}].pad(1)) * w[R, J] where I in 6"
    backward = check(text, arrays(x=(2, 14), w=(3, 2)) | ({"k": 3} if "k" in index else {}))
    assert ("+=." in backward) == (index in ("I * R + 1", "min(I + R, 4)", "I % 3 // 2"))


@pytest.mark.parametrize(
    "text",
    [
        "y[I] = x[I, I] * x[0, I] + x[I, 3 - I]",
        "y[I, I] = x[I, 1]",
        "y[I] >=! x[I, J] * x[J, I] where I in range(1, 4, 2)",
        "y[I] +=! x[ids[I], K] * x[K, J]",
        "y[I] = x[ids[I] * 2, I].pad(x[0, 0])",
        "y[I] = log(x[I, 0]) if x[I, 0] > 0 else x[I - 1, 1] if I > 0 else 2",
        "at[I] argmax=! x[I, J]; y[I] = x[I, at[I]] ** 2",
        "t[I, J] = x[I, J]; t[ids[I], J] +=. t[I, J] * x[J, I]; y[I] *=! t[I, J]",
        "t[I, J] = x[I, J]; t[ids[I], J] >=. x[J, I] * 2; y[I, J] = t[I, J] ** 2",
        "x[I + 1, 2] =. x[I, 0] * x[I, 2] where I in 3",
        "top[I] >=! x[I, J]; y[I] +=! exp(x[I, J] - top[I])",
        "m[I] >=! x[I, J]; z[I] +=! exp(x[I, J] - m[I]); y[I, J] = exp(x[I, J] - m[J]) / z[I]",
    ],
)
def test_forms(text):
    values = arrays(x=(4, 4)) | ({"ids": np.array([3, 0, 3, 1])} if "ids" in text else {})
    check(text, values)


def test_a_steadying_maximum_gets_no_gradient():
    text = "top[I] >=! x[I, J]; z[I] +=! exp(x[I, J] - top[I]); y[I] = log(z[I]) + top[I]"
    assert "ties" not in check(text, arrays(x=(3, 5)))


@pytest.mark.parametrize(
    ("text", "peer"),
    [
        ("y[I] *=! x[I, J]", lambda x: x.prod(1)),
        ("y[I] >=! x[I, J]", lambda x: x.amax(1)),
        ("y[I] <=! x[I, J]", lambda x: x.amin(1)),
        ("y[I, J] = max(x[I, J], 0)", torch.relu),
        ("y[I, J] = max(x[I, J], x[J, I])", lambda x: torch.maximum(x, x.T)),
        ("y[I, J] = abs(x[I, J]) ** x[J, I]", lambda x: x.abs() ** x.T),
    ],
)
def test_zeros_and_ties_are_as_in_pytorch(text, peer):
    x = torch.tensor([[0.0, 2, 2], [2, 0, 0], [3, 1, 3]], dtype=torch.float64, requires_grad=True)
    seed = torch.randn_like(peer(x))
    peer(x).backward(seed)
    found, _ = gradients(text, {"x": x.detach().numpy()}, {"y": seed.numpy()})
    np.testing.assert_allclose(found["x"], x.grad.numpy())


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    case = random_case(seed, points=200, smooth=True)
    check(case.text, case.arguments, case.outputs)
