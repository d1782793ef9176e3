"""Calls of a model's plans, which take dense tensors: any other goes through a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from einsmith.api.device_array import DeviceArray, upload
from einsmith.api.dispatch import CallDispatcher
from einsmith.api.frameworks import Framework
from einsmith.api.inspection import Inspection, imported, library_of
from einsmith.api.library import NUMPY
from einsmith.api.parameters import Parameters, Values
from einsmith.backends.driver import Driver
from einsmith.errors import ProgramError, ShapeError
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Tensor
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.layout import Sizes, concrete, is_dense, normalised

Loaded: TypeAlias = tuple[LaunchPlan, Driver, Sizes]


def model_parameters(inputs: Sequence[str], outputs: Sequence[str]) -> Parameters:
    none: frozenset[str] = frozenset()
    return Parameters(tuple(inputs), none, none, none, tuple(outputs), len(outputs) != 1, True)


class ModelCalls(CallDispatcher):
    """`dtypes` has the type of each input."""

    def __init__(self, parameters: Parameters, dtypes: Mapping[str, str]) -> None:
        super().__init__(parameters)
        self._dtypes = dtypes

    def _find(self, inspection: Inspection, values: Values) -> Loaded:
        raise NotImplementedError

    def _load(self, inspection: Inspection, values: Values) -> Loaded:
        plan, driver, sizes = self._find(inspection, values)
        outputs = {tensor.name: concrete(tensor, sizes) for tensor in plan.outputs}
        for given in inspection.signature.given:
            wanted = outputs[given.name]
            if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
                raise ShapeError(
                    f"{given.name} is {wanted.dtype}{list(wanted.shape)}, but out= has"
                    f" {given.dtype}{list(given.shape)}"
                )
        changed = plan.written.intersection(plan.numbers(BufferKind.INPUT))
        updated = self._parameters.updated.union(plan.buffers[n].tensor.name for n in changed)
        self._parameters = replace(self._parameters, updated=updated)
        return plan, driver, sizes

    def _through(self, tracer: Framework, values: Values) -> Any:
        if any(library_of(value) not in (None, NUMPY) for value in values):
            raise ProgramError(
                "a model records no gradients and cannot be traced: call it under torch.no_grad(),"
                " outside torch.compile, on tensors with data"
            )
        return super()._through(tracer, values)

    def _run_directly(self, values: Values) -> Any:
        names = self._parameters.names
        theirs = [as_array(n, v, self._dtypes.get(n)) for n, v in zip(names, values, strict=False)]
        ours = tuple(map(_dense, names, theirs))
        result = super()._run_directly(ours)
        originals = {}
        for position, (name, given, copy) in enumerate(zip(names, theirs, ours, strict=False)):
            is_written = position >= self._count or name in self._parameters.updated
            if is_written and copy is not given and (library := library_of(given)):
                if isinstance(given, DeviceArray):
                    raise ShapeError(f"the model writes {name}, which must be a whole DeviceArray")
                library.will_write(name, given)
                library.assign(given, copy)
                originals[id(copy)] = given
        if isinstance(result, tuple):
            return tuple(originals.get(id(each), each) for each in result)
        return originals.get(id(result), result)


def as_array(name: str, value: Any, dtype: str | None) -> Any:
    """A number, or a list of them, takes the input's type if that holds its kind."""
    if dtype not in DTYPES or not isinstance(value, bool | int | float | list | tuple):
        return imported(name, value)
    wanted = DTYPES[dtype]
    try:
        found = np.asarray(value)
        if found.size and found.dtype.kind not in ("biuf" if wanted.is_float else "biu"):
            raise ValueError(f"its elements are {found.dtype}")
        return np.array(value, wanted.numpy)
    except (ValueError, TypeError, OverflowError) as error:
        raise ShapeError(f"{name} cannot be made an array of {dtype}: {error}") from None


def dense_like(tensor: Tensor) -> Tensor:
    return Tensor.dense(tensor.name, tensor.dtype, tensor.shape)


def _dense(name: str, array: Any) -> Any:
    library = library_of(array)
    if library is None or not library.has_data(array):
        return array
    tensor, place = library.describe(name, library.regular(name, array))
    if is_dense(normalised(tensor)):
        return array
    if isinstance(array, DeviceArray):
        return upload(np.array(array.numpy(), order="C"), place)
    copy = library.allocator(dense_like(tensor), place)()
    library.assign(copy, array if library is NUMPY else array.detach())
    return copy
