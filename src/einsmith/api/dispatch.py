"""The way of a call to its kernels, from the cheapest look-up to the costliest.

It tries the prepared call that ran last, then the last with these shapes, then any with this
fingerprint, and only then prepares one.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from einsmith.api.call import CallBinding, Run, direct_call
from einsmith.api.frameworks import Framework, framework, intercepting
from einsmith.api.inspection import (
    Fingerprints,
    Inspection,
    imported,
    inspect,
    library_of,
    regular,
)
from einsmith.api.library import HOST, NUMPY, Library
from einsmith.api.overlap import Overlap
from einsmith.api.parameters import Parameters, Values
from einsmith.api.spec import Spec
from einsmith.api.staging import staged_call
from einsmith.backends.driver import Driver
from einsmith.errors import ShapeError
from einsmith.runtime.bind_plan import PlanWriter
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.runtime.layout import ALIGNMENT, Sizes
from einsmith.runtime.locks import Lock

_MOST_CALLS = 512


@dataclass(frozen=True)
class _PreparedCall:
    run: Run
    written: tuple[int, ...]
    aligned: bool


def _nothing(values: Values, known: bool) -> None:
    return None


class CallDispatcher:
    """Callable from any thread."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._count = len(parameters.arguments)
        self._fingerprints = Fingerprints(parameters)
        self._recent: Run = _nothing
        self._by_shapes: dict[Hashable, Run] = {}
        self._calls: dict[Hashable, _PreparedCall] = {}
        self._error_flags = ErrorFlags()
        self._writers: dict[object, PlanWriter] = {}
        self._lock = Lock()

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Runs the program on arguments given by position, by name or as one mapping."""
        if torch := sys.modules.get("torch"):
            if torch.compiler.is_dynamo_compiling():
                return self._through(framework("torch"), self._parameters.arrange(args, named, out))
            # No guard would notice a tracer or a dual tensor.
            if (
                torch._C._len_torch_dispatch_stack()
                or torch.autograd.forward_ad._current_level >= 0
            ):
                return self._dispatch(self._parameters.arrange(args, named, out))
        values = args
        if named or out is not None or len(args) != self._count:
            values = self._parameters.arrange(args, named, out)
        if self._error_flags.pending:
            self._error_flags.check()
        try:
            if (result := self._recent(values, False)) is not None:
                return result
            run = self._by_shapes.get(_shapes(values), _nothing)
            if (result := run(values, False)) is not None:
                self._recent = run
                return result
        except Overlap:
            pass
        if values is args:  # its one argument may be a mapping
            values = self._parameters.arrange(args, named)
        return self._dispatch(values)

    def _load(self, inspection: Inspection, values: Values) -> tuple[LaunchPlan, Driver, Sizes]:
        """Finds or builds what runs a call, and gives its symbols' values."""
        raise NotImplementedError

    def _forget_calls(self) -> None:
        with self._lock:
            self._calls, self._by_shapes = {}, {}
            self._recent = _nothing

    def _through(self, tracer: Framework, values: Values) -> Any:
        """Runs a call that a framework traces, or whose gradients it records."""
        return tracer.run_eagerly(self._run_directly, values)

    def _dispatch(self, values: Values) -> Any:
        if tracer := intercepting(values):
            return self._through(tracer, values)
        return self._run_directly(values)

    def _run_directly(self, values: Values) -> Any:
        self._error_flags.check()
        if call := self._calls.get(self._fingerprints(values)):
            return self._run(call, values)
        names = self._parameters.names
        theirs = tuple(map(imported, names, values))
        ours = regular(self._parameters, theirs)
        call, used = self._prepared(ours)
        stood_in = {
            i: _library(names[i], theirs[i]) for i in call.written if used[i] is not theirs[i]
        }
        for position, library in stood_in.items():
            library.will_write(names[position], theirs[position])
        result = self._run(call, used)
        for position, library in stood_in.items():
            if ours[position] is not theirs[position]:
                library.assign(theirs[position], ours[position])
        originals = {id(used[position]): values[position] for position in call.written}
        had_tensors = any(
            library_of(a) is not library_of(b) for a, b in zip(ours, used, strict=True)
        )
        return _returned(result, originals, had_tensors)

    def _run(self, call: _PreparedCall, values: Values) -> Any:
        try:
            result = call.run(values, True)
        except Overlap as overlap:
            shared = overlap.names
        else:
            if call.aligned:
                self._recent = self._by_shapes[_shapes(values)] = call.run
            return result
        return self._run_directly(
            tuple(
                _library(name, value).copy(value) if name in shared else value
                for name, value in zip(self._parameters.names, values, strict=False)
            )
        )

    def _prepared(self, values: Values) -> tuple[_PreparedCall, Values]:
        """The call for regular values, and those values as it takes them."""
        self._fingerprints.learn(values)
        key = self._fingerprints(values)
        if call := self._calls.get(key):
            return call, values
        inspection = inspect(self._parameters, values)
        arrays = {
            t.name: values[inspection.positions[t.name]] for t in inspection.signature.tensors
        }
        libraries = {_library(name, array) for name, array in arrays.items()} or {NUMPY}
        if len(libraries) > 1 and inspection.place != HOST:
            raise ShapeError(
                f"the arguments on {inspection.place} mix PyTorch tensors and DeviceArrays;"
                " torch.as_tensor(array, device='cuda') makes a tensor with no copy"
            )
        with self._lock:
            plan, driver, sizes = self._load(inspection, values)
            staged = inspection.place == HOST and not driver.uses_host_memory
            if libraries != {NUMPY} and (staged or len(libraries) > 1):
                views = (found.to_numpy(v) if (found := library_of(v)) else v for v in values)
                return self._prepared(tuple(views))
            plan = plan.supplying([tensor.name for tensor in inspection.signature.given])
            binding = CallBinding(
                self._parameters, inspection, plan, driver, sizes, self._error_flags, self._writers
            )
            call = _PreparedCall(
                run=staged_call(binding, len(values))
                if staged
                else direct_call(binding, libraries.pop(), values),
                written=tuple(inspection.positions[name] for name in binding.written),
                aligned=all(t.alignment == ALIGNMENT for t in inspection.signature.tensors),
            )
            if len(self._calls) >= _MOST_CALLS:
                del self._calls[next(iter(self._calls))]
            if len(self._by_shapes) >= _MOST_CALLS:
                self._by_shapes = {}
            self._calls[key] = call
        return call, values


def _shapes(values: Values) -> Hashable:
    """A guess at which prepared call fits, cheaper than a fingerprint."""
    try:
        return hash(tuple([getattr(value, "shape", None) for value in values]))
    except (TypeError, RuntimeError):
        return None


def _returned(result: Any, originals: Mapping[int, Any], as_tensors: bool) -> Any:
    """The caller's own objects for the arrays that were written, and fresh ones in their kind."""
    if isinstance(result, tuple):
        return tuple(_returned(array, originals, as_tensors) for array in result)
    if id(result) in originals or not as_tensors:
        return originals.get(id(result), result)
    from einsmith.api.pytorch import from_numpy

    return from_numpy(result)


def _library(name: str, array: Any) -> Library:
    """The library of an array that a kernel is to run on."""
    library = library_of(array)
    if library is None:
        assert isinstance(array, Spec)
        raise ShapeError(f"{name} is a Spec, which has no data: a call needs arrays")
    if not library.has_data(array):
        raise ShapeError(
            f"{name} has no memory of its own: it is a meta or fake tensor, or wraps another"
        )
    return library
