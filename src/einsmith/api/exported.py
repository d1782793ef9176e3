"""`op.export` and `es.load`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from einsmith.api.dispatch import CallDispatcher
from einsmith.api.inspection import Inspection
from einsmith.api.library import HOST, Location
from einsmith.api.parameters import Parameters, Values
from einsmith.backends.driver import Driver
from einsmith.errors import Error, ProgramError, ShapeError, TargetError
from einsmith.export.package import Package, read_package
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.runtime.layout import Sizes
from einsmith.runtime.signature import SCALAR_KINDS, Signature, match_tensors

if TYPE_CHECKING:
    from einsmith.api.exported_model import ExportedModel
    from einsmith.api.variant import Variant


def export(folder: object, name: object, variant: Variant, parameters: Parameters) -> Path:
    from einsmith.export.folder import require_exportable, write_package
    from einsmith.export.spelling import check_name

    path, context = folder_path(folder), variant.context
    require_exportable(context.target)
    write_package(path, package_of(check_name(name), variant, parameters), context.device)
    return path


def package_of(name: str, variant: Variant, parameters: Parameters) -> Package:
    return Package(
        name=name,
        text=variant.context.parsed.text,
        arguments=parameters.arguments,
        outputs=parameters.outputs,
        gives_tuple=parameters.gives_tuple,
        updated=tuple(sorted(parameters.updated)),
        zeroed=_zeroed(variant),
        signature=variant.signature,
        plan=LaunchPlan.of(variant.artifact),
        target=variant.artifact.target,
    )


def _zeroed(variant: Variant) -> tuple[str, ...]:
    """The outputs for which `out=` would have made another program."""
    signature, program = variant.signature, variant.program
    supplied = {tensor.name for tensor in signature.tensors}
    return tuple(
        tensor.name
        for tensor in program.outputs
        if tensor.name not in supplied
        and variant.context.bind(replace(signature, given=(*signature.given, tensor))).statements
        != program.statements
    )


def load(folder: str | os.PathLike[str]) -> Exported | ExportedModel:
    """Opens an op's or a model's export. It holds machine code, so load only what you trust."""
    from einsmith.api.exported_model import ExportedModel

    package = read_package(folder_path(folder))
    return ExportedModel(package) if package.is_model else Exported(package)


def folder_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ProgramError(f"the first argument is the folder's path, not {type(folder).__name__}")
    if "\0" in str(folder):
        raise Error(f"{folder!r} is not a path")
    return Path(folder)


class Packaged:
    """What any opened export tells of itself."""

    _package: Package

    @property
    def text(self) -> str:
        return self._package.text

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._package.arguments

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._package.outputs

    @property
    def target(self) -> str:
        """With its architecture, as in `cuda:sm_90`."""
        return self._package.target


class Exported(Packaged, CallDispatcher):
    """Called as its op was, on arguments that fit the exported kernels. It never compiles."""

    def __init__(self, package: Package) -> None:
        scalars = package.signature.scalars
        super().__init__(
            Parameters(
                arguments=package.arguments,
                scalars=frozenset(name for name, _ in scalars),
                sizes=frozenset(name for name, kind in scalars if isinstance(kind, int)),
                updated=frozenset(package.updated),
                outputs=package.outputs,
                gives_tuple=package.gives_tuple,
            )
        )
        self._package = package

    def __repr__(self) -> str:
        return f"<exported for {self.target} with {self._package.signature}: {self.text!r}>"

    def _load(self, inspection: Inspection, values: Values) -> tuple[LaunchPlan, Driver, Sizes]:
        call = inspection.signature
        self._check_scalars(call)
        self._check_outputs(call)
        return self._package.plan, self._driver(inspection.place), self._sizes(call)

    def _check_scalars(self, call: Signature) -> None:
        kinds, given = list(SCALAR_KINDS), dict(call.scalars)
        for name, kind in self._package.signature.scalars:
            if not isinstance(kind, str):
                if given[name] != kind:
                    raise ShapeError(f"{name} sets an extent, and was exported as {kind}")
            elif given[name] not in kinds[: kinds.index(kind) + 1]:
                raise ShapeError(f"{name} was exported as {kind}, so it cannot be {given[name]}")

    def _check_outputs(self, call: Signature) -> None:
        given = {tensor.name for tensor in call.given}
        for tensor in self._package.signature.given:
            if tensor.name not in given:
                raise ShapeError(f"{tensor.name} was exported with out=, so a call needs it too")
        for name in given.intersection(self._package.zeroed):
            raise ShapeError(
                f"{name} is written only in part, and was exported without out=; leave out= away,"
                " or export with it"
            )

    def _sizes(self, call: Signature) -> Sizes:
        plan = self._package.plan
        patterns = {tensor.name: tensor for tensor in plan.arguments}
        pairs = [(patterns[tensor.name], tensor) for tensor in call.tensors]
        alike = all(a.dtype is b.dtype and len(a.shape) == len(b.shape) for a, b in pairs)
        sizes = match_tensors(pairs, plan.symbols) if alike else None
        if sizes is not None and plan.allows(sizes):
            return sizes
        from einsmith.export.header import conditions

        wanted = Signature(tuple(pattern for pattern, _ in pairs))
        rules = "".join(f"; {rule}" for rule in conditions(plan))
        raise ShapeError(
            f"the kernels were exported for {wanted}, and cannot take {Signature(call.tensors)}"
            + (f" (~ marks a run-time size{rules})" if plan.symbols else "")
        )

    def _driver(self, place: Location) -> Driver:
        return exported_driver(self.target, place)


def exported_driver(target: str, place: Location) -> Driver:
    from einsmith.backends.registry import backend_named, driver_for

    kind, _, arch = target.partition(":")
    if place != HOST and place.kind != kind:
        raise TargetError(f"the arguments are on {place}, but the export is for {target}")
    driver = driver_for(kind, place.index)
    made_for = replace(driver.device, arch=arch)  # a detected GPU may have no profile
    backend_named(kind).require_runnable(made_for, driver.device)
    return driver
