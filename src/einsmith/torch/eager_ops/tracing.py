"""Traces one call: its arguments become symbolic arrays, and its results become a program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch

from einsmith.api.library import HOST, Location
from einsmith.api.overlap import overlap_check
from einsmith.api.pytorch import PRIVATE_TYPE, PYTORCH, device_at, place_of
from einsmith.errors import Error, ShapeError
from einsmith.ir.expr import Tensor
from einsmith.language.values import parameter
from einsmith.ops.array import Array, Condition, Declined, Scalar, require
from einsmith.ops.builder import Builder
from einsmith.ops.types import number_type
from einsmith.runtime.layout import known
from einsmith.torch.dtypes import dtype_of
from einsmith.torch.eager_ops.entry import follow_pytorch
from einsmith.torch.eager_ops.plan import LoweredCall, reads_in_step

Key = int | str
"""An argument's position or keyword."""

TOO_LARGE = 2**63
"""PyTorch takes such a number as a uint64, which no kernel's parameter holds."""

_Supplier = Callable[[list[torch.Tensor]], Any]


class Trace:
    """`begin` gives a lowering its arguments, and `finish` takes its results."""

    def __init__(self, symbolic: Collection[Key], written: Sequence[Key]) -> None:
        self._symbolic, self._written = symbolic, written
        self.builder = Builder("cpu", size_dynamic=True)
        follow_pytorch(self.builder)
        self.place = HOST
        self.targets: list[Array] = []
        """The written arguments."""
        self.scalars: list[Scalar] = []
        self._count = 0
        self._places: dict[str, int] = {}
        self._params: dict[str, int] = {}
        self._items: dict[str, _Supplier] = {}
        """A CPU tensor of rank 0 beside a GPU's is passed as a number."""

    @property
    def pinned(self) -> list[int]:
        """The scalars whose values the lowering has looked at."""
        return [place for place, scalar in enumerate(self.scalars) if scalar.is_pinned]

    @property
    def conditions(self) -> list[tuple[int, Condition]]:
        """What the lowering requires of each scalar."""
        return [(at, each) for at, scalar in enumerate(self.scalars) for each in scalar.conditions]

    def begin(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        self.place = _place([*args, *kwargs.values()], kwargs.get("device"))
        self.builder.device = device_at(self.place).type
        self.builder.index = self.place.index
        given = by_key(args, kwargs)
        values = {key: self._symbol(key, value) for key, value in given.items()}
        self.targets = [values[key] for key in self._written]
        require(all(each.tensor for each in self.targets), "an output is on another device")
        return [values[at] for at in range(len(args))], {name: values[name] for name in kwargs}

    def _symbol(self, key: Key | None, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._count += 1
            return self._array(value, self._count - 1)
        if type(value) in (list, tuple):
            return [self._symbol(None, each) for each in value]
        require(not isinstance(value, complex), "complex numbers are not supported")
        if type(value) in (bool, int, float) and key in self._symbolic:
            require(type(value) is float or value < TOO_LARGE, "a number does not fit in int64")
            name = self.builder.name("scalar")
            self._params[name] = len(self.scalars)
            self.scalars.append(Scalar(parameter(name, type(value)), value))
            return self.scalars[-1]
        return value

    def _array(self, value: torch.Tensor, place: int) -> Array:
        dtype = dtype_of(value.dtype)
        require(PYTORCH.has_data(value) and not value.is_neg(), "a tensor's values are implicit")
        try:
            tensor, where = PYTORCH.describe("x", value)
        except Error as error:
            raise Declined(str(error)) from None
        if where != self.place:
            require(where == HOST and value.ndim == 0, "the tensors are on several devices")
            name = self.builder.name("item")
            self._items[name] = lambda tensors: tensors[place].item()
            number = parameter(name, number_type(dtype))
            return Array((), lambda _: number).to(dtype)
        array = self.builder.input(tensor)
        self._places[self.builder.inputs[-1].name] = place
        return array

    def finish(self, results: Any, strides: Sequence[tuple[int, ...] | None] = ()) -> LoweredCall:
        """`strides` lay out the results that are new tensors."""
        is_many = isinstance(results, tuple | list)
        arrays: list[Any] = list(results) if is_many else [results]
        builder, places = self.builder, self._places
        writes: dict[Tensor, Array] = {}
        fresh: list[Tensor] = []
        chosen: list[_Supplier] = []
        for at, array in enumerate(arrays):
            if not isinstance(array, Array):
                chosen.append(_constant(array))
                continue
            if at < len(self.targets):
                tensor = self._target(self.targets[at], array, len(arrays) == 1)
            else:
                tensor = Tensor.dense(builder.name("y"), array.dtype, array.shape)
                if strides and (steps := strides[at]) is not None:
                    tensor = replace(tensor, strides=steps)
                places[tensor.name] = self._count + len(fresh)
                fresh.append(tensor)
            chosen.append(itemgetter(places[tensor.name]))
            if 0 not in tensor.shape:
                writes[tensor] = array
        program = builder.finish(writes, deterministic=torch.are_deterministic_algorithms_enabled())
        changed = {statement.tensor for statement in program.statements}
        outputs = (each for each in program.outputs if each in changed and 0 not in each.shape)
        program = replace(program, outputs=tuple(outputs))
        for tensor in program.outputs:
            _require_distinct(tensor)
        suppliers = {name: _ignoring(supply) for name, supply in builder.suppliers.items()}
        suppliers |= self._items
        later = enumerate([*builder.constants, *suppliers], len(self.scalars))
        params = self._params | {name: at for at, name in later}
        result = _gathered(chosen, type(results)) if is_many else chosen[0]
        return LoweredCall(
            program=program,
            place=self.place,
            places=places,
            fresh=fresh,
            params=params,
            constants=[*builder.constants.values()],
            suppliers=[*suppliers.values()],
            result=result,
        )

    def _target(self, target: Array, array: Array, is_alone: bool) -> Tensor:
        """Treats a written argument as a plain output if safe, to share the functional kernel."""
        tensor, builder = target.tensor, self.builder
        assert tensor is not None
        require(known(array.shape) == tensor.shape, "an output has another shape than the result")
        twin = replace(tensor, name=builder.name("y"))
        trial = builder.finish({twin: array})
        is_read = any(read.tensor == tensor for each in trial.statements for read in each.reads)
        if is_read and not (is_alone and reads_in_step(trial, tensor)):
            return tensor
        self._places[twin.name] = self._places[tensor.name]
        return twin


def by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def _place(values: Sequence[Any], wanted: Any) -> Location:
    flat = (each for v in values for each in (v if type(v) in (list, tuple) else [v]))
    devices = [value.device for value in flat if isinstance(value, torch.Tensor)]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    if wanted is not None:
        wanted = torch.device(wanted)
        if wanted.type == "cuda" and wanted.index is None:
            require(torch.cuda.device_count() == 1, "the device has no index")
            wanted = torch.device("cuda", 0)
        require(not devices or wanted == device, "it moves data between devices")
        device = wanted
    require(device.type in ("cpu", "cuda", PRIVATE_TYPE), f"no target runs on {device}")
    if device.type == "cuda":
        torch.cuda.init()  # type: ignore[no-untyped-call]
    return place_of(device)


def _ignoring(supply: Callable[[], Any]) -> _Supplier:
    return lambda _: supply()


def _require_distinct(tensor: Tensor) -> None:
    try:
        overlap_check([tensor], [0])
    except ShapeError:
        raise Declined("an output's elements overlap in memory") from None


def _constant(value: Any) -> _Supplier:
    return lambda _: value


def _gathered(parts: Sequence[_Supplier], kind: type) -> _Supplier:
    return lambda tensors: kind([part(tensors) for part in parts])
