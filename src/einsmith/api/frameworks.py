"""How a framework takes over the calls that it must see, to trace them or to record gradients.

An op asks the framework that its arguments' classes come from. The framework is given the op's
recipe, one string that it can keep in a graph, and from which `read_recipe` makes the op again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any, Protocol

from einsmith.api.parameters import Parameters, Values

ADAPTERS = {
    "torch": "einsmith.frameworks.pytorch",
    "jax": "einsmith.frameworks.jax",
    "jaxlib": "einsmith.frameworks.jax",
    "tensorflow": "einsmith.frameworks.tensorflow",
}
"""Where the adapter is for the classes of each package. None is imported until one is met."""


class Framework(Protocol):
    def intercepts(self, values: Values) -> bool:
        """Whether it would miss a launch on these values' own memory."""

    def call(self, recipe: str, parameters: Parameters, values: Values) -> Any:
        """Gives what the op would, as one of the framework's own operations."""

    def einsum(self, recipe: str, operands: Sequence[Any]) -> Any:
        """As `call`, for subscripts under `torch.compile`. No other framework needs it."""

    def run_eagerly(self, run: Callable[[Values], Any], values: Values) -> Any:
        """For kernels with no recipe, as an export's: runs them unseen, or refuses to."""


_loaded: dict[str, Framework] = {}


def framework(package: str) -> Framework:
    _load(package)
    return _loaded[package]


def intercepting(values: Values) -> Framework | None:
    kinds: set[Any] = {*map(type, values)}
    for package in {package for kind in kinds for package in _packages(kind)}:
        if (found := framework(package)).intercepts(values):
            return found
    return None


@lru_cache(maxsize=256)
def _packages(kind: type) -> tuple[str, ...]:
    """Those with an adapter, among the packages of a class and its bases."""
    return tuple(ADAPTERS.keys() & {each.__module__.partition(".")[0] for each in kind.__mro__})


def _load(package: str) -> bool:
    if package not in _loaded:
        _loaded[package] = resolve_name(ADAPTERS[package])
    return True


# `torch.compile` traces `framework`, and is to run this rather than trace an import.
vars(_load)["_dynamo_marked_constant"] = True
