"""A GPU: what it is, and its primary context, which PyTorch and other libraries share."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from einsmith.backends.cuda.library import OFFLINE, Constant, SharedLibrary
from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.devices.rates import sustained_bandwidth, with_units
from einsmith.errors import TargetError


class CudaContext:
    maker = "NVIDIA"
    advice = (
        "check nvidia-smi and CUDA_VISIBLE_DEVICES, and start workers by spawning, not forking;"
        f" {OFFLINE}"
    )

    def __init__(self, library: SharedLibrary, index: int) -> None:
        self.library = library
        try:
            library.call("cuInit", 0)
            count = library.number("cuDeviceGetCount")
        except TargetError as error:
            raise TargetError(f"no {self.maker} GPU can be used: {error}; {self.advice}") from None
        if not 0 <= index < count:
            raise TargetError(f"there is no GPU {index}: {self.maker}'s driver sees {count}")
        self._ordinal = library.number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        library.call("cuDeviceGetName", name, len(name), self._ordinal)
        self.device = self._detect(name.value.decode(errors="replace"))

    @cached_property
    def handle(self) -> int:
        """Made on first use, since it takes time and GPU memory, and kept for good."""
        return self.library.handle("cuDevicePrimaryCtxRetain", self._ordinal)

    @contextmanager
    def current(self) -> Iterator[SharedLibrary]:
        """Makes this the thread's context, and afterwards leaves the thread as it was.

        Meanwhile the thread may load and allocate even though some stream is being captured.
        """
        library, mode = self.library, ctypes.c_int(Constant.CU_STREAM_CAPTURE_MODE_RELAXED)
        library.call("cuCtxPushCurrent_v2", self.handle)
        library.attempt("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield library
        finally:
            library.attempt("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            library.attempt("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def _attribute(self, name: str) -> int:
        attribute = Constant[f"CU_DEVICE_ATTRIBUTE_{name}"]
        return self.library.number("cuDeviceGetAttribute", attribute, self._ordinal)

    def _detect(self, name: str) -> Device:
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        profile = load_profile("cuda", f"sm_{major}{minor}")
        rate = self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH")
        known = name == profile.name or not rate
        return replace(
            with_units(profile, self._attribute("MULTIPROCESSOR_COUNT")),
            name=name,
            bandwidth=profile.bandwidth if known else sustained_bandwidth(rate),
            local_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cache_bytes=self._attribute("L2_CACHE_SIZE"),
            cuda_major=self.library.number("cuDriverGetVersion") // 1000,
        )
