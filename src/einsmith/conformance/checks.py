"""The kit's checks. Each takes a target, and raises unless that keeps one of the rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from einsmith.api.device_array import to_device
from einsmith.api.library import Array
from einsmith.api.op import op
from einsmith.backends.registry import backend_named, device_for, driver_for, split_target
from einsmith.codegen.resources import ResourceError
from einsmith.compiler.config import Config
from einsmith.conformance.programs import PRODUCT, PROGRAMS, SCHEDULED
from einsmith.conformance.trial import Case, Failure, hold, require
from einsmith.errors import ProgramError
from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ir.expr import Tensor
from einsmith.runtime.error_flags import synchronize

_PASSED = "passed"


def _profile(target: str) -> str:
    device = device_for(target)
    backend = backend_named(split_target(target)[0])
    require(device.target == backend.name, "a device's `target` is its back end's name")
    require({*device.types, *device.refused} <= set(DTYPES), "types go by Einsmith's names")
    require(set(device.types).isdisjoint(device.refused), "no type is both present and refused")
    require(device.warp & (device.warp - 1) == 0, "a warp is a power of two")
    require(1 <= device.warp <= device.max_threads, "a block holds at least one warp")
    rates = device.units, device.bandwidth, dict(device.flops).get("float32", 0)
    require(min(rates) > 0, "units, bandwidth and the float32 rate are positive")
    for emitter in backend.families(device):
        require(emitter.language in backend.builders(device), f"{emitter.language} has a builder")
    return _PASSED


def _memory(target: str) -> str:
    driver = driver_for(target)
    memory, mirror = driver.allocate(1001), np.full(1001, 7, np.uint8)
    require(memory.address % 256 == 0, "memory is aligned to 256 bytes")
    memory.fill(7)
    for offset, size in ((0, 16), (3, 1), (21, 102), (999, 2), (500, 0)):
        mirror[offset : offset + size] = data = np.arange(size, dtype=np.uint8) + offset % 100
        memory.write(data, offset)
    for offset, size in ((0, 1001), (1, 2), (998, 3), (40, 0)):
        same = np.array_equal(memory.read(offset, size), mirror[offset : offset + size])
        require(same, "bytes are written and read at any offset, and no others change")
    require(not driver.allocate_shared(12).read(0, 12).any(), "error flags start as zero")
    return _PASSED


def _types(target: str) -> str:
    """Every code of a narrow float is decoded, and the values between them rounded."""
    refused = device_for(target).refused
    for label in refused:
        outcome = Case("y[I] = x[I]", f"x={label}[4]").run(target)
        require(outcome != _PASSED, f"{label} is refused, as the profile says")
    dtypes = [dtype for dtype in DType if dtype.label not in refused]
    arguments = {f"x_{dtype}": _samples(dtype) for dtype in dtypes}
    lines = [
        f"y_{dtype}[I] = (x_{dtype}[I].cast(float32) * 1.25).cast({dtype})"
        if dtype.is_narrow_float
        else f"y_{dtype}[I] = x_{dtype}[x_{dtype}.shape[0] - 1 - I]"
        for dtype in dtypes
    ]
    outputs = [f"y_{dtype}" for dtype in dtypes]
    hold(op("\n".join(lines), outputs=outputs, target=target), arguments, target)
    return _PASSED + (f": {', '.join(refused)} refused by name" if refused else "")


def _samples(dtype: DType) -> Array:
    if dtype.is_narrow_float:
        return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    return np.asarray(Case("", f"x={dtype}[257]").arguments()["x"])


def _views(target: str) -> str:
    arguments = Case("", "x=int8[23,41] w=float32[30]").arguments()
    views = {"x": arguments["x"][20:1:-2, 3:16].T, "w": arguments["w"][1::3]}
    return hold(op("y[I, J] = x[I, J] * w[J]", target=target), views, target)


def _run_time_sizes(target: str) -> str:
    rows = op("y[I] +=! x[I, K] * x[I, K]", target=target, dynamic=True)
    for shape in ("5,33", "70,3", "2,1001"):
        outcome = hold(rows, Case("", f"x=float32[{shape}]").arguments(), target)
    return outcome


def _faults(target: str) -> str:
    gather, table = op("y[I] = x[ids[I]]", target=target), np.array([1, 2, 3], np.float32)
    for bad in (3, -1, 2**31 - 1):
        try:
            gather(table, np.array([0, bad], np.int32))
            synchronize()
        except IndexError:
            continue
        raise Failure(f"the index {bad} into 3 elements raises IndexError")
    return hold(gather, {"x": table, "ids": np.array([2, 0], np.int32)}, target)


def _resident_arrays(target: str) -> str:
    if driver_for(target).uses_host_memory:
        return f"{_PASSED}: the device works in the host's memory"
    double, x = op("y[I] = x[I] * 2", target=target), np.arange(99, dtype=np.float32)
    result = double(double(to_device(x, target)[1:]))
    require(np.array_equal(result.numpy(), x[1:] * 4), "a result on the device feeds a later call")
    return _PASSED


def _limits(target: str) -> str:
    """No tile that the tuner starts from, or can step to from the default, is too large."""
    count = 0
    for name, case in SCHEDULED.items():
        compiler = case.op(target)._variant(case.arguments()).compiler
        device, default = compiler.device, compiler.default()
        moves = (*compiler.ranked(default), *compiler.neighbours(default))
        configs = [default, *filter(None, (compiler.apply(default, move) for move in moves))]
        for config in {_tiles(each): each for each in configs}.values():
            try:
                sources = compiler.generate(config).launches
            except ResourceError as error:
                raise Failure(f"a candidate for {name} is too large: {error}") from None
            for source in sources:
                tensors = sum(isinstance(each, Tensor) for each in source.arguments)
                fits = source.shared + source.static_shared <= device.local_bytes
                fits &= not device.is_gpu or source.warps * device.warp <= device.max_threads
                fits &= tensors <= (device.max_buffers or tensors)
                require(fits, f"a candidate for {name} exceeds the profile: {config.to_text()}")
        count += len(configs)
    return f"{_PASSED}: the tiles of {count} candidates"


def _tiles(config: Config) -> Hashable:
    """What decides the threads and the shared memory of a config's kernels."""
    names = ("emitter", "skeleton", "m", "n", "k", "warps", "stages")
    return tuple(tuple(map(schedule.chosen().get, names)) for schedule in config.schedules)


