"""The window that convolutions and pools slide, from their attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from einsmith.graph.sizes import Dim
from einsmith.onnx.context import NodeContext
from einsmith.ops.array import require

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
Steps = Sequence[int] | None


class SlidingWindow(NamedTuple):
    """Along one dimension."""

    width: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.width - 1) * self.dilation + 1

    def room(self, length: Any) -> Any:
        """How far it can move."""
        return length + self.before + self.after - self.reach

    def with_padding(self, total: int, auto_pad: str) -> SlidingWindow:
        """The odd element goes after only for `SAME_UPPER`."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def given_windows(
    widths: Sequence[int], strides: Steps, dilations: Steps, pads: Steps
) -> list[SlidingWindow]:
    rank = len(widths)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    fits = len(strides) == len(dilations) == rank > 0 and len(pads) == 2 * rank
    require(fits, f"its strides, dilations or pads are not for {rank} dimensions")
    require(
        min(*widths, *strides, *dilations) > 0, "a size, a stride or a dilation is not positive"
    )
    require(min(pads) >= 0, "a pad is negative")
    require(max(*widths, *strides, *dilations, *pads) < 2**30, "a window is too large")
    return [*map(SlidingWindow, widths, strides, dilations, pads[:rank], pads[rank:])]


def windows_over(
    c: NodeContext,
    shape: Sequence[Dim],
    widths: Sequence[int],
    strides: Steps,
    dilations: Steps,
    pads: Steps,
    auto_pad: str,
) -> list[SlidingWindow]:
    require(len(shape) == len(widths) + 2, f"a window of rank {len(widths)} does not fit its input")
    windows = given_windows(widths, strides, dilations, None if auto_pad == "VALID" else pads)
    if not auto_pad.startswith("SAME"):
        return windows
    rests = (c.fixed((n - 1) % w.stride) for n, w in zip(shape[2:], windows, strict=True))
    return [
        window.with_padding(max(window.reach - 1 - rest, 0), auto_pad)
        for window, rest in zip(windows, rests, strict=True)
    ]
