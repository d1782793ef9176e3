"""Mesa's driver for the CPU ends every loop early once a thread has taken 65,535 turns in all.

It does so in silence, so each kernel ends with a loop of two turns, and reports if that was cut.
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
