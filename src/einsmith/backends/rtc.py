"""The calls of a run-time compiler. NVRTC and hipRTC differ only in their prefix."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any


def compile_text(
    library: ctypes.CDLL, prefix: str, text: str, options: Sequence[str], product: str
) -> tuple[bytes | None, str]:
    """The product, such as `CUBIN`, or None where the text is refused; and the compiler's log."""
    program = c_void_p()

    def call(name: str, *arguments: Any) -> int:
        return int(library[prefix + name](*arguments))

    def fetch(what: str) -> bytes:
        size = c_size_t()
        call(f"Get{what}Size", program, byref(size))
        data = ctypes.create_string_buffer(size.value + 1)
        call(f"Get{what}", program, data)
        return data.raw[: size.value]

    call("CreateProgram", byref(program), text.encode(), b"kernel.cu", 0, None, None)
    try:
        listed = (c_char_p * len(options))(*(option.encode() for option in options))
        failed = call("CompileProgram", program, len(options), listed)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        return None if failed else fetch(product), log
    finally:
        call("DestroyProgram", byref(program))
