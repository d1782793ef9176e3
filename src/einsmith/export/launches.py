"""How the launcher in C declares, loads and starts the kernels of each kind of device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from einsmith.backends.cpu.build import entry_text, glue_text, teams_text, word_field
from einsmith.backends.cuda.signature import SCRATCH_POINTERS
from einsmith.codegen.arguments import scalar_type
from einsmith.codegen.source import SETTLED, Argument, Descriptor, Settled, Source
from einsmith.export import constants
from einsmith.export.spelling import Spelling, comment, element_type, literal, string
from einsmith.export.templates import template
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Param, Size, Sym, Tensor
from einsmith.runtime.early_loads import overlap_flags
from einsmith.runtime.launch_plan import BufferKind, PlanLaunch


@dataclass(frozen=True)
class _KernelValues:
    """What one launch of an artifact passes to its kernels, in C."""

    spelling: Spelling
    launch: PlanLaunch
    addresses: Mapping[str, str]
    is_settled: bool

    def size(self, size: Size) -> str:
        return self.spelling.size(self.launch.in_plan(size))

    def sizes(self, sizes: Iterable[Size]) -> str:
        return self.spelling.sizes(map(self.launch.in_plan, sizes))

    def value(self, argument: Argument, position: int) -> str:
        match argument:
            case Tensor(name) | Descriptor(Tensor(name)):
                return self.addresses[name]
            case Sym():
                is_step = any(
                    s.repeat and s.repeat.step is argument for s, _ in self.launch.artifact.kernels
                )
                return "es_step" if is_step else self.size(argument)
            case Param(_, dtype):
                given = self.launch.params[self.launch.artifact.params.index(argument)]
                text = self.spelling.size(given) if isinstance(given, Param) else literal(given)
                return "!!" * (dtype is BOOL) + text
        return f"device->flags + {position}"

    def scalar(self, argument: Sym | Param, position: int) -> str:
        """Its address, in the type that a GPU takes it in."""
        return f"&({element_type(scalar_type(argument))}){{{self.value(argument, position)}}}"


class Launches:
    device: str
    """The stem of its header in `runtime/`."""
    shared: tuple[str, ...] = ()
    """The headers that this one includes."""

    @property
    def replays(self) -> bool:
        """Whether its launches become a CUDA graph."""
        return self.device == "cuda" and self._spelling.package.is_model

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._kernels = spelling.package.kernels
        plan = spelling.plan
        self._addresses: dict[object, str] = {
            key: f"workspace + size->es_starts[{number}]"
            for number, key in enumerate(spelling.temporaries)
        }
        self._addresses.update(constants.addresses(spelling).items())
        for number in plan.numbers(BufferKind.INPUT, BufferKind.OUTPUT):
            field = spelling.field(plan.buffers[number].tensor.name)
            self._addresses[number] = f"arguments->{field}.data"

    def declarations(self) -> Iterator[str]:
        raise NotImplementedError

    def opening(self) -> str:
        raise NotImplementedError

    def files(self) -> dict[str, str]:
        """Any more that it needs, by their paths."""
        return {}

    def statements(self) -> Iterator[list[str]]:
        """Those of each launch."""
        plan, positions = self._spelling.plan, self._spelling.package.positions
        for number, (launch, flags) in enumerate(
            zip(plan.launches, overlap_flags(plan), strict=True)
        ):
            tensors = self._tensors(number, launch)
            values = _KernelValues(self._spelling, launch, tensors, SETTLED in flags)
            sources = (source for source, _ in launch.artifact.kernels)
            kernels, found = enumerate(sources, positions[id(launch.artifact)]), []
            for repeat, run in groupby(kernels, lambda kernel: kernel[1].repeat):
                lines = [line for at, source in run for line in self._guarded(at, source, values)]
                if repeat:
                    count = values.size(repeat.count)
                    found.append(f"for (int64_t es_step = 0; es_step < {count}; es_step++) {{")
                found += [*(f"  {line}" for line in lines), "}"] if repeat else lines
            yield found

    def _guarded(self, position: int, source: Source, values: _KernelValues) -> Iterator[str]:
        yield comment(source.name)
        yield f"if ({values.size(source.blocks)} > 0) {{"
        yield from (f"  {line}" for line in self._launch(position, values))
        yield "}"

    def _launch(self, position: int, values: _KernelValues) -> Iterator[str]:
        raise NotImplementedError

    def _tensors(self, number: int, launch: PlanLaunch) -> dict[str, str]:
        found = {t.name: self._addresses[number, t.name] for t in launch.artifact.scratch}
        for tensor, (buffer, offset) in launch.operands():
            address = self._addresses[buffer]
            moved = f"(const char *)({address}) + {self._spelling.size(offset)}"
            found[tensor.name] = address if offset == 0 else moved
        return found


def parameter_type(argument: Argument) -> str:
    """In a CPU kernel's C."""
    return element_type(argument.dtype) if isinstance(argument, Sym | Param) else "const void *"


