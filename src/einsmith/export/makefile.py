"""An export's Makefile. Every name in it is a checked or generated identifier."""

from __future__ import annotations

from einsmith.devices.device import Device
from einsmith.export.spelling import Spelling
from einsmith.targets.cpu.build import compiler_flags


def makefile(spelling: Spelling, device: Device) -> str:
    name, kernels = spelling.name, spelling.package.artifact.kernels
    objects, rules = [f"{name}.o"], []
    if device.is_gpu:
        settings, libraries, threads = "", "-ldl -lm", ""
        parts = " ".join(f"{spelling.kernel_stem(n)}.inc" for n in range(len(kernels)))
        parts += " runtime/cuda.h"
    else:
        settings = (
            "# Set OPENMP to nothing for one thread and no OpenMP runtime.\nOPENMP = -fopenmp\n"
            f"KERNEL_FLAGS = {' '.join(compiler_flags(device))} -w\n"
        )
        libraries, threads, parts = "$(OPENMP) -lm", " $(OPENMP)", "runtime/cpu.h"
        for position, (source, _) in enumerate(kernels):
            stem, symbol = spelling.kernel_stem(position), spelling.kernel_symbol(position)
            objects.append(f"{stem}.o")
            flags = f"$(KERNEL_FLAGS) $(OPENMP) -fPIC -D{source.name}={symbol}"
            rules.append(f"{stem}.o: {stem}.c\n\t$(CC) $(CFLAGS) {flags} -c $< -o $@\n\n")
    return f"""\
# Builds lib{name}.a, lib{name}.so and the example. Link the static library with $(LIBS).

CFLAGS ?= -O2 -Wall
{settings}LIBS = {libraries}
OBJECTS = {" ".join(objects)}

all: lib{name}.a lib{name}.so example

lib{name}.a: $(OBJECTS)
\trm -f $@
\t$(AR) rcs $@ $(OBJECTS)

lib{name}.so: $(OBJECTS)
\t$(CC) $(CFLAGS) $(LDFLAGS) -shared $(OBJECTS) -o $@ $(LIBS)

example: example.c {name}.h lib{name}.a
\t$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) example.c lib{name}.a -o $@ $(LIBS)

{name}.o: {name}.c {name}.h runtime/guards.h runtime/sizes.h {parts}
\t$(CC) $(CPPFLAGS) $(CFLAGS){threads} -fPIC -c $< -o $@

{"".join(rules)}clean:
\trm -f $(OBJECTS) lib{name}.a lib{name}.so example

.PHONY: all clean
.SUFFIXES:
"""
