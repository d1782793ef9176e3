"""An op as one string, which is how a pickle or a traced PyTorch graph holds it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import lru_cache

from einsmith.api.options import Options
from einsmith.errors import ProgramError
from einsmith.language.einsum import EinsumPath
from einsmith.runtime.codec import as_tuples, require_version

_VERSION = 1


@dataclass(frozen=True)
class OpRecipe:
    """Its fields, and those of `Options`, are a stored format."""

    text: str
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...]
    options: Options
    is_einsum: bool = False
    """Whether `text` holds subscripts, whose program depends on the operands' shapes."""
    path: EinsumPath = None

    def to_text(self) -> str:
        fields = asdict(self)
        if self.path is None:
            del fields["path"]
        return json.dumps({"version": _VERSION, **fields})


def einsum_recipe(subscripts: str, target: str | None, tf32: bool, path: EinsumPath = None) -> str:
    options = Options(target=target, tf32=tf32)
    return OpRecipe(subscripts, (), (), options, is_einsum=True, path=path).to_text()


# What `torch.compiler.assume_constant_result` does, without importing PyTorch.
vars(einsum_recipe)["_dynamo_marked_constant"] = True


@lru_cache(maxsize=1024)
def read_recipe(text: str) -> OpRecipe:
    try:
        fields = {name: as_tuples(value) for name, value in json.loads(text).items()}
        require_version(fields.pop("version"), _VERSION, "the saved op")
        options = Options(**{name: as_tuples(v) for name, v in fields.pop("options").items()})
        return OpRecipe(options=options, **fields)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ProgramError(f"this is not the recipe of an op: {text[:80]!r}") from None
