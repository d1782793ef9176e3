"""An op as one string, which is how a traced PyTorch graph refers to it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from einsmith.api.options import Options
from einsmith.errors import ProgramError

_VERSION = 1


@dataclass(frozen=True)
class Recipe:
    text: str
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...]
    options: Options
    is_einsum: bool = False
    """Whether `text` holds subscripts, whose program depends on the operands' shapes."""

    def to_text(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})


def einsum_recipe(subscripts: str, target: str | None, precision: str | None) -> str:
    options = Options(target=target, tf32=precision == "tf32")
    return Recipe(subscripts, (), (), options, is_einsum=True).to_text()


# What `torch.compiler.assume_constant_result` does, without importing PyTorch.
vars(einsum_recipe)["_dynamo_marked_constant"] = True


@lru_cache(maxsize=1024)
def read_recipe(text: str) -> Recipe:
    try:
        fields = {name: _frozen(value) for name, value in json.loads(text).items()}
        if fields.pop("version") != _VERSION:
            raise ProgramError("another version of Einsmith traced this graph: export it again")
        options = Options(**{name: _frozen(v) for name, v in fields.pop("options").items()})
        return Recipe(options=options, **fields)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ProgramError(f"this is not the recipe of an op: {text[:80]!r}") from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
