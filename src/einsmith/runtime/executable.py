"""An artifact loaded on a device, and run on raw addresses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from einsmith.ir.expr import Tensor
from einsmith.runtime.artifact import Artifact, scratch_size
from einsmith.runtime.layout import Sizes, concrete
from einsmith.targets.driver import Driver, Launch


@dataclass(frozen=True)
class Bound:
    """An executable at fixed sizes."""

    tensors: dict[str, Tensor]
    """The arguments and the scratch, without symbols."""
    offsets: dict[str, int]
    """Where each scratch tensor starts in the arena, in the order that `launch` takes them."""
    scratch_bytes: int
    launch: Launch

    def run(
        self,
        stream: int,
        faults: int,
        addresses: Iterable[int],
        scratch: int = 0,
        params: Iterable[bool | int | float] = (),
    ) -> None:
        """`addresses` and `params` follow the artifact's `arguments` and `params`."""
        parts = [scratch + offset for offset in self.offsets.values()]
        self.launch(stream, faults, *addresses, *parts, *params)


class Executable:
    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        self.artifact = artifact
        self.driver = driver
        self.messages = tuple(source.faults for source, _ in artifact.kernels)
        self.can_fault = any(self.messages)
        self._tensors = (*artifact.arguments, *artifact.scratch)
        names = [tensor.name for tensor in self._tensors]
        self._linked = driver.link(artifact.kernels, names, artifact.params)

    def bind(self, sizes: Sizes | None = None, reuse: bool = True) -> Bound:
        """At `sizes`, or else at the hints. Without `reuse`, scratch tensors share no bytes."""
        artifact = self.artifact
        sizes = artifact.hints if sizes is None else sizes
        offsets = dict.fromkeys((tensor.name for tensor in artifact.scratch), 0)
        end = 0
        for slot in artifact.slots if reuse else [(tensor,) for tensor in artifact.scratch]:
            offsets.update((tensor.name, end) for tensor in slot)
            end += max(scratch_size(tensor, sizes) for tensor in slot)
        tensors = {tensor.name: concrete(tensor, sizes) for tensor in self._tensors}
        return Bound(tensors, offsets, end, self._linked.bind(sizes))

    def fault(self, words: Iterable[int]) -> str | None:
        """What the kernels' fault words say, if anything."""
        return fault_message(self.messages, words)


def fault_message(messages: Sequence[Sequence[str]], words: Iterable[int]) -> str | None:
    for texts, code in zip(messages, words, strict=False):
        if code:
            return texts[code - 1] if 0 < code <= len(texts) else "an index is out of bounds"
    return None
