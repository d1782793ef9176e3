"""Makes a launch plan into a function, with all that can be decided ahead decided.

The function is straight-line Python, written once for each form of plan. For one launch with no
arena and no error flags it is just:

    def run(b0, b1):
        array2 = v0()
        b2 = v1(array2)
        stream = v2()
        v3(stream, 0, b0, b1, b2)
        return (array2,)

Its text holds only counted names. Every size, name and function is a variable of its closure. So
other sizes take no new text, only new values for the few variables that depend on them.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeAlias, cast

import numpy as np

from einsmith.backends.driver import Driver, JoinsLaunches, Launch, Memory
from einsmith.backends.host_memory import HostMemory
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Param, Size, Tensor
from einsmith.ir.walk import value_of
from einsmith.runtime import arenas
from einsmith.runtime.early_loads import overlap_flags
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.executable import Executable, load
from einsmith.runtime.launch_plan import BufferKind, BufferRef, LaunchPlan, PlanBuffer, PlanLaunch
from einsmith.runtime.layout import Sizes, concrete, end_of, span
from einsmith.runtime.locks import Lock
from einsmith.runtime.replay import GraphCapture, Replayer
from einsmith.runtime.static_buffers import PlanOperand, StaticBuffers
from einsmith.runtime.temporaries import ArenaLayout

PlanFunction: TypeAlias = Callable[..., tuple[Any, ...]]
"""Takes the address of each input and then each parameter's value, and gives the new outputs.

It checks nothing, and may be called from any thread.
"""
_MOST_JOINED = 128
"""The launches in one call, whose arguments then fit a small stack."""


@dataclass(frozen=True)
class ArrayHooks:
    """What a plan needs of the caller's array library, on one device."""

    allocator: Callable[[Tensor], Callable[[], Any]]
    """On a GPU, memory that is dropped may be handed out again only in the stream's order."""
    address: Callable[[Any], int]
    stream: Callable[[], int] = int
    adopt: Callable[[Any], Any] | None = None
    """Makes a vendor library's own result one of the caller's arrays, which saves a copy."""
    capture: GraphCapture | None = None
    """With this, launches are replayed as CUDA graphs."""
    waits: bool = False
    """Whether each call waits for the device, and so raises for its own error flags."""


def bind_plan(
    plan: LaunchPlan,
    driver: Driver,
    hooks: ArrayHooks,
    error_flags: ErrorFlags,
    sizes: Sizes | None = None,
) -> PlanFunction:
    """On a GPU it is for the caller to run `error_flags.check()` before each call."""
    return PlanWriter(plan, driver, hooks, error_flags, sizes or {}).bind(sizes or {})