class CpuLaunches(Launches):
    device = "cpu"

    def _features(self) -> Iterator[str]:
        needed = dict.fromkeys(f for _, binary in self._kernels for f in binary.facts["features"])
        listed = ", ".join([*map(string, needed), "NULL"])
        yield f"static const char *const es_features[] = {{{listed}}};"

    def declarations(self) -> Iterator[str]:
        yield from self._features()
        for position, (source, _) in enumerate(self._kernels):
            kinds = map(parameter_type, source.arguments)
            yield f"int {self._spelling.kernel_symbol(position)}({', '.join([*kinds, 'int'])});"

    def opening(self) -> str:
        return "es_open_cpu(&(*handle)->device, setting, es_features, ES_KERNELS)"

    def _launch(self, position: int, values: _KernelValues) -> Iterator[str]:
        source, _ = self._kernels[position]
        yield f"int failed = {self._spelling.kernel_symbol(position)}("
        yield from (f"    {values.value(argument, position)}," for argument in source.arguments)
        yield "    device->threads);"
        yield 'ES_REQUIRE(!failed, ES_ERROR_MEMORY, "out of memory");'


class CpuTeamLaunches(CpuLaunches):
    """A model's kernels are listed, and one team of threads then runs them all, as in Python."""

    shared = ("queue.h",)

    def declarations(self) -> Iterator[str]:
        yield from self._features()
        yield '#include "runtime/queue.h"'
        for symbol in map(self._spelling.kernel_symbol, range(len(self._kernels))):
            yield f"int {symbol}_entry(const es_word *, int);"
            yield f"extern const es_shared *const {symbol}_shared;"

    def statements(self) -> Iterator[list[str]]:
        yield from super().statements()
        yield ["ES_TRY(es_flush(device));"]

    def files(self) -> dict[str, str]:
        files = "calls.h", "board.h", "together.c", "pool.c"
        found = {f"runtime/{file}": glue_text(file) for file in files}
        found["runtime/model_threads.c"] = template("model_threads.c")
        for position, (source, _) in enumerate(self._kernels):
            stem, symbol = (
                self._spelling.kernel_stem(position),
                self._spelling.kernel_symbol(position),
            )
            teams = teams_text(source, '#include "../runtime/{}"\n'.format)
            found[f"{stem}.team.c"] = template(
                "team.c",
                kernel=stem.removeprefix("kernels/"),
                symbol=symbol,
                entry=entry_text(source, f"{symbol}_entry"),
                shares=str(int(bool(teams))),
                teams=teams,
            )
        return found

    def _launch(self, position: int, values: _KernelValues) -> Iterator[str]:
        (source, _), symbol = self._kernels[position], self._spelling.kernel_symbol(position)
        yield "const es_word words[] = {"
        for argument in source.arguments:
            field = word_field(argument)
            cast = "(void *)" * (field == "address")
            yield f"  {{.{field} = {cast}({values.value(argument, position)})}},"
        yield f"  {{.address = (void *){symbol}_shared}}}};"
        yield f"ES_TRY(es_enqueue(device, {symbol}_entry, words, {len(source.arguments) + 1}));"


class _GpuLaunches(Launches):
    shared = ("gpu.h",)

    def declarations(self) -> Iterator[str]:
        entries = []
        for position, (source, binary) in enumerate(self._kernels):
            facts, image = binary.facts, f"es_image_{position}"
            yield f"static const _Alignas(16) unsigned char {image}[] = {{"
            yield f'#include "{self._spelling.kernel_stem(position)}.inc"'
            yield "0};"
            needs = ", ".join(str(int(facts.get(n, 0))) for n in ("threads", "shared", "overlaps"))
            entries.append(f"  {{{image}, {string(facts.get('entry', source.name))}, {needs}}},")
        yield from ["static const es_kernel es_table[] = {", *(entries or ["  {0}"]), "};"]

    def opening(self) -> str:
        given = ["&(*handle)->device", "setting", *self._architecture(), "es_table", "ES_KERNELS"]
        return f"es_open_gpu({', '.join(given)})"

    def _architecture(self) -> list[str]:
        """The arguments by which the launcher tells whether a GPU can run the kernels."""
        return []


