"""How the launcher in C declares, loads and starts the kernels of each kind of device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from einsmith.export.spelling import Spelling, comment, element_type, string
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Param, Sym, Tensor
from einsmith.targets.cuda.signature import SCRATCH_POINTERS, scalar_type
from einsmith.targets.source import Argument, Descriptor


class _Launches:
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


class CpuLaunches(_Launches):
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


class CudaLaunches(_Launches):
    device = "cuda"

    def declarations(self) -> Iterator[str]:
        entries = []
        for position, (_, binary) in enumerate(self._kernels):
            facts, image = binary.facts, f"es_image_{position}"
            yield f"static const _Alignas(16) unsigned char {image}[] = {{"
            yield f'#include "{self._spelling.kernel_stem(position)}.inc"'
            yield "};"
            limits = f"{facts['threads']}, {facts['shared']}, {int(facts['overlaps'])}"
            entries.append(f"  {{{image}, {string(facts['entry'])}, {limits}}},")
        yield from ["static const es_kernel es_table[] = {", *(entries or ["  {0}"]), "};"]

    def opening(self) -> str:
        capability = int(self._spelling.package.artifact.target.removeprefix("cuda:sm_"))
        return f"es_open_gpu(&(*handle)->device, setting, {capability}, es_table, ES_KERNELS)"

    def _launch(self, position: int) -> Iterator[str]:
        source, binary = self._kernels[position]
        size, maps = self._spelling.size, enumerate(binary.facts["maps"])
        parameters = []
        for argument in source.arguments:
            value = self._value(argument, position)
            if isinstance(argument, Descriptor):
                number, facts = next(maps)
                yield from self._describe(f"map_{number}", value, argument, facts)
                shape = [f"&(int32_t){{{size(extent)}}}" for extent in argument.shape]
                strides = [f"&(int64_t){{{size(stride)}}}" for stride in argument.strides]
                parameters += [f"&map_{number}", ", ".join(shape), ", ".join(strides)]
            elif isinstance(argument, Sym | Param):
                parameters.append(f"&({element_type(scalar_type(argument))}){{{value}}}")
            else:
                parameters.append(f"&(const void *){{{value}}}")
        parameters.append(", ".join(["&(void *){NULL}"] * SCRATCH_POINTERS))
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


def byte_list(code: bytes) -> str:
    """A binary as the inside of a C array."""
    rows = (code[start : start + 24] for start in range(0, len(code), 24))
    return "".join(f"{','.join(map(str, row))},\n" for row in rows)
