"""A job, the step that it builds, and how a step is run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    forward: Callable[..., Tensor]
    """What gets compiled."""
    args: Sequence[Tensor]
    trained: Sequence[Tensor] = ()
    """The tensors whose gradients a step also takes."""
    varies: bool = False
    """Whether two calls give different results."""
    least_bytes: int = 0
    """Those of its weights and its cache, where reading them is all that a step must do."""

    def run(self, cotangent: Tensor | None = None) -> list[Tensor]:
        """The result, then the gradient of each trained tensor that it depends on."""
        with torch.set_grad_enabled(bool(self.trained)):
            result = self.forward(*self.args)
            if not self.trained:
                return [result]
            gradients = torch.autograd.grad(result, self.trained, cotangent, allow_unused=True)
        return [result.detach(), *(each for each in gradients if each is not None)]

    def cotangent(self) -> Tensor | None:
        """A gradient of the result to give to `run`: 1 for a loss, and otherwise random."""
        if not self.trained:
            return None
        result = self.forward(*self.args)
        return torch.randn_like(result) if result.ndim else torch.ones_like(result)


@dataclass(frozen=True)
class Job:
    name: str
    group: str
    build: Callable[[bool], Step]
    """Makes the step on the default device, with random weights.

    The full form suits an H100, and is in bfloat16 unless its name says otherwise. The small form
    is tiny and in float32, for tests.
    """


@dataclass(frozen=True)
class Group:
    name: str
    jobs: list[Job] = field(default_factory=list)

    def job(self, build: Callable[[bool], Step]) -> Callable[[bool], Step]:
        """Adds a job with the decorated function's name."""
        self.jobs.append(Job(build.__name__, self.name, build))
        return build


def float_type(full: bool) -> torch.dtype:
    return torch.bfloat16 if full else torch.float32


def randn(full: bool, *shape: int, grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=float_type(full), requires_grad=grad)
