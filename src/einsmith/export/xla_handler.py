"""A package's launcher as a handler of XLA's foreign function interface, in this process."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence

from einsmith.backends.cpu.build import build_library, word_field
from einsmith.backends.cpu.detect import host_device
from einsmith.backends.cpu.loaded import load
from einsmith.backends.driver import Binary
from einsmith.backends.loading import open_library
from einsmith.devices.device import Device
from einsmith.errors import ShapeError, TargetError
from einsmith.export.folder import library_files
from einsmith.export.launches import parameter_type
from einsmith.export.package import Package
from einsmith.export.spelling import Spelling
from einsmith.export.templates import template
from einsmith.runtime.codec import key_of
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.executable import Executable
from einsmith.store.store import default_store

_CAPTURABLE = "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE"


def attribute_name(position: int) -> str:
    """For the scalars that set no extent, in order. XLA sorts attributes by name."""
    return f"scalar_{position:05}"


class XlaHandler:
    """XLA cannot forget a handler, so its library is never unloaded."""

    def __init__(
        self, package: Package, device: Device, results: Sequence[str], headers: str, version: str
    ) -> None:
        """`results` orders the written tensors. `headers` is the folder of XLA's, of `version`."""
        if any(artifact.calls_vendor for artifact in package.plan.artifacts):
            raise TargetError(
                "for these arguments the op calls a vendor's library, which XLA cannot launch;"
                " use an op made without providers="
            )
        spelling, host = Spelling(package), host_device()
        files = {**library_files(spelling, device), "handler.c": _source(spelling, results)}
        codes = [binary.code for _, binary in package.kernels]
        key = key_of(files, version, repr(host))
        self.name = f"einsmith_{key}"
        """It is the same in every process, as XLA's persistent cache needs."""
        self._library, _ = open_library(_built(key, files, host, headers), key)
        self.function = self._library.es_handler
        if not package.is_gpu:
            self._entries = [*map(load, codes)]
            table = (ctypes.c_int64 * len(codes)).in_dll(self._library, "es_entries")
            table[:] = [int(entry[0]) for entry in self._entries]
            ctypes.c_int.in_dll(self._library, "es_threads").value = device.units

    def report_to(self, flags: ErrorFlags, executable: Executable) -> None:
        """Lets `flags` and `es.synchronize` see the bad indices that a GPU's kernels meet."""
        self._owners = flags, executable
        ctypes.c_void_p.in_dll(self._library, "es_flags").value = flags.address(executable)

    def workspace_bytes(self, shapes: Sequence[Sequence[int]]) -> int:
        dims = [size for shape in shapes for size in shape]
        measure, explain = self._library.es_workspace_bytes, self._library.op_last_error
        measure.restype, explain.restype = ctypes.c_int64, ctypes.c_char_p
        if (size := int(measure((ctypes.c_int64 * (len(dims) + 1))(*dims)))) < 0:
            raise ShapeError(explain().decode(errors="replace"))
        return size


def _built(key: str, files: Mapping[str, str], host: Device, headers: str) -> bytes:
    if (binary := default_store().binary(key)) is None:
        binary = Binary(build_library(files, "handler.c", host, headers), {})
        default_store().put_binary(key, binary)
    return binary.code


def _source(spelling: Spelling, results: Sequence[str]) -> str:
    package = spelling.package
    ranks = {tensor.name: len(tensor.shape) for tensor in package.signature.inputs}
    operands = []
    for at, (name, rank) in enumerate(ranks.items()):
        field = f"arguments->{spelling.field(name)}"
        operands += [f"{field}.data = operands[{at}]->data;"]
        operands += [f"{field}.shape[{dim}] = operands[{at}]->dims[{dim}];" for dim in range(rank)]
    others = [
        f"arguments->{spelling.field(name)}.data = results[{at}]->data;"
        for at, name in enumerate(results)
    ]
    others += [
        f"arguments->{spelling.field(name)} = *(const {kind} *)scalars[{at}]->value;"
        for at, (name, kind) in enumerate(spelling.scalars.items())
    ]
    return template(
        "xla_ffi.c",
        kernels="" if package.is_gpu else "\n".join(_kernels(spelling)),
        operands="\n".join(f"  {line}" for line in operands),
        others="\n".join(f"  {line}" for line in others),
        ranks=", ".join(map(str, [*ranks.values(), 0])),
        # A replayed graph would not read the error flags.
        traits=_CAPTURABLE if package.is_gpu and not package.can_fail else "0",
    )


def _kernels(spelling: Spelling) -> Iterator[str]:
    for position, (source, _) in enumerate(spelling.package.kernels):
        numbered = list(enumerate(source.arguments))
        parameters = "".join(f"{parameter_type(each)} a{at}, " for at, each in numbered)
        words = "".join(f"{{.{word_field(each)} = a{at}}}, " for at, each in numbered)
        yield f"int {spelling.kernel_symbol(position)}({parameters}int threads) {{"
        yield f"  return es_entries[{position}]((const es_word[]){{{words}{{0}}}}, threads);"
        yield "}"
