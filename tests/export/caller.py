"""Builds an export with make, and calls it from a C program that reads and writes files."""

import ctypes
import os
import shutil
import subprocess
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest

import einsmith as es
from einsmith.export.package import read_package

MAIN = """\
#include <stdio.h>
#include <stdlib.h>
#include "{name}.h"

static {name}_handle *handle;

static void *fetch(const char *path, size_t bytes) {{
  void *host = malloc(bytes + 1), *data;
  FILE *file = fopen(path, "rb");
  if (fread(host, 1, bytes, file) != bytes) abort();
  if ({name}_allocate(handle, bytes + 16, &data)) abort();
  if ({name}_upload(handle, data, host, bytes)) abort();
  fclose(file);
  return data;
}}

static void save(const char *path, const void *data, size_t bytes) {{
  void *host = malloc(bytes + 1);
  FILE *file = fopen(path, "wb");
  if ({name}_download(handle, host, data, bytes)) abort();
  fwrite(host, 1, bytes, file);
  fclose(file);
}}

#define TRY(call) if ((status = (call))) goto done

int main(void) {{
  es_status status;
  {name}_arguments arguments = {{0}};
  void *workspace = NULL;
  size_t bytes;
  TRY({name}_create(&handle, 0));
{before}
  TRY({name}_prepare(&arguments, &bytes));
{tamper}
  TRY({name}_run(handle, &arguments, workspace, NULL));
  TRY({name}_wait(handle, NULL));
{after}
done:;
  FILE *file = fopen("{report}", "w");
  fprintf(file, "%d %s", status, status ? {name}_last_error() : "");
  fclose(file);
  {name}_destroy(handle);
  return 0;
}}
"""


class Refused(Exception):
    """The library returned an error."""

    @property
    def status(self):
        return int(str(self).split()[0])


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@dataclass
class Bench:
    """Exports for one target into one folder."""

    target: str
    folder: object
    mock: object = None
    providers: object = None
    settings: tuple = ()
    """For make."""

    def __post_init__(self):
        if not (shutil.which("make") and shutil.which("cc")):
            pytest.skip("make or a C compiler is not installed")
        self._numbers = count()

    def export(self, text, *args, name="op", out=None, **options):
        op = es.op(text, target=self.target, providers=self.providers, **options)
        folder = f"a folder {next(self._numbers)}"
        return self.make(op.export(self.folder / folder, *args, name=name, out=out))

    def make(self, folder):
        settings = ["CFLAGS=-O1 -Wall -Wextra -Werror -fPIC", *self.settings]
        if self.mock:
            settings.append(f"CPPFLAGS=-D{self.mock.macro}='\"{self.mock.path}\"'")
            for source, binary in read_package(folder).kernels:
                self.mock.teach(source, binary)
        run("make", "-C", folder, *settings, env=without_python())
        return folder

    def call(self, folder, name="op", tamper="", **values):
        """Each field's value: a number, or an array to pass and afterwards to read back."""
        scratch = self.folder / f"call{next(self._numbers)}"
        scratch.mkdir()
        before, after, memories = [], [], {}
        for field, value in values.items():
            given = f"arguments.{field}"
            if not isinstance(value, np.ndarray):
                before.append(f"{given} = {int(value) if isinstance(value, bool) else value!r};")
                continue
            memory = memories[field] = value if value.base is None else value.base
            path, size = f'"{scratch / field}"', memory.nbytes
            (scratch / field).write_bytes(ctypes.string_at(memory.ctypes.data, size))
            skip = value.ctypes.data - memory.ctypes.data
            before.append(f"char *{field}_memory = fetch({path}, {size});")
            before.append(f"{given}.data = (void *)({field}_memory + {skip});")
            after.append(f"save({path}, {field}_memory, {size});")
            for dim, (extent, step) in enumerate(zip(value.shape, value.strides, strict=True)):
                before.append(f"{given}.shape[{dim}] = {extent};")
                if not value.flags.c_contiguous:
                    before.append(f"{given}.strides[{dim}] = {step // value.itemsize};")
        parts = {"before": "\n".join(before), "after": "\n".join(after), "tamper": tamper}
        (scratch / "main.c").write_text(MAIN.format(name=name, report=scratch / "report", **parts))
        self._execute(scratch, folder, name)
        if not (report := (scratch / "report").read_text()).startswith("0"):
            raise Refused(report)
        for field, memory in memories.items():
            ctypes.memmove(memory.ctypes.data, (scratch / field).read_bytes(), memory.nbytes)

    def _execute(self, scratch, folder, name):
        inputs = ["-iquote", folder, scratch / "main.c", folder / f"lib{name}.a"]
        libraries = ["-fopenmp" if self.target == "cpu" else "-ldl", "-lm"]
        if self.mock:  # its launches call back into this process
            run("cc", "-shared", "-fPIC", *inputs, *libraries, "-o", scratch / "main.so")
            ctypes.CDLL(str(scratch / "main.so")).main()
        else:
            run("cc", *inputs, *libraries, "-o", scratch / "main")
            run(scratch / "main", env=without_python())


@dataclass
class OtherSystem(Bench):
    """The Makefile chooses the compiler of its programs, and they run under `emulator`."""

    emulator: tuple = ()
    library: str = "lib{}.a"

    def _execute(self, scratch, folder, name):
        library, program = self.library.format(name), folder / "main.exe"
        shutil.copy(scratch / "main.c", folder)
        rule = f"main: ; $(CC) -O1 $(LDFLAGS) main.c {library} -o {program.name} $(LIBS)"
        run("make", "-C", folder, *self.settings, "--eval", rule, "main", env=without_python())
        run(*self.emulator, program, timeout=300)


def without_python():
    kept = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "OCL_ICD_VENDORS", "HOME", "PATH")
    return {name: os.environ[name] for name in kept if name in os.environ}
