"""A GPU: what it is, and its primary context, which PyTorch and other libraries share."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.errors import TargetError
from einsmith.targets.cuda.library import OFFLINE, Constant, Library

_SUSTAINED = 0.9
"""The share of its memory's nominal bandwidth that a GPU reaches."""


class Context:
    def __init__(self, library: Library, index: int) -> None:
        self.library = library
        try:
            library.call("cuInit", 0)
        except TargetError as error:
            raise TargetError(
                f"no NVIDIA GPU can be used: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES,"
                f" and start workers by spawning, not forking; {OFFLINE}"
            ) from None
        count = library.number("cuDeviceGetCount")
        if not 0 <= index < count:
            raise TargetError(f"there is no GPU {index}: CUDA sees {count}")
        self._ordinal = library.number("cuDeviceGet", index)
        self.device = self._detect()

    @cached_property
    def handle(self) -> int:
        """Made on first use, since it takes time and GPU memory, and kept for good."""
        return self.library.handle("cuDevicePrimaryCtxRetain", self._ordinal)

    @contextmanager
    def current(self) -> Iterator[Library]:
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

    def _detect(self) -> Device:
        text = ctypes.create_string_buffer(256)
        self.library.call("cuDeviceGetName", text, len(text), self._ordinal)
        name = text.value.decode(errors="replace")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        if major < 8:
            raise TargetError(f"{name} is sm_{major}{minor}, and Triton needs sm_80 or later")
        profile = load_profile("cuda", _nearest_profile(major, minor))
        units = self._attribute("MULTIPROCESSOR_COUNT")
        hertz = 1000 * self._attribute("MEMORY_CLOCK_RATE")
        nominal = 2 * hertz * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        known = name == profile.name or not nominal
        return replace(
            profile,
            arch=f"sm_{major}{minor}",
            name=name,
            units=units,
            bandwidth=profile.bandwidth if known else _SUSTAINED * nominal,
            flops=tuple((label, rate * (units / profile.units)) for label, rate in profile.flops),
            local_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cache_bytes=self._attribute("L2_CACHE_SIZE"),
        )


def _nearest_profile(major: int, minor: int) -> str:
    """A profile with no feature that this generation lacks."""
    if major == 8:
        return "sm_89" if minor >= 9 else "sm_86" if minor >= 6 else "sm_80"
    return {9: "sm_90", 10: "sm_100", 11: "sm_100"}.get(major, "sm_89")
