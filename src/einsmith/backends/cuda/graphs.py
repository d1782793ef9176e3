"""Captures a launch plan's kernels as CUDA graphs, through the driver alone."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from ctypes import c_size_t, c_uint64, c_void_p

from einsmith.backends.cuda.clock import captured
from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.cuda.library import Constant


class DriverGraphCapture:
    """The plan must take its stream from `stream`, which is the caller's but during a capture."""

    def __init__(self, context: CudaContext, stream: Callable[[], int]) -> None:
        self._context, self._callers = context, stream
        self._own = threading.local()
        self._functions = {
            name: context.library.untyped(name)
            for name in ("cuStreamIsCapturing", "cuMemcpyDtoDAsync_v2", "cuStreamDestroy_v2")
        }

    def stream(self) -> int:
        return getattr(self._own, "stream", 0) or self._callers()

    def is_capturing(self) -> bool:
        status = ctypes.c_int()
        if stream := self._callers():  # the default stream cannot be captured
            self._call("cuStreamIsCapturing", c_void_p(stream), ctypes.byref(status))
        return bool(status.value)

    def run_and_capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        with self._context.current() as cuda:
            stream = self._own.stream = cuda.handle(
                "cuStreamCreate", Constant.CU_STREAM_NON_BLOCKING
            )
            try:
                graph = captured(cuda, stream, launch)
            finally:
                self._own.stream = 0
                self._functions["cuStreamDestroy_v2"](c_void_p(stream))
        context, callers = self._context, self._callers

        def replay() -> None:
            with context.current() as cuda:
                cuda.call("cuGraphLaunch", graph, callers())

        weakref.finalize(replay, _destroy, context, graph).atexit = False
        replay()
        return replay

    def copy(self, target: int, source: int, size: int) -> None:
        addresses, stream = (c_uint64(target), c_uint64(source)), c_void_p(self._callers())
        self._call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(size), stream)

    def _call(self, name: str, *arguments: object) -> None:
        with self._context.current() as cuda:
            if status := self._functions[name](*arguments):
                raise cuda.error(status, name)


def _destroy(context: CudaContext, graph: int) -> None:
    """The driver lets a launch of it that is still running finish."""
    with context.current() as cuda:
        cuda.attempt("cuGraphExecDestroy", graph)
