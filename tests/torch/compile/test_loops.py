"""Whole training loops follow eager mode's: autocast, checkpoints, clipping, DDP and FSDP2."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from benchmarks.jobs.architectures import transformers_model
from einsmith import settings
from tests.torch.compile import ranks
from tests.torch.compile.loops import Model, batches, clipped_step, flat, optimizer_for, reference
from tests.torch.compile.support import assert_same, compiled, devices, interpret, strict

pytestmark = [strict, pytest.mark.slow, pytest.mark.usefixtures("no_build_workers")]

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, _PRODUCTS),
    },
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.sampled(3)
@devices
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_with_accumulated_and_clipped_gradients(kind, device, monkeypatch):
    if (kind, device) == ("plain", "cpu"):
        interpret(monkeypatch)
    model = Model(CHECKPOINTS[kind]).to(device)
    (forward, report), (step, updates) = compiled(model), compiled(clipped_step)
    optimizer, curve = optimizer_for(model), []
    for tokens in batches(3):
        optimizer.zero_grad()
        losses = [forward(half.to(device)) / 2 for half in tokens.chunk(2)]
        for loss in losses:
            loss.backward()
        curve += [sum(losses), step(optimizer)]
    assert_same([flat(curve), flat(model.parameters())], reference(3), 1e-5)
    assert (report.graphs, report.reasons, updates.reasons) == (2, {}, {})


def _autocast_loop(model, forward, device, dtype):
    optimizer, losses = optimizer_for(model), []
    scaler = torch.amp.GradScaler(device, enabled=dtype is torch.float16)
    for tokens in batches(3):
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            losses.append(forward(tokens.to(device)))
        scaler.scale(losses[-1]).backward()
        assert {x.dtype for x in (losses[-1], *(p.grad for p in model.parameters()))} == {
            torch.float32
        }
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
    return flat(losses), flat(model.parameters())


@pytest.mark.sampled(2)
@devices
@pytest.mark.parametrize(
    ("dtype", "checkpointing"), [(torch.bfloat16, None), (torch.float16, CHECKPOINTS["plain"])]
)
def test_autocast_is_as_accurate_as_in_eager_mode(dtype, checkpointing, device):
    model, twin = (Model(checkpointing).to(device) for _ in range(2))
    forward, report = compiled(model)
    losses, weights = _autocast_loop(model, forward, device, dtype)
    _, eager_weights = _autocast_loop(twin, twin, device, dtype)
    curve, exact = reference(3)
    assert (weights - exact).norm() < 1.5 * (eager_weights - exact).norm()
    assert_same(losses, curve[::2], torch.finfo(dtype).eps)
    assert report.reasons == {}


@devices
def test_a_checkpoint_with_dropout_beside_plain_attention(device, monkeypatch):
    """The result is linear in the values, so their gradient gives it back if the masks agree."""
    if device == "cpu":
        interpret(monkeypatch)

    def attend(q, v):
        dropped = F.dropout(v, 0.5)
        mixed = F.scaled_dot_product_attention(q, q, dropped, is_causal=True)
        return F.dropout(mixed, 0.5) * q

    q, v = (torch.randn(1, 2, 24, 16, device=device, requires_grad=True) for _ in range(2))
    forward, report = compiled(lambda q, v: checkpoint(attend, q, v, use_reentrant=False).sum())
    (total := forward(q, v)).backward()
    torch.testing.assert_close((v.grad * v).sum(), total, rtol=1e-3, atol=1e-3)
    assert sum(n for name, n in report.served.items() if "attention" in name) == 3


@devices
def test_a_scaler_sees_a_gradient_that_overflows(device):
    layer = torch.nn.Linear(16, 16).to(device)
    before, scaler = flat(layer.parameters()), torch.amp.GradScaler(device, init_scale=2.0**30)
    forward, _ = compiled(lambda x: layer(x).float().square().mean())
    with torch.autocast(device, torch.float16):
        loss = forward(torch.ones(8, 16, device=device))
    scaler.scale(loss).backward()
    scaler.step(optimizer_for(layer))
    scaler.update()
    assert scaler.get_scale() == 2.0**29 and torch.equal(flat(layer.parameters()), before)


@pytest.mark.unsampled
def test_the_example_follows_eager_modes_curve(monkeypatch, capsys):
    """On a tiny model with random weights. `thorough.py` runs the pretrained one."""
    from examples.fine_tune import compare

    interpret(monkeypatch)
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 50, "n_positions": 16}
    compare(transformers_model("GPT2LMHeadModel", torch.float32, **sizes), torch.stack(batches(3)))
    assert len(capsys.readouterr().out.splitlines()) == 4


def _train_on_two_ranks(folder, kernels, ways):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    variables = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks.RANKS):
            command = [sys.executable, "-m", ranks.__name__, str(folder), str(rank), kernels, *ways]
            environment = settings.child_environment() | variables
            process = subprocess.Popen(command, cwd=Path(__file__).parents[3], env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait() for process in processes] == [0] * ranks.RANKS
    return {way: [torch.load(folder / f"{way}-{r}.pt") for r in range(ranks.RANKS)] for way in ways}


@pytest.mark.unsampled
@pytest.mark.parametrize(
    ("kernels", "ways"), [("evaluated", ["ddp", "fsdp"]), ("built", ranks.WAYS)]
)
def test_two_processes_train_as_one_does(kernels, ways, tmp_path):
    for way, (first, second) in _train_on_two_ranks(tmp_path, kernels, ways).items():
        assert_same(first["results"], reference(ranks.STEPS), 1e-5)
        assert torch.equal(first["results"][1], second["results"][1])
        assert {"addmm", "mm", "linalg_vector_norm"} <= set(first["served"]), way
        assert all("c10d" in name for name in first["fallbacks"]), first["fallbacks"]
        assert first["graphs"] > 2 or way != "ddp"
