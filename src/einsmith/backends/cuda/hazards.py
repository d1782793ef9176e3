"""Mending PTX that Triton 3.6 to 3.9 write for Hopper, and that would give wrong results."""

from __future__ import annotations

import re

_BLOCK = re.compile(r"^(?=\$L__BB\w+:|// %bb\.)", re.MULTILINE)
_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{([^}]*)\}")
_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned (\d+)")
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+([^,;]+),\s*([^,;]+),\s*([^,;]+);")


def without_packed_integers(ptx: str) -> str:
    """Does each half of a packed 16-bit operation by itself.

    LLVM packs small indices in pairs, and ptxas (12.8 to 13.0) then turns some constants into 0.
    """
    return _PACKED.sub(
        r"{ .reg .b32 a, b; .reg .b16 a0, a1, b0, b1; mov.b32 a, \4; mov.b32 b, \5;"
        r" mov.b32 {a0, a1}, a; mov.b32 {b0, b1}, b;"
        r" \1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }",
        ptx,
    )


def without_operand_races(ptx: str) -> str:
    """Makes a block wait for a product whose left operand is in registers.

    Triton leaves it running at the end of a loop's turn, and the next turn loads them again.
    """
    return "".join(map(_drained, _BLOCK.split(ptx)))


def _drained(block: str) -> str:
    waits = list(_WAIT.finditer(block))
    drains = [wait.start() for wait in waits if wait[1] == "0"]
    for product in _FROM_REGISTERS.finditer(block):
        registers = "|".join(re.escape(name.strip()) for name in product[1].split(","))
        written = re.search(rf"(?:{registers})\b", block)
        assert written is not None
        # A full wait makes it safe, whether before the registers are written or after their use.
        if not any(at < written.start() or at > product.start() for at in drains):
            at = block.index("\n", block.rindex("wgmma.commit_group"))
            if waits and waits[-1].start() > at:
                return f"{block[: waits[-1].start(1)]}0{block[waits[-1].end(1) :]}"
            return f"{block[:at]}\n\twgmma.wait_group.sync.aligned 0;{block[at:]}"
    return block


MENDS = (without_operand_races, without_packed_integers)


def mended(ptx: str) -> str:
    for mend in MENDS:
        ptx = mend(ptx)
    return ptx