def _tuning(target: str) -> str:
    arguments = PRODUCT.arguments()
    report = PRODUCT.op(target).tune(arguments, trials=3, in_process=True, progress=False)
    for trial in report.trials:
        require(trial.is_right, f"a candidate was {trial.status.value}: {trial.detail}")
    require(0 < report.seconds < 60, f"{report.seconds} seconds is no time for a small product")
    later = PRODUCT.op(target)
    require(later._variant(arguments).record, "a later op finds the winner in the store")
    return hold(later, arguments, target)


_CHECKS: dict[str, Callable[[str], str]] = {
    "profile": _profile,
    "memory": _memory,
    **{name.replace(" ", "-"): partial(Case.run, case) for name, case in PROGRAMS.items()},
    "types": _types,
    "views": _views,
    "run-time-sizes": _run_time_sizes,
    "faults": _faults,
    "resident-arrays": _resident_arrays,
    "limits": _limits,
    "tuning": _tuning,
}

CHECKS = tuple(_CHECKS)


def check(name: str, target: str) -> str:
    """Runs one of `CHECKS`, and says how it passed. A broken rule raises `Failure`."""
    if name not in _CHECKS:
        raise ProgramError(f"there is no check named {name!r}; choose from {', '.join(CHECKS)}")
    return _CHECKS[name](target)
