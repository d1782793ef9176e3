"""`model.export`, and what `es.load` makes of its folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from einsmith.api.exported import Packaged, exported_driver
from einsmith.api.inspection import Inspection
from einsmith.api.model_calls import Loaded, ModelCalls, dense_like, model_parameters
from einsmith.api.parameters import Values
from einsmith.errors import ShapeError
from einsmith.export.header import conditions
from einsmith.export.package import Package
from einsmith.export.spelling import listed, summed
from einsmith.export.weights import WeightsFile
from einsmith.runtime.bind_plan import reset_state
from einsmith.runtime.error_flags import synchronize
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.signature import Signature, match_tensors

if TYPE_CHECKING:
    from einsmith.api.model_build import ModelBuild

_MOST_GROWTH, _SPARE_BYTES = 1.25, 1 << 20


def package_of(builds: Sequence[ModelBuild], name: str) -> Package:
    """The last build is the most general."""
    *preferred, plan = _plans(builds)
    device, states = builds[-1].context.device, plan.tensors(BufferKind.STATE)
    text = f"({listed(plan.inputs)}) -> ({listed(plan.outputs)})"
    text += f"\nwith {summed(states)} of state" * bool(states)
    for each in preferred:
        each.validate()
    return replace(
        Package.of(plan, f"{device.target}:{device.arch}", name, text),
        gives_tuple=len(plan.outputs) != 1,
        updated=tuple(sorted({name for build in builds for name in build.updated})),
        preferred=tuple(preferred),
        is_model=True,
    )


def _plans(builds: Sequence[ModelBuild]) -> list[LaunchPlan]:
    """Builds may pack a weight in different ways, and the file should not hold it twice.

    So the others may pack at each call what the first reads as it is. Or the first is left out, if
    nothing but its speed would be lost and it was not tuned.
    """
    own, *others = builds
    choices = [[build.exported_plan() for build in builds]]
    if not others:
        return choices[0]
    choices.append([choices[0][0], *(build.exported_plan(packs=False) for build in others)])
    is_covered = not own.symbols and builds[-1].sizes_of(own.inputs) is not None
    if is_covered and not any(kernel.record for kernel in own.kernels):
        choices.append(choices[0][1:])
    sizes = [WeightsFile(plans).size for plans in choices]
    most = max(_MOST_GROWTH * min(sizes), min(sizes) + _SPARE_BYTES)
    return next(plans for plans, size in zip(choices, sizes, strict=True) if size <= most)


class ExportedModel(Packaged, ModelCalls):
    """Called as its model was, on arguments that fit the exported kernels. It never compiles."""

    def __init__(self, package: Package) -> None:
        dtypes = {tensor.name: tensor.dtype.label for tensor in package.plan.inputs}
        super().__init__(model_parameters(package.arguments, package.outputs), dtypes)
        self._package = package

    def reset(self) -> None:
        """Gives the state, such as a cache, its first values again."""
        synchronize()
        for plan in self._package.plans:
            for number in plan.numbers(BufferKind.STATE):
                reset_state(plan.buffers[number])

    def __repr__(self) -> str:
        return f"<exported model for {self.target}: {self.text.splitlines()[0]}>"

    def _find(self, inspection: Inspection, values: Values) -> Loaded:
        given = [*map(dense_like, inspection.signature.inputs)]
        for plan in self._package.plans:
            pairs = [*zip(plan.inputs, given, strict=True)]
            if all(a.dtype is b.dtype and len(a.shape) == len(b.shape) for a, b in pairs):
                sizes = match_tensors(pairs, plan.symbols)
                if sizes is not None and plan.allows(sizes):
                    return plan.at(sizes), exported_driver(self.target, inspection.place), sizes
        rules = "".join(f"; {rule}" for rule in conditions(plan))
        raise ShapeError(
            f"the model was exported for {listed(plan.inputs)}, and cannot take"
            f" {Signature(tuple(given))}{rules}"
        )
