"""An artifact loaded on a device. A launch plan calls it, and so does the tuner."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from einsmith.backends.driver import Driver, Launch
from einsmith.ir.expr import Tensor
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.layout import Sizes, concrete, end_of
from einsmith.runtime.memory_plan import LiveRange, arrange
from einsmith.runtime.repeats import RepeatedLaunches


@dataclass(frozen=True)
class BoundExecutable:
    """An executable at fixed sizes."""

    artifact: Artifact
    launch: Launch
    """Its addresses are those of the artifact's `arguments`, and then of its `scratch`."""
    sizes: Sizes
    reuse: bool

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The arguments and the scratch, without symbols."""
        tensors = (*self.artifact.arguments, *self.artifact.scratch)
        return {tensor.name: concrete(tensor, self.sizes) for tensor in tensors}

    @property
    def offsets(self) -> dict[str, int]:
        """Where each scratch tensor starts in an arena of its own."""
        return dict(zip(self.artifact.lifetimes, self._arena[0], strict=True))

    @property
    def scratch_bytes(self) -> int:
        return self._arena[1]

    def run(
        self,
        stream: int,
        flags: int,
        addresses: Iterable[int],
        scratch: int = 0,
        params: Iterable[bool | int | float] = (),
    ) -> Any:
        """`addresses` and `params` follow the artifact's `arguments` and `params`."""
        parts = [scratch + offset for offset in self._arena[0]]
        return self.launch(stream, flags, *addresses, *parts, *params)

    @cached_property
    def _arena(self) -> tuple[list[int], int]:
        lifetimes = self.artifact.lifetimes
        return arrange(
            [
                LiveRange(*(lifetimes[t.name] if self.reuse else (0, 0)), end_of(t, self.sizes))
                for t in self.artifact.scratch
            ]
        )


class Executable:
    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        self.artifact = artifact
        self.driver = driver
        self.messages = tuple(source.faults for source, _ in artifact.kernels)
        """For each kernel, the message of each code that it may put in its error flag."""
        self.can_fail = any(self.messages)
        names = [tensor.name for tensor in (*artifact.arguments, *artifact.scratch)]
        self._bind: Callable[[Sizes, Collection[str]], Launch]
        if artifact.calls_vendor:
            from einsmith.runtime.vendor_launches import VendorLaunches

            self._bind = VendorLaunches(artifact.kernels, names, artifact.params, driver).bind
        else:
            link = partial(RepeatedLaunches, driver=driver) if artifact.repeats else driver.link
            linked = link(artifact.kernels, names, artifact.params)
            self._bind = lambda sizes, _: linked.bind(sizes)

    def bind(
        self, sizes: Sizes | None = None, reuse: bool = True, movable: Collection[str] = ()
    ) -> BoundExecutable:
        """At `sizes`, or else at the hints. Without `reuse`, scratch tensors share no bytes.

        For a `movable` output, a launch may return the vendor library's own result by name, and
        leave the memory that it was given unwritten.
        """
        artifact = self.artifact
        sizes = artifact.hints if sizes is None else sizes
        launch = self._bind(sizes, [*movable, *(artifact.lifetimes if reuse else ())])
        return BoundExecutable(artifact, launch, sizes, reuse)

    def error_message(self, words: Iterable[int]) -> str | None:
        """What the kernels' error flags say, if anything."""
        return flagged_message(self.messages, words)


_loaded: weakref.WeakValueDictionary[tuple[int, int], Executable] = weakref.WeakValueDictionary()


def load(artifact: Artifact, driver: Driver) -> Executable:
    """The artifact's executable, which is loaded again only after its last user has gone."""
    key = id(artifact), id(driver)  # an executable keeps both alive
    return _loaded.get(key) or _loaded.setdefault(key, Executable(artifact, driver))


def flagged_message(messages: Sequence[Sequence[str]], words: Iterable[int]) -> str | None:
    for texts, code in zip(messages, words, strict=False):
        if code:
            return texts[code - 1] if 0 < code <= len(texts) else "an index is out of bounds"
    return None
