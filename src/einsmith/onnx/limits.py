"""The limits on a model, and how messages quote its names."""

from __future__ import annotations

from einsmith.errors import ProgramError

MAX_FILE_BYTES = 2**31 - 1
"""Protocol Buffers' own limit. Larger weights are external data."""
MAX_NODES = 200_000
"""With functions expanded and loops unrolled."""
MAX_NESTING = 24
"""Of subgraphs and calls of functions."""
MAX_RANK = 16
MAX_ELEMENTS = 2**40
MAX_SPARSE_ELEMENTS = 2**28
"""Of all sparse tensors together, which are made dense."""
MAX_STEPS = 4096
"""Of a loop or a recurrent layer, and the members of a sequence."""
MAX_TESTED_STEPS = 32
"""Of a loop whose condition is computed from inputs, by kernels that are built for each step."""
MAX_DECIDING = 2**24
"""The elements of a value that decides a shape, as the operand of `NonZero` does."""
MAX_FOLDED = 1024
"""The elements of a value that NumPy works out while the graph is read."""

_LONGEST_NAME = 80


class LimitError(ProgramError):
    """It ends the import at once."""


def within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"the model is past a limit: {what} is {count:,}, and may be {limit:,}")


def quoted(name: str | bytes) -> str:
    """A model's names are any text, so control characters are escaped and long names cut."""
    return repr(name[:_LONGEST_NAME]) + "..." * (len(name) > _LONGEST_NAME)
