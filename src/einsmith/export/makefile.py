"""An export's Makefile. Every name in it is a checked or generated identifier."""

from __future__ import annotations

from einsmith.backends.cpu.build import compiler_flags, family_of, suits_own_threads
from einsmith.devices.device import Device
from einsmith.export.spelling import Spelling

_THREADS = """\
# Set OPENMP to nothing for one thread. gcc uses its OpenMP runtime, and clang runtime/threads.c.
OPENMP = -fopenmp
ifeq ($(and $(OPENMP),$(IS_CLANG)),)
  THREADS = $(OPENMP)
  LOOPS = $(OPENMP)
  LIBS = $(OPENMP) -lm
else
  THREADS = -DES_OWN_THREADS -Des_share=$(NAME)_share -Des_dismiss=$(NAME)_dismiss
  LOOPS = $(THREADS) -Xclang -fopenmp -include runtime/team.h
  LIBS = $(if $(filter linux,$(SYSTEM)),-pthread) -lm
  OBJECTS += runtime/threads.o
endif
"""
_POOL = """\
# A model's kernels run on runtime/threads.c's threads with any compiler.
ifneq ($(OPENMP),)
  THREADS += -DES_POOL -Des_in_pool=$(NAME)_in_pool -Des_close_pool=$(NAME)_close_pool
  THREADS += -Des_share=$(NAME)_share -Des_dismiss=$(NAME)_dismiss
  OBJECTS := $(filter-out runtime/threads.o,$(OBJECTS)) runtime/model_threads.o
endif
"""


def makefile(spelling: Spelling, device: Device, included: list[str]) -> str:
    """`included` are the files that the launcher's C includes."""
    name = spelling.name
    objects, rules = [f"{name}.o"], []
    if device.is_gpu:
        family, settings = "", "LIBS = $(LOADER) -lm\n"
    else:
        family, plain, zig = family_of(device), compiler_flags(device), compiler_flags(device, True)
        common = [flag for flag in plain if flag in zig]
        machine = (" ".join(f for f in flags if f not in common) for flags in (zig, plain))
        settings = (
            f"MACHINE = $(if $(IS_ZIG),{','.join(machine)})\n"
            f"KERNEL_FLAGS = {' '.join(common)} $(MACHINE) -w -Wno-psabi\n\n{_THREADS}"
        )
        rules.append(_rule("runtime/threads", "$(THREADS) -w"))
        if spelling.package.is_model:
            settings += _POOL
            rules.append(_rule("runtime/model_threads", "$(THREADS) -w"))
        for position, (source, _) in enumerate(spelling.package.kernels):
            stem, symbol = spelling.kernel_stem(position), spelling.kernel_symbol(position)
            loops = "$(LOOPS)" if suits_own_threads(source) else "$(filter $(OPENMP),$(THREADS))"
            objects.append(f"{stem}.o")
            flags = f"$(KERNEL_FLAGS) {loops} -D{source.name}={symbol}"
            sources = f"{stem}.team.c {stem}.c" if spelling.package.is_model else None
            rules.append(_rule(stem, flags, sources))
    return f"""\
# Builds lib{name}.a, a shared library and the example. Link the static library with $(LIBS).
# For another operating system, run `make clean`, and then `make SYSTEM=windows` (or linux, android
# or macos).

NAME = {name}
FAMILY = {family}
include runtime/toolchain.mk

CFLAGS ?= -O2 -Wall
OBJECTS = {" ".join(objects)}
{settings}
all: lib{name}.a $(SHARED) $(EXAMPLE)

lib{name}.a: $(OBJECTS)
\trm -f $@
\t$(AR) rcs $@ $(OBJECTS)

$(SHARED): $(OBJECTS)
\t$(CC) $(CFLAGS) $(LDFLAGS) -shared $(OBJECTS) -o $@ $(LIBS)

$(EXAMPLE): example.c {name}.h lib{name}.a
\t$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) example.c lib{name}.a -o $@ $(LIBS)

{name}.o: {name}.c {name}.h {" ".join(included)}
\t$(CC) $(CPPFLAGS) $(CFLAGS) $(THREADS) -fPIC -c $< -o $@

{"".join(rules)}clean:
\trm -f $(OBJECTS) runtime/*.o lib{name}.a lib{name}.so lib{name}.dylib example
\trm -f {name}.dll {name}.lib {name}.pdb example.exe example.pdb

.PHONY: all clean
.SUFFIXES:
"""


def _rule(stem: str, flags: str, sources: str | None = None) -> str:
    return f"{stem}.o: {sources or f'{stem}.c'}\n\t$(CC) $(CFLAGS) {flags} -fPIC -c $< -o $@\n\n"