@lru_cache(maxsize=512)
def _compiled(text: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {}
    exec(compile(text, "<launch plan>", "exec"), scope)
    bind: Callable[..., Any] = scope.pop("bind")
    return bind


class PlanWriter:
    """Writes a plan's text once, and binds it to any sizes, from one thread at a time.

    In the text, `bN` is the address of buffer N, and `pN` the value of parameter N.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        driver: Driver,
        hooks: ArrayHooks,
        error_flags: ErrorFlags,
        sizes: Sizes,
    ) -> None:
        self._values: list[object] = []
        self._sized: dict[int, Callable[[Sizes], object]] = {}
        """How to make the values that depend on sizes, by their places."""
        self._joined: dict[int, list[tuple[int, int]]] = {}
        """The launchers that each joined one is made of: their places, and counts of arguments."""
        self._needs: list[object] = []
        """The executables and constants, which must live as long as the function."""
        self._plan, self._driver, self._hooks = plan, driver, hooks
        self._error_flags, self._sizes = error_flags, sizes
        self._on_host = driver.uses_host_memory
        self._is_whole = bool(plan.numbers(BufferKind.CONSTANT))  # only a model has weights
        is_worth_joining = len(plan.launches) > 1 or self._is_whole
        self._may_join = is_worth_joining and isinstance(driver, JoinsLaunches)
        self._replays = hooks.capture is not None and not self._on_host
        self._params = {param: f"p{number}" for number, param in enumerate(plan.params)}
        self._arena = ArenaLayout(plan, sizes)
        self._offsets = {key: self._name(None) for key in self._arena.keys}
        """They are the first variables."""
        self._overlaps = overlap_flags(plan)
        self._users: dict[int, list[int]] = {}
        for position, launch in enumerate(plan.launches):
            for ref in filter(None, launch.arguments):
                self._users.setdefault(ref.buffer, []).append(position)
        self._messages: list[Sequence[str]] = []
        self._launchers: dict[object, tuple[Executable, int]] = {}
        self._text = self._write()

    def bind(self, sizes: Sizes) -> PlanFunction:
        self._arena.fit(sizes)
        values = [*self._arena.offsets, *self._values[len(self._offsets) :]]
        for place, make in self._sized.items():
            values[place] = make(sizes)
        for place, parts in self._joined.items():
            assert isinstance(self._driver, JoinsLaunches)
            launches = [cast("Launch", values[part]) for part, _ in parts]
            joined = self._driver.join(launches, self._is_whole)
            values[place] = joined or partial(_in_turn, launches, [count for _, count in parts])
        run: PlanFunction = _compiled(self._text)(*values)
        vars(run).update(text=self._text, needs=self._needs)
        return run

    def _write(self) -> str:
        plan, params = self._plan, [*self._params.values()]
        inputs, outputs = plan.numbers(BufferKind.INPUT), plan.numbers(BufferKind.OUTPUT)
        before, after, inner = self._allocations(outputs), [], []
        launches = self._launches()
        if self._offsets and self._on_host:
            borrow = self._name_sized(lambda _: partial(arenas.borrow, self._arena.size))
            before.append(f"arena = {borrow}()")
            before.append("start = arena.address")
            after.append(f"{self._name(arenas.give_back)}(arena)")
        elif self._offsets:
            allocate = self._name_sized(lambda _: _byte_allocator(self._hooks, self._arena.size))
            before.append(f"arena = {allocate}()")
            before.append(f"start = {self._name(self._hooks.address)}(arena)")
        if self._messages:
            blank = ctypes.c_int32 * len(self._messages)
            error = self._name(partial(self._error_flags.error, self._messages))
            before.append(f"words = {self._name(blank)}()")
            before.append(f"flags = {self._name(ctypes.addressof)}(words)")
            after.append(f"if bytes(words) != {self._name(bytes(blank()))}: raise {error}(words)")
        if self._hooks.waits:
            after.append(f"{self._name(self._driver.synchronize)}()")
            after.append(f"{self._name(self._error_flags.check)}(False)")
        if self._replays:
            used = [number for number in (*inputs, *outputs) if number in self._users]
            addresses = [f"b{number}" for number in used] + ["start"] * bool(self._offsets)
            replayer = f"{self._name_sized(partial(self._replayer, used))}(launch)"
            inner = [*_function("launch", addresses + params, launches), f"replay = {replayer}.run"]
            launches = [f"replay({_tuple(addresses)}, {_tuple(params)})"]
        body = [*before, *launches, *after, f"return {_tuple(f'array{n}' for n in outputs)}"]
        run = _function("run", [f"b{number}" for number in inputs] + params, body)
        variables = [f"v{number}" for number in range(len(self._values))]
        return "\n".join(_function("bind", variables, [*inner, *run, "return run"]))

    def _name(self, value: object) -> str:
        self._values.append(value)
        return f"v{len(self._values) - 1}"

    def _name_sized(self, make: Callable[[Sizes], object]) -> str:
        self._sized[len(self._values)] = make
        return self._name(None)

    def _plus(self, address: str, offset: Size) -> str:
        if not isinstance(offset, int):
            return f"{address} + {self._name_sized(partial(value_of, offset))}"
        return f"{address} + {self._name(offset)}" if offset else address

    def _allocations(self, outputs: Sequence[int]) -> list[str]:
        lines, address = [], self._name(self._hooks.address)
        allocators: dict[Tensor, str] = {}
        for number in outputs:
            tensor = replace(self._plan.buffers[number].tensor, name="")
            if tensor not in allocators:
                allocators[tensor] = self._name_sized(partial(self._allocator, tensor))
            lines.append(f"array{number} = {allocators[tensor]}()")
            lines.append(f"b{number} = {address}(array{number})")
        return lines

    def _allocator(self, tensor: Tensor, sizes: Sizes) -> Callable[[], Any]:
        return self._hooks.allocator(concrete(tensor, sizes))

    def _replayer(self, used: Sequence[int], sizes: Sizes) -> Callable[..., Replayer]:
        hooks, capture = self._hooks, self._hooks.capture
        assert capture is not None
        arena = [PlanOperand(self._arena.size)] * bool(self._offsets)

        def operands() -> list[PlanOperand]:
            return [*(_operand(self._plan, number, sizes) for number in used), *arena]

        def allocate(size: int) -> tuple[int, object]:
            array = _byte_allocator(hooks, size)()
            return hooks.address(array), array

        static = StaticBuffers(operands, len(self._plan.launches), allocate, hooks.stream)
        return partial(Replayer, capture=capture, static=static)

    def _launches(self) -> list[str]:
        lines = [f"stream = {self._name(self._hooks.stream)}()"]
        releases: dict[int, list[str]] = {}
        waiting: list[tuple[int, list[str]]] = []
        for position, launch in enumerate(self._plan.launches):
            for number in {ref.buffer: None for ref in launch.arguments if ref}:
                if self._users[number][0] == position:
                    lines += self._first_use(number)
            movable = self._movable(position, launch)
            waiting.append(self._call(position, launch, tuple(movable)))
            is_short = len(waiting) < _MOST_JOINED and position not in releases
            if is_short and self._joins(position) and self._joins(position + 1):
                continue
            call, waiting = self._in_one_call(waiting, self._joins(position)), []
            lines.append(f"moved{position} = {call}" if movable else call)
            for name, number in movable.items():
                key = self._name(name)
                result = f"moved{position}[{key}]"
                lines.append(f"if {key} in moved{position}:")
                lines.append(f"    b{number} = {result}.data_ptr()")
                if self._plan.buffers[number].kind is BufferKind.OUTPUT:
                    lines.append(f"    array{number} = {self._name(self._hooks.adopt)}({result})")
            if movable:
                last = max(self._users[number][-1] for number in movable.values())
                releases.setdefault(last, []).append(f"del moved{position}")
            lines += releases.pop(position, ())
        return lines

    def _joins(self, position: int) -> bool:
        """Whether there is a launch there, and the driver's own function runs it."""
        if not self._may_join or position == len(self._plan.launches):
            return False
        artifact = self._plan.launches[position].artifact
        repeats = any(source.repeat for source, _ in artifact.kernels)
        return bool(artifact.kernels) and not artifact.calls_vendor and not repeats

    def _in_one_call(self, calls: Sequence[tuple[int, list[str]]], joins: bool) -> str:
        """Each is the place of a launcher, and its arguments."""
        launcher = f"v{calls[0][0]}"
        if joins and (len(calls) > 1 or self._is_whole):
            self._joined[len(self._values)] = [(place, len(values)) for place, values in calls]
            launcher = self._name(None)
        return f"{launcher}({', '.join(value for _, values in calls for value in values)})"

    def _first_use(self, number: int) -> list[str]:
        buffer = self._plan.buffers[number]
        if buffer.kind is BufferKind.TEMPORARY:
            return [f"b{number} = start + {self._offsets[number]}"]
        if buffer.kind in (BufferKind.CONSTANT, BufferKind.STATE):
            self._needs.append(memory := _uploaded(buffer, self._driver))
            return [f"b{number} = {self._name(memory.address)}"]
        return []

    def _movable(self, position: int, launch: PlanLaunch) -> dict[str, int]:
        """The results for which the vendor library's own memory may take a buffer's place."""
        if not launch.artifact.calls_vendor:
            return {}
        sizes, found = launch.sizes_at(self._sizes), {}
        for tensor, (number, offset) in launch.operands():
            buffer, users = self._plan.buffers[number], self._users[number]
            is_first = users[0] == position and users.count(position) == 1
            if offset != 0 or not is_first or tensor in launch.artifact.inputs:
                continue
            ours, whole = concrete(tensor, sizes), concrete(buffer.tensor, self._sizes)
            if buffer.kind is BufferKind.TEMPORARY:
                may_move = end_of(ours, {}) == end_of(whole, {})
            else:
                may_move = buffer.kind is BufferKind.OUTPUT and self._hooks.adopt is not None
                may_move &= not self._replays and _layout(ours) == _layout(whole)
            if may_move:
                found[tensor.name] = number
        return found

    def _call(
        self, position: int, launch: PlanLaunch, movable: tuple[str, ...]
    ) -> tuple[int, list[str]]:
        artifact = launch.artifact
        if flags := self._overlaps[position]:
            launch = replace(launch, sizes={**launch.sizes, **flags})
        key = id(artifact), movable, *launch.sizes.items()
        if key not in self._launchers:
            self._needs.append(executable := load(artifact, self._driver))
            make = partial(_launcher, executable, launch, movable)
            self._launchers[key] = executable, len(self._values)
            _ = self._name_sized(make) if artifact.symbols else self._name(make(self._sizes))
        executable, launcher = self._launchers[key]
        values = [
            "stream",
            self._flags(executable),
            *map(self._address, launch.arguments),
            *(f"start + {self._offsets[position, t.name]}" for t in artifact.scratch),
            *(self._params[p] if isinstance(p, Param) else self._name(p) for p in launch.params),
        ]
        return launcher, values

    def _address(self, ref: BufferRef | None) -> str:
        return "0" if ref is None else self._plus(f"b{ref.buffer}", ref.offset)

    def _flags(self, executable: Executable) -> str:
        if not self._on_host:
            return self._name(self._error_flags.address(executable))
        if not executable.can_fail:
            return "0"
        offset = FAULT_BYTES * len(self._messages)
        self._messages += executable.messages
        return self._plus("flags", offset)


def _launcher(
    executable: Executable, launch: PlanLaunch, movable: Sequence[str], sizes: Sizes
) -> Launch:
    return executable.bind(launch.sizes_at(sizes), movable=movable).launch


def _in_turn(launches: Sequence[Launch], counts: Sequence[int], *arguments: Any) -> None:
    given = iter(arguments)
    for launch, count in zip(launches, counts, strict=True):
        launch(*islice(given, count))


def _byte_allocator(hooks: ArrayHooks, size: int) -> Callable[[], Any]:
    return hooks.allocator(Tensor.dense("", DType.UINT8, (max(size, 1),)))


def _operand(plan: LaunchPlan, number: int, sizes: Sizes) -> PlanOperand:
    buffer = plan.buffers[number]
    (low, high), is_input = span(concrete(buffer.tensor, sizes)), buffer.kind is BufferKind.INPUT
    is_pinned = low < 0 or (is_input and number in plan.written)
    return PlanOperand(high - low, is_input, not is_input, is_pinned)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.strides


def _function(name: str, parameters: Iterable[str], body: Iterable[str]) -> list[str]:
    return [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item},' for item in items)})"


_CACHE_LINE = 64
_constants: weakref.WeakKeyDictionary[PlanBuffer, dict[int, Memory]] = weakref.WeakKeyDictionary()
_constants_lock = Lock()


def _uploaded(constant: PlanBuffer, driver: Driver) -> Memory:
    """One copy on each device, however many functions read it."""
    with _constants_lock:
        copies = _constants.setdefault(constant, {})
        if id(driver) not in copies:
            data = np.frombuffer(constant.data, np.uint8)
            is_usable = constant.kind is BufferKind.CONSTANT and data.ctypes.data % _CACHE_LINE == 0
            if is_usable and driver.uses_host_memory:
                copies[id(driver)] = HostMemory(data.size, data)
            else:
                copies[id(driver)] = driver.allocate(max(data.size, 1))
                copies[id(driver)].write(data)
        return copies[id(driver)]


def reset_state(state: PlanBuffer) -> None:
    """Gives each device's copy its first values again. No call may be running."""
    with _constants_lock:
        for memory in _constants.get(state, {}).values():
            memory.write(np.frombuffer(state.data, np.uint8))