class OpenClLaunches(_GpuLaunches):
    device = "opencl"

    def _launch(self, position: int, values: _KernelValues) -> Iterator[str]:
        source, _ = self._kernels[position]
        yield "const es_parameter parameters[] = {"
        for argument in source.arguments:
            if isinstance(argument, Sym | Param):
                size = scalar_type(argument).itemsize
                yield f"  {{{values.scalar(argument, position)}, {size}}},"
            elif isinstance(argument, Tensor):
                yield f"  {{{values.value(argument, position)}, 0}},"
            else:
                yield f"  {{(int32_t *)device->words + {position}, 0}},"
        yield "};"
        blocks, count = values.size(source.blocks), len(source.arguments)
        yield f"ES_TRY(es_launch(device, {position}, {blocks}, parameters, {count}, stream));"


class CudaLaunches(_GpuLaunches):
    device = "cuda"

    def _architecture(self) -> list[str]:
        return [str(int(self._spelling.package.target.removeprefix("cuda:sm_")))]

    def _launch(self, position: int, values: _KernelValues) -> Iterator[str]:
        source, binary = self._kernels[position]
        size, maps = values.size, enumerate(binary.facts["maps"])
        parameters, is_triton = [], source.language == "triton"
        for argument in source.arguments:
            value = values.value(argument, position)
            if isinstance(argument, Descriptor):
                number, facts = next(maps)
                yield from self._describe(f"map_{number}", value, argument, facts, values)
                shape = [f"&(int32_t){{{size(extent)}}}" for extent in argument.shape]
                strides = [f"&(int64_t){{{size(stride)}}}" for stride in argument.strides]
                parameters += [
                    f"&map_{number}",
                    *[", ".join(shape), ", ".join(strides)] * is_triton,
                ]
            elif isinstance(argument, Sym | Param):
                parameters.append(values.scalar(argument, position))
            elif isinstance(argument, Settled):
                parameters.append(f"&(int32_t){{{int(values.is_settled)}}}")
            else:
                parameters.append(f"&(const void *){{{value}}}")
        parameters += [", ".join(["&(void *){NULL}"] * SCRATCH_POINTERS)] * is_triton
        yield from ["void *parameters[] = {", *(f"  {each}," for each in parameters), "};"]
        yield f"ES_TRY(es_launch(device, {position}, {size(source.blocks)}, parameters, stream));"

    def _describe(
        self,
        name: str,
        address: str,
        descriptor: Descriptor,
        facts: Mapping[str, Any],
        values: _KernelValues,
    ) -> Iterator[str]:
        kind = f"{facts['element_type']}, {descriptor.tensor.dtype.itemsize}, {facts['swizzle']}"
        steps = descriptor.steps or [1] * len(descriptor.block)
        layout = map(values.sizes, (descriptor.shape, descriptor.strides, facts["box"], steps))
        yield f"es_map {name};"
        yield f"ES_TRY(es_describe(device, &{name}, {address}, {kind}, {len(descriptor.block)},"
        yield f"    {', '.join(layout)}));"


class RocmLaunches(CudaLaunches):
    device = "rocm"

    def _architecture(self) -> list[str]:
        return [string(self._spelling.package.target.removeprefix("rocm:"))]


LAUNCHES = {each.device: each for each in (CpuLaunches, CudaLaunches, RocmLaunches, OpenClLaunches)}
"""The targets that have a launcher in C."""


def launches_for(spelling: Spelling, target: str) -> Launches:
    kind = CpuTeamLaunches if target == "cpu" and spelling.package.is_model else LAUNCHES[target]
    return kind(spelling)


def byte_list(code: bytes) -> str:
    """A binary as the inside of a C array."""
    rows = (code[start : start + 24] for start in range(0, len(code), 24))
    return "".join(f"{','.join(map(str, row))},\n" for row in rows)
