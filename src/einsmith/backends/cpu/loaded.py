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
"""The addresses of a library's entry point and of any `es_sharing`. It lives as long as the array.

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
_METHODS = "es_plans_method", "es_method"
"""The second is in version 1's exports, and takes only one plan."""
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
    sharing = _address(library, "es_sharing") if hasattr(library, "es_sharing") else 0
    entry = np.array([_address(library, ENTRY), sharing], np.int64)
    table = (ctypes.c_void_p * len(_PYTHON_API)).in_dll(library, "es_python")
    for place, name in enumerate(_PYTHON_API):
        table[place] = _address(ctypes.pythonapi, name)
    _lasting.setdefault(next(each for each in _METHODS if hasattr(library, each)), (library, entry))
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


def launcher(plans: bytes, needs: Sequence[object]) -> Launch:
    """The function of `launch.c`, bound to plans. It keeps what it `needs` alive."""
    name = next(each for each in _METHODS if each in _lasting)
    method = _address(_lasting[name][0], name)
    launch: Launch = _new_function(method, plans, tuple(needs))  # they become its `__module__`
    return launch


def pool_address() -> int:
    """Of the `es_in_pool` that the process uses, or 0 while no kernel has threads."""
    pool = _lasting.get("pool")
    return _address(pool[0], "es_in_pool") if pool and hasattr(pool[0], "es_in_pool") else 0


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
