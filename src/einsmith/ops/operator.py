"""What a graph needs of an operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from einsmith.ops.builder import Builder


class Operator(Protocol):
    @property
    def name(self) -> str:
        """As "addmm", without the overload."""

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of a result depends only on the operands' elements at its index."""

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The results, as symbolic arrays. Raises `Declined` for a call that it does not serve."""
