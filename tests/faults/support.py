"""Runs a PyTorch function through each way in, and compares it with eager mode or float64."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import einsmith as es
import einsmith.torch
from einsmith.torch.compile import backend

BOTH, COMPILE, ENABLE = ("compile", "enable"), ("compile",), ("enable",)
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64

each_way = pytest.mark.parametrize("way", BOTH)

_TOLERANCES = {F16: 4e-3, BF16: 3e-2, F32: 1e-4, F64: 1e-10}


def randn(*shape, device="cpu", dtype=F32):
    """The same numbers for the same shape, on every device."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def channels_last(x):
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return x.contiguous(memory_format=layout)


def through(way, function, dynamic=None):
    """`function` in "eager" mode, under "compile" with our back end, or under "enable"."""
    if way == "compile":
        torch.compiler.reset()
        return torch.compile(function, backend=backend, dynamic=dynamic)

    def routed(*args):
        with einsmith.torch.use():
            return function(*args)

    return {"eager": function, "enable": routed}[way]


def _copy(x, grad):
    if not torch.is_tensor(x):
        return x
    made = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return made.requires_grad_(grad and made.is_floating_point())


def _seed(like):
    values = [math.cos(at + 1) for at in range(like.numel())]
    return torch.tensor(values, dtype=like.dtype, device=like.device).reshape(like.shape)


def _observe(function, args, grad):
    """The results, then the gradients, then the arguments as the call left them."""
    args = [_copy(x, grad) for x in args]
    found, tensors = tree_leaves(function(*args)), list(filter(torch.is_tensor, args))
    if grad:
        ends, leaves = ([x for x in each if x.requires_grad] for each in (found, tensors))
        found += torch.autograd.grad(ends, leaves, list(map(_seed, ends)))
    return [x.detach() for x in found + tensors]


def strides_of(x):
    """Those that reach an element."""
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _sharing(tensors):
    places = [x.untyped_storage().data_ptr() for x in tensors]
    return [places.index(place) for place in places]


def assert_eager(
    function, *args, ways=BOTH, grad=False, tolerance=None, then=(), dynamic=None, strides=True
):
    """Values, types, shapes, strides and shared memory are eager's, at the calls `then` too."""
    for way in ways:
        ours = through(way, function, dynamic) if way == "compile" else function
        observe = _observe if way == "compile" else through(way, _observe)
        for call in (args, *then):
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                expected, found = _observe(function, call, grad), observe(ours, call, grad)
            for at, (x, wanted) in enumerate(zip(found, expected, strict=True)):
                limit = _TOLERANCES.get(wanted.dtype, 0) if tolerance is None else tolerance
                where = f"{way}, tensor {at}: "
                assert_close(x, wanted, rtol=limit, atol=limit, equal_nan=True, msg=where.__add__)
                assert not strides or strides_of(x) == strides_of(wanted), (where, x.stride())
            assert _sharing(found) == _sharing(expected), f"{way}: other tensors share memory"


def assert_accurate(function, x, ways=BOTH, rtol=0.0, atol=0.0):
    """Within the tolerance of float64, which eager mode is first shown to meet."""
    exact = function(x.double())
    for way in ("eager", *ways):
        found = through(way, function)(x).double()
        assert_close(found, exact, rtol=rtol, atol=atol, msg=f"{way}: ".__add__)


def assert_refused(function, *args, match, ways=BOTH, first=None, error=None):
    """It raises and names the cause. `first` is a good call, which makes numbers and sizes vary.

    On the CPU eager mode is first shown to raise. On a GPU its assertion would end the context.
    """
    on_gpu = any(torch.is_tensor(x) and x.is_cuda for x in args)
    errors = RuntimeError, IndexError, ValueError
    if not on_gpu:
        with pytest.raises(errors):
            _observe(function, args, False)
    for way in ways:
        ours = through(way, function, dynamic=True if first else None)
        if first:
            ours(*first)
        with pytest.raises(error or errors, match=match):
            ours(*args)
            es.synchronize()
