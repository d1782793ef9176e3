"""How the launcher in C declares, loads and starts the kernels of each kind of device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from einsmith.backends.cuda.signature import SCRATCH_POINTERS
from einsmith.codegen.arguments import scalar_type
from einsmith.codegen.source import Argument, Descriptor
from einsmith.export.spelling import Spelling, comment, element_type, string
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Param, Sym, Tensor


class Launches:
    device: str
    """The stem of its header in `runtime/`."""
    shared: tuple[str, ...] = ()
    """The headers that this one includes."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._kernels = spelling.package.artifact.kernels
        self._addresses = {
            tensor.name: f"workspace + size->es_starts[{slot}]"
            for slot, tensors in enumerate(spelling.package.artifact.slots)
            for tensor in tensors
        }
        for tensor in spelling.tensors:
            self._addresses[tensor.name] = f"arguments->{spelling.field(tensor.name)}.data"

    def declarations(self) -> Iterator[str]:
        raise NotImplementedError

    def opening(self) -> str:
        raise NotImplementedError

    def statements(self) -> Iterator[str]:
        for position, (source, _) in enumerate(self._kernels):
            yield comment(source.name)
            yield f"if ({self._spelling.size(source.blocks)} > 0) {{"
            yield from (f"  {line}" for line in self._launch(position))
            yield "}"

    def _launch(self, position: int) -> Iterator[str]:
        raise NotImplementedError

    def _value(self, argument: Argument, position: int) -> str:
        match argument:
            case Tensor(name) | Descriptor(Tensor(name)):
                return self._addresses[name]
            case Sym():
                return self._spelling.size(argument)
            case Param(name, dtype):
                return f"{'!!' * (dtype is BOOL)}arguments->{self._spelling.field(name)}"
        return f"device->faults + {position}"


class CpuLaunches(Launches):
    device = "cpu"

    def declarations(self) -> Iterator[str]:
        needed = dict.fromkeys(f for _, binary in self._kernels for f in binary.facts["features"])
        listed = ", ".join([*map(string, needed), "NULL"])
        yield f"static const char *const es_features[] = {{{listed}}};"
        for position, (source, _) in enumerate(self._kernels):
            kinds = [
                element_type(each.dtype) if isinstance(each, Sym | Param) else "const void *"
                for each in source.arguments
            ]
            yield f"int {self._spelling.kernel_symbol(position)}({', '.join([*kinds, 'int'])});"

    def opening(self) -> str:
        return "es_open_cpu(&(*handle)->device, setting, es_features, ES_KERNELS)"

    def _launch(self, position: int) -> Iterator[str]:
        source, _ = self._kernels[position]
        yield f"int failed = {self._spelling.kernel_symbol(position)}("
        yield from (f"    {self._value(argument, position)}," for argument in source.arguments)
        yield "    device->threads);"
        yield 'ES_REQUIRE(!failed, ES_ERROR_MEMORY, "out of memory");'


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

    def _scalar(self, argument: Sym | Param, position: int) -> str:
        return f"&({element_type(scalar_type(argument))}){{{self._value(argument, position)}}}"


class OpenClLaunches(_GpuLaunches):
    device = "opencl"

    def _launch(self, position: int) -> Iterator[str]:
        source, _ = self._kernels[position]
        yield "const es_parameter parameters[] = {"
        for argument in source.arguments:
            if isinstance(argument, Sym | Param):
                yield f"  {{{self._scalar(argument, position)}, {scalar_type(argument).itemsize}}},"
            elif isinstance(argument, Tensor):
                yield f"  {{{self._value(argument, position)}, 0}},"
            else:
                yield f"  {{(int32_t *)device->words + {position}, 0}},"
        yield "};"
        blocks, count = self._spelling.size(source.blocks), len(source.arguments)
        yield f"ES_TRY(es_launch(device, {position}, {blocks}, parameters, {count}, stream));"


class CudaLaunches(_GpuLaunches):
    device = "cuda"

    def _architecture(self) -> list[str]:
        return [str(int(self._spelling.package.artifact.target.removeprefix("cuda:sm_")))]

    def _launch(self, position: int) -> Iterator[str]:
        source, binary = self._kernels[position]
        size, maps = self._spelling.size, enumerate(binary.facts["maps"])
        parameters, is_triton = [], source.language == "triton"
        for argument in source.arguments:
            value = self._value(argument, position)
            if isinstance(argument, Descriptor):
                number, facts = next(maps)
                yield from self._describe(f"map_{number}", value, argument, facts)
                shape = [f"&(int32_t){{{size(extent)}}}" for extent in argument.shape]
                strides = [f"&(int64_t){{{size(stride)}}}" for stride in argument.strides]
                parameters += [
                    f"&map_{number}",
                    *[", ".join(shape), ", ".join(strides)] * is_triton,
                ]
            elif isinstance(argument, Sym | Param):
                parameters.append(self._scalar(argument, position))
            else:
                parameters.append(f"&(const void *){{{value}}}")
        parameters += [", ".join(["&(void *){NULL}"] * SCRATCH_POINTERS)] * is_triton
        yield from ["void *parameters[] = {", *(f"  {each}," for each in parameters), "};"]
        yield f"ES_TRY(es_launch(device, {position}, {size(source.blocks)}, parameters, stream));"

    def _describe(
        self, name: str, address: str, descriptor: Descriptor, facts: Mapping[str, Any]
    ) -> Iterator[str]:
        kind = f"{facts['element_type']}, {descriptor.tensor.dtype.itemsize}, {facts['swizzle']}"
        layout = map(self._spelling.sizes, (descriptor.shape, descriptor.strides, facts["box"]))
        yield f"es_map {name};"
        yield f"ES_TRY(es_describe(device, &{name}, {address}, {kind}, {len(descriptor.block)},"
        yield f"    {', '.join(layout)}));"


class RocmLaunches(CudaLaunches):
    device = "rocm"

    def _architecture(self) -> list[str]:
        return [string(self._spelling.package.artifact.target.removeprefix("rocm:"))]


LAUNCHES = {each.device: each for each in (CpuLaunches, CudaLaunches, RocmLaunches, OpenClLaunches)}
"""The targets that have a launcher in C."""


def byte_list(code: bytes) -> str:
    """A binary as the inside of a C array."""
    rows = (code[start : start + 24] for start in range(0, len(code), 24))
    return "".join(f"{','.join(map(str, row))},\n" for row in rows)
