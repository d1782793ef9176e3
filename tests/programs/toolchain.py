"""Other ways to build CPU kernels than users get: without optimising, and with AddressSanitizer."""

import ctypes
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

from einsmith.backends.cpu import build
from einsmith.runtime.executable import Executable
from einsmith.runtime.layout import span

_RUNTIME = "libasan.so"


def with_flags(*flags):
    kept = [flag for flag in build._LIBRARY if flag != "-s"]  # a report names the kernel
    return patch.object(build, "_LIBRARY", (*kept, *flags))


def restart_under_asan():
    """The sanitizer's runtime must be the first library in a process."""
    if _RUNTIME in os.environ.get("LD_PRELOAD", ""):
        return
    found = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in (_RUNTIME, "libstdc++.so.6")  # it looks for C++'s `throw` as it starts
    )
    settings = {
        "LD_PRELOAD": " ".join(found),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=8:print_legend=0",
        "EINSMITH_CC": "env -u LD_PRELOAD gcc",
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | settings)


def separate_scratch():
    """Gives each scratch tensor an allocation of its exact size, full of NaNs."""
    bind, libc = Executable.bind, ctypes.CDLL(None)

    def allocated(size):
        address = ctypes.c_void_p()
        libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(size))
        ctypes.memset(address, 0xFF, size)
        return address

    def separated(executable, *args, **named):
        bound = bind(executable, *args, **named)
        first = 2 + len(executable.artifact.arguments)  # after the stream and the error flags

        def launch(*words):
            own = [allocated(span(bound.tensors[name])[1]) for name in bound.offsets]
            try:
                addresses = [address.value for address in own]
                return bound.launch(*words[:first], *addresses, *words[first + len(own) :])
            finally:
                for address in own:
                    libc.free(address)

        return replace(bound, launch=launch)

    return patch.object(Executable, "bind", separated)
