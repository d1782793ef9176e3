"""A lowering as a function of real tensors. A warm call is a cache lookup and a prepared launch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from einsmith.ops.array import Condition, Declined
from einsmith.runtime.locks import Lock
from einsmith.torch.eager_ops.plan import Run, prepare
from einsmith.torch.eager_ops.tracing import TOO_LARGE, Key, Trace
from einsmith.torch.nesting import inside

_MOST_CALLS = 4096
_MOST_PINS = 64
"""An eager op keeps plans for so many layouts, and in each for so many pinned numbers."""
_NUMBERS = (int, float, bool)
_Tensor = torch.Tensor
_default_dtype, _is_deterministic = torch.get_default_dtype, torch._C._get_deterministic_algorithms

_Plan = tuple[Sequence[tuple[int, str]], Run]
"""The numbers that a plan holds for, each by its place and `repr`, and the plan."""


class Changed(Exception):
    """Planning has resized an argument, so the call starts again."""


class EagerOp:
    """`lowering` takes a builder and then the call's arguments, with arrays for its tensors.

    The numbers at the `symbolic` positions or keywords may change with no new kernel. The results
    go into the `written` arguments, or else into new contiguous tensors. A call with no tensor
    names its `device=`. It raises `Declined` for what it cannot run.
    """

    def __init__(
        self,
        lowering: Callable[..., Any],
        symbolic: Collection[Key] = (),
        written: Sequence[Key] = (),
    ) -> None:
        self._lowering = lowering
        self._symbolic = frozenset(symbolic)
        self._written = tuple(written)
        self._plans: dict[Hashable, list[_Plan]] = {}
        with _everyone_lock:
            _everyone.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key: list[Any] = [_default_dtype(), _is_deterministic()]
        tensors: list[torch.Tensor] = []
        numbers: list[Any] = []
        self._describe(enumerate(args), key, tensors, numbers)
        if kwargs:
            key += kwargs
            self._describe(kwargs.items(), key, tensors, numbers)
        for pins, run in self._plans.get(tuple(key), ()):
            if not pins or pins == [(place, repr(numbers[place])) for place, _ in pins]:
                return run(tensors, numbers)
        try:
            plan = self._plan(args, kwargs, numbers)
        except Changed:
            return self.call(args, kwargs)
        if len(self._plans) >= _MOST_CALLS:
            self._plans.clear()
        self._plans[tuple(key)] = [plan, *self._plans.get(tuple(key), ())][:_MOST_PINS]
        return plan[1](tensors, numbers)

    def _describe(
        self,
        arguments: Iterable[tuple[Any, Any]],
        key: list[Any],
        tensors: list[torch.Tensor],
        numbers: list[Any],
    ) -> None:
        """Visits the arguments in the order that `Trace` does."""
        for name, value in arguments:
            if (kind := type(value)) is _Tensor or issubclass(kind, _Tensor):
                tensors.append(value)
                address = value.data_ptr()
                # Its alignment; or -1 where its values are not simply those in its memory.
                start = address & 15 if address and not value.is_neg() else -1
                key += value.dtype, value.shape, value.stride(), value.get_device(), start
            elif kind is list or kind is tuple:
                key.append(len(value))
                self._describe([(None, each) for each in value], key, tensors, numbers)
            elif (
                kind in _NUMBERS and name in self._symbolic and (kind is float or value < TOO_LARGE)
            ):
                key.append(kind)
                numbers.append(value)
            else:
                key += kind, repr(value) if kind is float else value

    def _plan(self, args: Sequence[Any], kwargs: Mapping[str, Any], numbers: list[Any]) -> _Plan:
        trace = Trace(self._symbolic, self._written)
        with inside(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            try:
                run = self._prepared(trace, args, kwargs)
            except Declined as declined:
                run = _refusal(str(declined))
        if conditions := trace.conditions:
            run = _conditional(run, conditions)
        return [(place, repr(numbers[place])) for place in trace.pinned], run

    def _prepared(self, trace: Trace, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Run:
        arrays, named = trace.begin(args, kwargs)
        lowered = trace.finish(self._lowering(trace.builder, *arrays, **named))
        name = getattr(self._lowering, "__name__", "operator").strip("_")
        run, outputs = prepare(lowered, name), lowered.program.outputs
        changed = [lowered.places[each.name] for each in outputs if each not in lowered.fresh]

        def counted(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
            torch.autograd.graph.increment_version([tensors[place] for place in changed])
            return run(tensors, numbers)

        return counted if changed else run


_everyone: weakref.WeakSet[EagerOp] = weakref.WeakSet()
_everyone_lock = Lock()


def forget_plans() -> None:
    """Each eager op plans its next calls anew, and so chooses their kernels again."""
    with _everyone_lock:
        for each in _everyone:
            each._plans.clear()


def _conditional(run: Run, conditions: Sequence[tuple[int, Condition]]) -> Run:
    def checked(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
        for place, (test, reason) in conditions:
            if not test(numbers[place]):
                raise Declined(reason)
        return run(tensors, numbers)

    return checked


def _refusal(reason: str) -> Run:
    def refuse(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
        raise Declined(reason)

    return refuse
