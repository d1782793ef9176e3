"""From a call's arguments, by position, name or mapping, to one tuple of values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from einsmith.api.options import suggestion
from einsmith.errors import ShapeError

Values: TypeAlias = tuple[Any, ...]
"""The arguments in order; then, where `out=` is passed, an array or None for each output."""

_SEQUENCES = (tuple, list)


@dataclass(frozen=True)
class Parameters:
    arguments: tuple[str, ...]
    scalars: frozenset[str]
    sizes: frozenset[str]
    """The scalars whose values set an extent."""
    updated: frozenset[str]
    """The inputs that scatters write."""
    outputs: tuple[str, ...]
    gives_tuple: bool
    is_model: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The name at each position of a call's values."""
        return self.arguments + self.outputs

    def arrange(self, args: Values, named: Mapping[str, Any], out: Any = None) -> Values:
        if len(args) == 1 and hasattr(args[0], "keys") and isinstance(args[0], Mapping):
            mapping = args[0]
            if twice := [name for name in named if name in mapping]:
                raise self._misfit(f"{twice[0]!r} is given twice")
            args, named = (), {**mapping, **named}
            if out is None and "out" not in self.arguments:
                out = named.pop("out", None)
        if named or len(args) != len(self.arguments):
            given = len(args)
            try:
                for name in self.arguments[given:]:
                    args += (named[name],)
            except KeyError:
                raise self._mismatch(given, named) from None
            if given + len(named) != len(self.arguments):
                raise self._mismatch(given, named)
        return args if out is None else args + self._outputs(args, out)

    def _mismatch(self, given: int, named: Mapping[str, Any]) -> ShapeError:
        rest = self.arguments[given:]
        if given > len(self.arguments):
            return self._misfit(f"{given} arguments were given")
        for name in named:
            if name in self.arguments[:given]:
                return self._misfit(f"{name!r} is given twice")
            if name in self.outputs and name not in rest:
                return self._misfit(f"{name!r} is an output: pass its array as out=")
            if name not in rest:
                hint = f" ({suggestion(name, rest)})" if rest else ""
                return self._misfit(f"there is no argument {name!r}{hint}")
        missing = [
            f"the scalar {name!r}" if name in self.scalars else repr(name)
            for name in rest
            if name not in named
        ]
        return self._misfit(f"no value was given for {', '.join(missing)}")

    def _outputs(self, args: Values, out: Any) -> Values:
        if isinstance(out, _SEQUENCES):
            arrays = list(out)
        elif isinstance(out, dict):
            for name in out:
                if name not in self.outputs:
                    hint = suggestion(name, self.outputs)
                    raise ShapeError(f"out= names {name!r}, which is not an output; {hint}")
            arrays = [out.get(name) for name in self.outputs]
        else:
            arrays = [out]
        if len(arrays) != len(self.outputs):
            raise ShapeError(
                f"out= holds {len(arrays)} array(s), but the outputs are"
                f" ({', '.join(self.outputs)}); give None for one that the op should allocate"
            )
        for position, name in enumerate(self.outputs) if self.updated else ():
            if name in self.arguments and arrays[position] is not None:
                if arrays[position] is not args[self.arguments.index(name)]:
                    raise ShapeError(f"{name!r} is updated in place, so out= cannot replace it")
                arrays[position] = None
        return tuple(arrays)

    def _misfit(self, problem: str) -> ShapeError:
        owner = "model" if self.is_model else "op"
        return ShapeError(f"{problem}; the {owner} takes ({', '.join(self.arguments)})")
