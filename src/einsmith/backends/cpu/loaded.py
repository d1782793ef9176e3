"""The kernels' libraries in this process. Each is unloaded when nothing can call it any more."""

from __future__ import annotations

import ctypes
import hashlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from einsmith.backends.cpu.build import ENTRY
from einsmith.backends.driver import Launch
from einsmith.backends.loading import open_library

Entry: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
"""The address of a library's entry point, in a 0-d array. The library lives as long as the array.

The garbage collector does not track arrays. It would finalise any other object before it calls the
`__del__` methods in the same cycle, which may still run the kernel.
"""

# In the order of `es_python`, in launch.c.
_PYTHON_API = (
    "PyBytes_AsString",
    "PyLong_AsLongLong",
    "PyFloat_AsDouble",
    "PyObject_IsTrue",
    "PyErr_Occurred",
    "PyErr_NoMemory",
    "PyErr_BadArgument",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_BuildValue",
)
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object
)(("PyCFunction_NewEx", ctypes.pythonapi))

_entries: weakref.WeakValueDictionary[bytes, Entry] = weakref.WeakValueDictionary()
_lasting: dict[Hashable, tuple[ctypes.CDLL, Entry]] = {}
"""The first library to offer each thing that others rely on. These are never unloaded."""


def load(code: bytes) -> Entry:
    digest = hashlib.sha256(code).digest()
    if (known := _entries.get(digest)) is not None:
        return known
    library, close = open_library(code, digest.hex())
    entry = np.array(_address(library, ENTRY), np.int64)
    table = (ctypes.c_void_p * len(_PYTHON_API)).in_dll(library, "es_python")
    for place, name in enumerate(_PYTHON_API):
        table[place] = _address(ctypes.pythonapi, name)
    _lasting.setdefault("launcher", (library, entry))
    if hasattr(library, "es_share"):  # a process has one pool of threads: see threads.c
        first, _ = _lasting.setdefault("pool", (library, entry))
        ours, theirs = (ctypes.c_void_p.in_dll(each, "es_share") for each in (library, first))
        ours.value = theirs.value
    if hasattr(library, "GOMP_parallel"):
        # An OpenMP runtime would go with its last user, from under its idle threads.
        _lasting.setdefault(_address(library, "GOMP_parallel"), (library, entry))
    # At exit a daemon thread may still be in a kernel.
    weakref.finalize(entry, close).atexit = False
    _entries[digest] = entry
    return entry


def launcher(plan: bytes, entries: Sequence[Entry]) -> Launch:
    """The function of `launch.c`, bound to a plan. It keeps the plan's `entries` alive."""
    method = _address(_lasting["launcher"][0], "es_method")
    launch: Launch = _new_function(method, plan, tuple(entries))  # they become its `__module__`
    return launch


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
