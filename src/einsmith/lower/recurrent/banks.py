"""Pads a buffer in shared memory, so that a warp's accesses fall in different banks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MOST_GROWTH = 1.25
"""Of a buffer, by its padding."""
_BANKS, _WORD, _WIDEST = 32, 4, 16
"""The last two are in bytes."""
_PADS = (0, 1, 2, 4, 8, 16)


class Deal(NamedTuple):
    """Along one dimension: `run` neighbours for each of `threads` threads, `stride` apart."""

    threads: int = 1
    stride: int = 1
    run: int = 1


def padded_strides(
    shape: Sequence[int], itemsize: int, accesses: Sequence[Sequence[Deal]]
) -> tuple[int, ...]:
    """From the innermost dimension out, each stride takes the padding that costs least."""
    pads, limit = [0] * len(shape), MOST_GROWTH * math.prod(shape)
    for dim in reversed(range(len(shape) - 1)):
        trials = (_strides(shape, [*pads[:dim], pad, *pads[dim + 1 :]]) for pad in _PADS)
        costs = [
            (sum(_passes(own, itemsize, each) for each in accesses), pad)
            for pad, own in zip(_PADS, trials, strict=True)
            if own[0] * shape[0] <= limit
        ]
        pads[dim] = min(costs)[1]
    return _strides(shape, pads)


def _strides(shape: Sequence[int], pads: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size, pad in zip(shape[:0:-1], pads[-2::-1], strict=True):
        strides.append(strides[-1] * size + pad)
    return tuple(reversed(strides))


def _passes(strides: Sequence[int], itemsize: int, deals: Sequence[Deal]) -> float:
    """The instructions and the passes through the banks, for one element of each thread."""
    width = math.gcd(deals[-1].run, _WIDEST // itemsize, *strides[:-1])
    pairs = [*zip(deals, strides, strict=True)]
    words = [
        sum(lane // d.stride % d.threads * d.run * step for d, step in pairs) * itemsize // _WORD
        for lane in range(_BANKS)
    ]
    lanes = _BANKS // max(width * itemsize // _WORD, 1)
    phases = ({*words[at : at + lanes]} for at in range(0, _BANKS, lanes))
    return (1 + sum(max(Counter(w % _BANKS for w in own).values()) for own in phases)) / width
