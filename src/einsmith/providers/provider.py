"""What every provider of kernels offers: our own emitters, and each vendor's library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from einsmith.codegen.source import SourceModule
from einsmith.compiler.pipeline import Compiler


class AnyConfig(Protocol):
    """One way for a provider to run a program. It is hashable, and can be pickled."""

    provider: ClassVar[str]
    """The `name` of its provider."""

    def to_text(self) -> str: ...


ConfigT = TypeVar("ConfigT", bound=AnyConfig)


class Provider(ABC, Generic[ConfigT]):
    """For one program on one device. Making one must cost nothing, since most go unused."""

    name: ClassVar[str]
    builds_slowly: ClassVar[bool] = False
    """Whether a build may take minutes, so that a tuning must not cut it short."""

    def __init__(self, compiler: Compiler, allowed: Sequence[str]) -> None:
        """`allowed` is the op's `providers` option."""
        self.compiler, self.allowed = compiler, tuple(allowed)

    @staticmethod
    @abstractmethod
    def read(fields: dict[str, Any]) -> ConfigT:
        """The config whose text holds this JSON object. Raises a `ProgramError` for a bad one."""

    @abstractmethod
    def refusal(self, name: str) -> str | None:
        """Why it cannot run the program when asked for as `name`."""

    @abstractmethod
    def configs(self) -> Sequence[ConfigT]:
        """Those that it lists, the default first. There is one at least, unless it refuses."""

    @abstractmethod
    def generate(self, config: ConfigT) -> SourceModule: ...

    @abstractmethod
    def explain(self, config: ConfigT) -> str: ...

    def label(self, config: ConfigT | None = None) -> str | None:
        """The allowed name that reports give it, or one of its configs. None if it has none."""
        return self.name if self.name in self.allowed else None

    def fallbacks(self, default: ConfigT) -> Iterator[ConfigT]:
        """What to try in turn if the default fails to build."""
        return iter(())

    def estimate(self, config: ConfigT) -> float | None:
        """Seconds, if it has a cost model."""
        return None
