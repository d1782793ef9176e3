"""What a front end gives `es.model`: its inputs and outputs, and a way to build its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from einsmith.graph.builder import GraphBuilder
    from einsmith.graph.values import View


@dataclass(frozen=True)
class Port:
    """An input or an output, as the model declares it."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    """Text names a size that may vary, equal wherever it stands. None is any size, or any rank."""

    def __str__(self) -> str:
        sizes = ("?" if size is None else size for size in self.shape or ())
        listed = "..." if self.shape is None else ", ".join(map(str, sizes))
        return f"{self.name}: {self.dtype}[{listed}]"


class ModelSource(Protocol):
    @property
    def inputs(self) -> tuple[Port, ...]: ...

    @property
    def outputs(self) -> tuple[Port, ...]: ...

    @property
    def defaults(self) -> Mapping[str, np.ndarray[Any, Any]]:
        """Further inputs, which are constants unless a call names them."""

    def build(self, b: GraphBuilder, inputs: Mapping[str, View], /) -> Sequence[View]:
        """The outputs, from dense inputs. It is called once for each specialization."""


@runtime_checkable
class TracedSource(Protocol):
    """What a source also has if it is a Python function, whose arguments may be nested."""

    @property
    def resizes(self) -> bool:
        """Whether it can be traced again, for other sizes than its ports have."""

    @property
    def example_shapes(self) -> Mapping[str, Sequence[int]]:
        """Those that its inputs were traced with."""

    def flatten(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any] | None:
        """The values of its inputs, for a call that is laid out as the function's are."""
