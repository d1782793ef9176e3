"""One of two processes that train together over gloo, on the loopback interface.

python -m tests.torch.compile.ranks FOLDER RANK built|evaluated WAY...
"""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from einsmith.errors import FallbackWarning
from einsmith.kernel_cache import batch
from einsmith.torch.compile import Report, backend
from tests.torch.compile.loops import Model, batches, clipped_step, flat, optimizer_for
from tests.torch.compile.support import interpret

RANKS, STEPS = 2, 3


def ddp(model, settings):
    """With buckets this small, TorchDynamo cuts the graph at each, and traces on fake tensors."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 4096
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.008, gradient_as_bucket_view=True)
    return torch.compile(wrapped, **settings)


def ddp_outside(model, settings):
    return DistributedDataParallel(torch.compile(model, **settings))


def fsdp(model, settings):
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model.blocks:
        block.compile(**settings)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_checkpointed(model, settings):
    model.checkpointing = {"use_reentrant": False}
    return fsdp(model, settings)


def fsdp_inside(model, settings):
    mesh = init_device_mesh("cpu", (RANKS,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return torch.compile(model, **settings)


WAYS = {way.__name__: way for way in (ddp, ddp_outside, fsdp, fsdp_checkpointed, fsdp_inside)}


def _whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def train(way, rank):
    torch._dynamo.reset()
    model, report, updates = Model(), Report(), Report()
    forward = way(model, {"backend": backend, "options": {"report": report}})
    optimizer, curve = optimizer_for(model), []
    step = torch.compile(clipped_step, backend=backend, options={"report": updates})
    for tokens in batches(STEPS):
        optimizer.zero_grad()
        (loss := forward(tokens.chunk(RANKS)[rank])).backward()
        dist.all_reduce(mean := loss.detach() / RANKS)
        curve += [mean, _whole(step(optimizer))]
    return {
        "results": (flat(curve), flat(map(_whole, model.parameters()))),
        "graphs": report.graphs,
        "served": sorted({*report.served, *updates.served}),
        "fallbacks": sorted({*report.fallbacks, *updates.fallbacks}),
    }


def main(folder, rank, kernels, *ways):
    if kernels == "evaluated":
        interpret(pytest.MonkeyPatch())
    warnings.simplefilter("error", FallbackWarning)
    batch._LEAST_JOBS = float("inf")
    store = dist.FileStore(str(Path(folder, "rendezvous")), RANKS)
    patience = timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=RANKS, timeout=patience)
    for name in ways:
        torch.save(train(WAYS[name], int(rank)), Path(folder, f"{name}-{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
