"""Closing a race in the PTX that Triton 3.6 writes for Hopper.

Where a product's left operand is in registers, Triton leaves its `wgmma` running at the end of a
loop's turn, and the next turn loads those registers again. Results are then wrong now and then.
"""

from __future__ import annotations

import re

_BLOCK = re.compile(r"^(?=\$L__BB\w+:|// %bb\.)", re.MULTILINE)
_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{([^}]*)\}")
_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned (\d+)")


def without_operand_races(ptx: str) -> str:
    """Makes each block with such a product end by waiting for it."""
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
