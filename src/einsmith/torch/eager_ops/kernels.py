"""The built kernels of eager dispatch, shared by every call whose opened program is the same."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from einsmith.backends.registry import device_for, driver_for
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.emitter import GENERATED
from einsmith.compiler.build import build_artifact, compiler_stamp
from einsmith.compiler.config import Config
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Expr
from einsmith.ir.program import Program
from einsmith.plan.planner import FUSION_LEVELS
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import key_of
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.executable import Executable, load
from einsmith.runtime.locks import Lock
from einsmith.store.store import DiskStore, default_store
from einsmith.torch.eager_ops.errors import kernel_error
from einsmith.torch.eager_ops.generalize_shapes import Opened, open_program
from einsmith.torch.eager_ops.loops import Loops
from einsmith.torch.eager_ops.symbols import KEPT, REDUCED, USUAL_HINT
from einsmith.tune.batch_build import BuildJob, ProgramBuilder

_MANY_POINTS = 2**20
_MOST_PROGRAMS = 2048
"""Past this the least recently used is forgotten, so that its library can be unloaded."""
_FAR = 32
"""A call of many points gets a schedule of its own where an extent is this many times off."""


@dataclass(frozen=True)
class Kernel:
    executable: Executable
    hints: Mapping[str, int]
    error_flags: ErrorFlags


@dataclass
class _Variants:
    """The kernels of one opened program, whose schedules are for different sizes."""

    kernels: list[Kernel] = field(default_factory=list)
    lock: Lock = field(default_factory=Lock)


_families: dict[tuple[Program, str, int], _Variants] = {}
_families_lock = Lock()


def _family(key: tuple[Program, str, int]) -> _Variants:
    with _families_lock:
        family = _families[key] = _families.pop(key, _Variants())
        if len(_families) > _MOST_PROGRAMS:
            del _families[next(iter(_families))]
        return family


def kernel_count() -> int:
    """How many programs this process holds."""
    return sum(len(family.kernels) for family in list(_families.values()))


def kernel_for(program: Program, target: str, index: int) -> tuple[Kernel, Opened]:
    """A kernel that runs one call's program, and the sizes and views to run it with."""
    device, loops = _device(target, index), Loops(program)
    opened = open_program(program, loops, device.is_gpu, {})
    family = _family((opened.program, target, index))
    hints = {} if loops.is_small else _hints(opened)
    with family.lock:
        nearest = min(family.kernels, key=lambda each: _gap(each.hints, hints), default=None)
        if nearest and (loops.points < _MANY_POINTS or _gap(nearest.hints, hints) < _FAR):
            return nearest, opened
        hinted = open_program(program, loops, device.is_gpu, hints) if hints else opened
        executable = load(
            _artifact(hinted.program, device, loops.is_small), driver_for(target, index)
        )
        family.kernels.append(Kernel(executable, hints, ErrorFlags(kernel_error)))
        return family.kernels[-1], opened


@cache
def _device(target: str, index: int) -> Device:
    return device_for(target, index)


def _hints(opened: Opened) -> dict[str, int]:
    """Rounded, so that another process with other sizes finds the kernel in the store."""
    hints = {
        name: 2 ** round(math.log2(max(size, USUAL_HINT if name[0] == REDUCED else 1)))
        for name, size in opened.sizes.items()
    }
    extents = [name for name in hints if name[0] in (KEPT, REDUCED)]
    # With a single extent, one schedule for long calls serves them all.
    return hints | {extents[0]: 4 * _MANY_POINTS} if len(extents) == 1 else hints


def _gap(ours: Mapping[str, int], theirs: Mapping[str, int]) -> float:
    """The largest factor by which an extent differs."""
    ratios = (ours[name] / theirs[name] for name in ours if name[0] in (KEPT, REDUCED))
    return max((max(ratio, 1 / ratio) for ratio in ratios), default=1)


def _artifact(program: Program, device: Device, is_small: bool) -> Artifact:
    store = default_store()
    key = key_of(_spelt(program), is_small, repr(device), compiler_stamp(device))
    if artifact := store.artifact(key):
        return artifact
    if is_small and not device.is_gpu:
        artifact = _in_scalar_loops(Compiler(program, device), store)
    else:
        artifact = _by_default(program, device, is_small)
    store.put_artifact(key, artifact)
    return artifact


def _by_default(program: Program, device: Device, is_small: bool) -> Artifact:
    """A small call's time is its launch, so it tries the emitter that builds quickest."""
    if is_small:
        with suppress(TargetError):
            return ProgramBuilder().build(BuildJob(program, device, ("simt",))).artifact
    return ProgramBuilder().build(BuildJob(program, device, (GENERATED,))).artifact


def _in_scalar_loops(compiler: Compiler, store: DiskStore) -> Artifact:
    """With every stride unknown, these both build and run quicker than vectors of gathers."""
    fusion = FUSION_LEVELS[0]
    schedules = (
        CpuSchedule(group.kind, threaded=False)
        if group.kind in ("map", "reduce")
        else compiler.ranking(group)[0]
        for group in compiler.plan(fusion).groups
    )
    config = Config(fusion, tuple(schedules))
    return build_artifact(compiler.generate(config), compiler.device, store, config.to_text())


def _spelt(program: Program) -> list[object]:
    """The whole program as JSON values, with each shared node once."""
    numbers: dict[Expr, int] = {}
    nodes: list[object] = []

    def spell(part: object) -> object:
        if isinstance(part, Expr):
            if part not in numbers:
                nodes.append([type(part).__name__, *map(spell, part.parts())])
                numbers[part] = len(nodes)
            return numbers[part]
        if isinstance(part, tuple):
            return [*map(spell, part)]
        fields = getattr(part, "__dataclass_fields__", None)
        return [spell(getattr(part, name)) for name in fields] if fields else repr(part)

    return [spell(program), nodes]
