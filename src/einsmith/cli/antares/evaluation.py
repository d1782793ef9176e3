"""Running a job on Antares's data, and printing its digests and its time."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np

from einsmith.api.op import Op
from einsmith.cli.antares import variables
from einsmith.cli.files import read_array
from einsmith.cli.reporting import bad_index_as_mistake
from einsmith.compat.compute import Compute
from einsmith.compat.digests import digest, fixed_inputs
from einsmith.errors import Error
from einsmith.tune.buffers import Array
from einsmith.tune.measure import check_results
from einsmith.tune.measure_worker import MeasureSetup, MeasureWorker

_TIMING_SECONDS = 0.5


def inputs_for(compute: Compute) -> dict[str, Array]:
    _require_memory(compute)
    arrays = fixed_inputs(compute)
    folder = variables.text("VALUE_PATH")
    if not folder:
        return arrays
    if not Path(folder).expanduser().is_dir():
        raise Error(f"VALUE_PATH is {folder}, which is not a folder")
    for name, array in arrays.items():
        if (path := Path(folder, f"{name}.npy").expanduser()).exists():
            given = read_array(str(path), name, array.dtype.name)
            if given.dtype != array.dtype or not given.size or array.size % given.size:
                raise Error(
                    f"{path} holds {given.dtype}{list(given.shape)}, which does not fill"
                    f" {name}, a {array.dtype}{list(array.shape)}"
                )
            array.reshape(-1, given.size)[:] = given.reshape(-1)  # a shorter file repeats
    return arrays


def _require_memory(compute: Compute) -> None:
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 0
    if present and compute.argument_bytes > present:
        sizes = f"{compute.argument_bytes / 1e9:,.1f} GB, and this machine has {present / 1e9:.1f}"
        raise Error(f"the inputs and outputs take {sizes}")


def evaluate(compute: Compute, op: Op, arrays: dict[str, Array]) -> float:
    """Gives the seconds of one run."""
    is_checked, variant = variables.flag("CHECK"), op._variant(arrays)
    with bad_index_as_mistake():
        returned = op(arrays | {name: np.array(arrays[name]) for name in compute.parsed.updated})
        results = dict(zip(compute.outputs, returned, strict=True))
        if is_checked:
            check_results(variant.program, arrays, results)
    indices = {name: array for name, array in arrays.items() if array.dtype.kind in "biu"}
    measure_worker = MeasureWorker(
        MeasureSetup(variant.program, variant.context.target, variant.context.index, indices)
    )
    seconds = measure_worker.race([variant.artifact], _TIMING_SECONDS)[0]
    digests = {f"K/{at}": digest(result) for at, result in enumerate(results.values())}
    print(f"\n[EvalAgent] Results = {json.dumps(digests | {'TPR': seconds})}")
    rate = variant.compiler.work[0] / seconds / 1e9
    print(
        f"\n[Antares] Average time cost / run = {seconds:g} sec, {rate:g} gflops."
        f" (Checked: {is_checked or None})\n"
    )
    return seconds
