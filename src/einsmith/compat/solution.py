"""The folder of `antares compile`: an export, and a program that prints its digests."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from string import Template

from einsmith.compat.backends import AntaresBackend, absence
from einsmith.compat.compute import Compute, byte_count
from einsmith.compat.digests import period_of, reading_of
from einsmith.errors import Error, TargetError
from einsmith.export.launches import LAUNCHES
from einsmith.export.package import read_package
from einsmith.export.spelling import Spelling
from einsmith.ir.expr import Tensor
from einsmith.ir.walk import hint

_MARK = "Written by `antares compile`."
_BYTES_IN_A_LINE = 22
_MAKEFILE = f"""\
# {_MARK} `make run` builds and runs main.c; `make all` builds the libraries.

.DEFAULT_GOAL = {{goal}}

run: main
\t./main

include Makefile

main: main.c op.h libop.a
\t$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) main.c libop.a -o $@ $(LIBS)

.PHONY: run
"""


def write_solution(
    folder: Path, compute: Compute, backend: AntaresBackend, config: str | None
) -> None:
    if backend.kind not in LAUNCHES:
        raise TargetError(f"{backend.name} has no launcher in C: `antares save` gives its source")
    is_foreign = backend.kind == "cpu" and absence(backend) is not None
    setting = (backend.threads or 0) if backend.kind == "cpu" else backend.index
    try:
        for path in (folder / "GNUmakefile", folder / "main.c"):
            if path.exists() and _MARK.encode() not in path.read_bytes():
                raise Error(f"compile would replace {path}; move it away, or choose another folder")
        compute.op(backend.or_stand_in(), config).export(folder, compute.inputs)
        (folder / "main.c").write_text(_main(compute, Spelling(read_package(folder)), setting))
        (folder / "GNUmakefile").write_text(_MAKEFILE.format(goal="main" if is_foreign else "run"))
    except OSError as error:
        raise Error(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _main(compute: Compute, spelling: Spelling, setting: int) -> str:
    """`setting` is the GPU's index, or the CPU's threads."""
    places = compute.places
    fills = (line for t in spelling.tensors for line in _fill(spelling, t, places.get(t.name)))
    digests = (
        f'printf("\\"K/{at}\\": %.17g, ", digest(arguments.{spelling.field(tensor.name)}.data,'
        f" {byte_count(tensor)}, {reading_of(tensor.dtype).upper()}));"
        for at, tensor in enumerate(compute.program.outputs)
    )
    return Template(Path(__file__).with_name("main.c").read_text()).substitute(
        mark=_MARK, setting=setting, fills="\n  ".join(fills), digests="\n  ".join(digests)
    )


def _fill(spelling: Spelling, tensor: Tensor, place: int | None) -> Iterator[str]:
    field = f"arguments.{spelling.field(tensor.name)}"
    for dim, size in enumerate(tensor.shape):
        yield f"{field}.shape[{dim}] = {hint(size)};"
    period, unit = period_of(tensor.dtype, place)
    yield f"{field}.data = filled({byte_count(tensor)}, {unit}, {len(period)},"
    for start in range(0, len(period), _BYTES_IN_A_LINE):
        stop = start + _BYTES_IN_A_LINE
        text = "".join(f"\\x{byte:02x}" for byte in period[start:stop])
        yield f'    "{text}"' + (");" if stop >= len(period) else "")
