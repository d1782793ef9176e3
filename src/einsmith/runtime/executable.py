"""An artifact loaded on a device, and run on raw addresses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from einsmith.backends.driver import Driver, Launch
from einsmith.ir.expr import Tensor
from einsmith.runtime.artifact import Artifact, scratch_size
from einsmith.runtime.layout import Sizes, concrete


@dataclass(frozen=True)
class Bound:
    """An executable at fixed sizes."""

    tensors: dict[str, Tensor]
    """The arguments and the scratch, without symbols."""
    offsets: dict[str, int]
    """Where each scratch tensor starts in the arena, in the order that `launch` takes them."""
    scratch_bytes: int
    launch: Launch
    sizes: Sizes

    def run(
        self,
        stream: int,
        faults: int,
        addresses: Iterable[int],
        scratch: int = 0,
        params: Iterable[bool | int | float] = (),
    ) -> Any:
        """`addresses` and `params` follow the artifact's `arguments` and `params`."""
        parts = [scratch + offset for offset in self.offsets.values()]
        return self.launch(stream, faults, *addresses, *parts, *params)


class Executable:
    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        self.artifact = artifact
        self.driver = driver
        self.messages = tuple(source.faults for source, _ in artifact.kernels)
        self.can_fault = any(self.messages)
        self._tensors = (*artifact.arguments, *artifact.scratch)
        names = [tensor.name for tensor in self._tensors]
        self._bind: Callable[[Sizes, Collection[str]], Launch]
        if artifact.calls_vendor:
            from einsmith.runtime.mixed import Mixed

            self._bind = Mixed(artifact.kernels, names, artifact.params, driver).bind
        else:
            linked = driver.link(artifact.kernels, names, artifact.params)
            self._bind = lambda sizes, _: linked.bind(sizes)

    def bind(
        self, sizes: Sizes | None = None, reuse: bool = True, movable: Collection[str] = ()
    ) -> Bound:
        """At `sizes`, or else at the hints. Without `reuse`, scratch tensors share no bytes.

        For a `movable` output, a launch may return the vendor library's own result by name, and
        leave the memory that it was given unwritten.
        """
        artifact = self.artifact
        sizes = artifact.hints if sizes is None else sizes
        offsets = dict.fromkeys((tensor.name for tensor in artifact.scratch), 0)
        end = 0
        for slot in artifact.slots if reuse else [(tensor,) for tensor in artifact.scratch]:
            offsets.update((tensor.name, end) for tensor in slot)
            end += max(scratch_size(tensor, sizes) for tensor in slot)
        tensors = {tensor.name: concrete(tensor, sizes) for tensor in self._tensors}
        launch = self._bind(sizes, [*movable, *(offsets if reuse else ())])
        return Bound(tensors, offsets, end, launch, sizes)

    def fault(self, words: Iterable[int]) -> str | None:
        """What the kernels' fault words say, if anything."""
        return fault_message(self.messages, words)


def fault_message(messages: Sequence[Sequence[str]], words: Iterable[int]) -> str | None:
    for texts, code in zip(messages, words, strict=False):
        if code:
            return texts[code - 1] if 0 < code <= len(texts) else "an index is out of bounds"
    return None
