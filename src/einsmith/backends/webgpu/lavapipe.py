"""Detects lavapipe's loop limit: Mesa's CPU driver ends every loop once a thread has run 65,535
iterations in all.

It reports nothing, so each kernel ends with a loop of two iterations, and sets a flag if that loop
was cut short.
"""

from __future__ import annotations

from typing import Any

OVERRUN = (
    "a kernel's threads looped more often than lavapipe allows, so its results are wrong;"
    " use smaller tensors, a GPU, or target='cpu'"
)

_PROBE = """
  var es_turns = 0u;
  while es_turns < 2u + es_overrun { es_turns++; }
  if es_turns < 2u { es_overrun = 1u; }"""


def cuts_loops(adapter: Any) -> bool:
    return "llvmpipe" in adapter.info["device"]


def with_probe(text: str, binding: int) -> str:
    end = text.index("\n}\n", text.index("@compute"))
    flag = f"@group(0) @binding({binding}) var<storage, read_write> es_overrun: u32;\n"
    return flag + text[:end] + _PROBE + text[end:]
