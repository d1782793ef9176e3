"""Exported ops, and the namespace that keeps them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from einsmith.api.op import Op, op
from einsmith.compat.autort.builtins import BUILT_IN
from einsmith.compat.autort.devices import default_target
from einsmith.compat.compute import run_time_dimensions, typed
from einsmith.compat.declarations import (
    Declaration,
    brief,
    named_sizes,
    read_declaration,
    sample_specs,
    with_sizes_bound,
)
from einsmith.compat.text_folder import TextFolder
from einsmith.errors import ProgramError, ShapeError
from einsmith.language.parse import parse
from einsmith.language.source import nearest
from einsmith.runtime.codec import FormatError, decoding

if TYPE_CHECKING:
    from einsmith.tune.report import TuningReport

_VERSION = 1
_MOST_LAYOUTS = 256
_EXPORTS = TextFolder("autort")
_NAME = re.compile(r"[^\W\d_]\w{0,63}")


class AutoRtOperator:
    """Called with its inputs in order. A size that has a name may change from call to call."""

    def __init__(self, ir: str, inputs: Iterable[str]) -> None:
        self.ir, self._declarations = ir, _declarations(inputs)
        names = list(self._declarations)
        text = with_sizes_bound(ir, self._declarations) if isinstance(ir, str) else ir
        self._parsed = parse(text, names, dialect="autort")
        self._specs = sample_specs(self._declarations)
        self._op = self._on(None)
        self._accepted: set[tuple[Any, ...]] = set()
        """The types and shapes of calls that have been checked against the declarations."""

    @property
    def inputs(self) -> list[str]:
        return [f"{name}={each}" for name, each in self._declarations.items()]

    @property
    def output(self) -> str:
        return self._parsed.outputs[0]

    def __call__(self, *args: Any, out: Any = None, extra: Sequence[Any] = ()) -> Any:
        """`extra` holds the scalars, in the order of their names."""
        layouts = tuple([(getattr(a, "dtype", None), getattr(a, "shape", None)) for a in args])
        if layouts not in self._accepted:
            self._check(layouts)
            if len(self._accepted) > _MOST_LAYOUTS:
                self._accepted.clear()
            self._accepted.add(layouts)
        return self._op(*args, *extra, out=out)

    def __repr__(self) -> str:
        return f"autort.export(ir={self.ir!r}, inputs={self.inputs})"

    def check_samples(self) -> None:
        """Finds a mistake at once, where the declarations say enough to."""
        sizes = [size for *_, size in named_sizes(self._declarations)]
        is_sampled = {size.name for size in sizes} == {size.name for size in sizes if size.sample}
        if is_sampled and not self._parsed.scalars:
            typed(self._parsed, self._specs)

    def tune(self, trials: int) -> TuningReport:
        scalars = dict.fromkeys(self._parsed.scalars, 1.0)
        return self._on(default_target()).tune({**self._specs, **scalars}, trials=trials)

    def _on(self, target: str | None) -> Op:
        dynamic = run_time_dimensions(self._declarations)
        text, names = self._parsed.text, list(self._declarations)
        return op(text, dialect="autort", inputs=names, dynamic=dynamic, target=target)

    def _check(self, layouts: tuple[Any, ...]) -> None:
        named: dict[str | None, tuple[int, str]] = {}
        declared = self._declarations.items()
        for (name, wanted), (dtype, shape) in zip(declared, layouts, strict=False):
            if dtype is None or shape is None:
                continue  # the op says what is wrong with it
            label, sizes = str(dtype).removeprefix("torch."), list(shape) or [1]
            pairs = list(zip(wanted.sizes, sizes, strict=False))
            fits = all(size.name or size.sample == actual for size, actual in pairs)
            if label != wanted.dtype or len(sizes) != len(wanted.sizes) or not fits:
                raise ShapeError(f"{name} was exported as {wanted}, but is {label}{sizes}")
            for size, actual in pairs:
                first, owner = named.setdefault(size.name, (actual, name))
                if size.name and first != actual:
                    raise ShapeError(f"{size.name} is {first} in {owner}, but {actual} in {name}")


def _declarations(inputs: Iterable[str]) -> dict[str, Declaration]:
    entries = [inputs] if isinstance(inputs, str) else inputs
    if not isinstance(entries, Iterable):
        raise ProgramError(
            f"inputs must be a list such as ['x=float32[N:64]'], not {brief(inputs)}"
        )
    declarations = {}
    for entry in entries:
        name, equals, form = entry.partition("=") if isinstance(entry, str) else ("", "", "")
        if not (equals and name.strip().isidentifier()):
            raise ProgramError(f"an input is written as x=float32[N:64, 8], not {brief(entry)}")
        if name.strip() in declarations:
            raise ProgramError(f"the input {name.strip()} is declared twice")
        declarations[name.strip()] = read_declaration(name.strip(), form)
    return declarations


class _Namespace:
    """Every op that any process has exported into this store, and the built-in ones."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        text = _EXPORTS.read(f"{name}.json") if _NAME.fullmatch(name) else None
        if text is None and name in BUILT_IN:
            vars(self)[name] = BUILT_IN[name]
            return BUILT_IN[name]
        if text is None:
            advice = nearest(name, dir(self), "Make it with autort.export, or the autort command.")
            raise AttributeError(f"no op has been exported as {name!r}. {advice}")
        with decoding(f"the op {name} in {_EXPORTS.folder}"):
            entry = json.loads(text)
            if entry["version"] != _VERSION:
                raise FormatError(f"another version of Einsmith saved {name}: export it again")
            found = vars(self)[name] = AutoRtOperator(entry["ir"], entry["inputs"])
        return found

    def __dir__(self) -> list[str]:
        exported = (name.removesuffix(".json") for name in _EXPORTS.names())
        return sorted({*vars(self), *BUILT_IN, *exported})


ops = _Namespace()


def export(
    ir: str | None = None,
    inputs: Iterable[str] = (),
    config: str | None = None,
    name: str | None = None,
    *,
    source: str | None = None,
) -> AutoRtOperator:
    """Makes an op, and keeps it as `ops.<name>`: by default its last output's name.

    `config="tune:20"` tries 20 candidates on `device()`. AutoRT's own schedules are passed over.
    """
    if source is not None or ir is None:
        raise ProgramError(
            "export takes ir=, a program of formulas: source= is C, which never runs"
        )
    operator = AutoRtOperator(ir, inputs)
    name = operator.output if name is None else name
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ProgramError(f"an op's name is a letter and up to 63 more, not {brief(name)}")
    trials = _trials(config)
    operator.check_samples()
    if trials:
        operator.tune(trials)
    entry = {"version": _VERSION, "ir": ir, "inputs": operator.inputs}
    _EXPORTS.write(f"{name}.json", json.dumps(entry) + "\n")
    setattr(ops, name, operator)
    return operator


def _trials(config: object) -> int:
    match config:
        case str() if found := re.fullmatch(r"\s*tune\s*:\s*([0-9]{1,9})\s*", config):
            return int(found[1])
        case None:
            return 0
        case str() if config.strip()[:1] in ("", "~", "{"):
            return 0
    raise ProgramError(f"config must be tune:N or a schedule of AutoRT's, not {brief(config)}")
