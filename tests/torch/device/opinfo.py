"""PyTorch's OpInfo samples on the device, forward and backward, against the CPU.

    python -m tests.torch.device.opinfo webgpu [NAME ...] [--share 0/4] [--dtype float32]

runs every OpInfo of a served operator. As a test it runs a seeded few.
"""

import argparse
import faulthandler
import random
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import einsmith.torch
from tests.torch.eager.opinfo import op_infos

_UNORDERED = ("sort", "argsort", "topk", "unique", "mode", "kthvalue", "median", "nanmedian")
"""Among ties, these may choose other places."""


class _Draws(TorchDispatchMode):
    is_random = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        self.is_random |= is_seeded and "attention" not in func.name()
        return func(*args, **(kwargs or {}))


def _results(info, sample, device):
    def moved(value):
        if isinstance(value, torch.Tensor):
            whole = torch.empty(0, dtype=value.dtype, device=device)
            storage = value.untyped_storage().clone().to(device=torch.device(device))
            whole.set_(storage, value.storage_offset(), value.shape, value.stride())
            return whole.requires_grad_(value.requires_grad)
        return device if isinstance(value, torch.device | str) and str(value) == "cpu" else value

    args, kwargs = tree_map(moved, ((sample.input, *sample.args), sample.kwargs))
    results = tree_leaves(info(*args, **kwargs))
    leaves = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    if ends := [y for y in results if getattr(y, "requires_grad", False)]:
        seeds = [torch.arange(y.numel()).cos().reshape(y.shape).to(y) for y in ends]
        results += torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
    return [each.detach().cpu() if torch.is_tensor(each) else each for each in results]


def _in_float64(value):
    is_float = torch.is_tensor(value) and value.is_floating_point()
    return value.detach().double().requires_grad_(value.requires_grad) if is_float else value


def _is_near(ours, wanted):
    if not (ours.is_floating_point() and ours.numel()):
        return torch.equal(ours, wanted)
    share = {torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(ours.dtype, 1e-5)
    floor = max(share * wanted.double().nan_to_num(0, 0, 0).abs().max().item(), 1e-6)
    return torch.allclose(ours.double(), wanted.double(), share, floor, equal_nan=True)


def check(name, device, dtype=torch.float32, most=2):
    """Gives the operators that ran on the CPU."""
    info = op_infos()[name]
    torch.manual_seed(0)
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    (log := torch.einsmith.log).clear()
    for sample in random.Random(name).sample(samples, min(most, len(samples))):
        with _Draws() as draws:
            wanted = _results(info, sample, "cpu")
        got = _results(info, sample, device)
        for at, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            if not torch.is_tensor(theirs):
                assert ours == theirs
                continue
            if "batch_norm" in name and at and not theirs.numel():
                continue  # in inference only the CPU gives empty statistics
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            is_open = info.name in _UNORDERED and not theirs.is_floating_point()
            if not (draws.is_random or is_open or _is_near(ours, theirs)):
                # Where terms cancel, the CPU's own float32 may be the one that is off.
                exact = _results(info, sample.transform(_in_float64), "cpu")[at]
                assert _is_near(ours, exact), f"result {at} is {ours}, not {exact}"
    return set(log.fallbacks)


def names(dtype=torch.float32):
    infos = op_infos().items()
    return [
        name for name, info in infos if info.supports_dtype(dtype, "cpu") and "sparse" not in name
    ]


@pytest.mark.parametrize("draw", range(4))
def test_a_seeded_share(device, draw):
    assert not check(random.Random(f"{device} {draw}").choice(names()), device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--share", default="0/1")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    device, dtype = einsmith.torch.device(options.target), getattr(torch, options.dtype)
    first, step = map(int, options.share.split("/"))
    warnings.simplefilter("ignore")
    faulthandler.enable()
    for name in (options.names or names(dtype))[first::step]:
        try:
            left = check(name, device, dtype)
            print(
                name,
                f"passed, with these on the CPU: {torch.einsmith.log.reasons}"
                if left
                else "passed",
                flush=True,
            )
        except Exception as error:
            print(name, "FAILED", " ".join(repr(error).split())[:400], flush=True)


if __name__ == "__main__":
    main()
