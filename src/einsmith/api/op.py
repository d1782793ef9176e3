"""`es.op`: a program that compiles itself for the arrays that it is called on."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from einsmith.api.dispatch import CallDispatcher
from einsmith.api.inspection import Inspection, inspect, regular, samples
from einsmith.api.library import HOST
from einsmith.api.options import Options, check_options, suggestion
from einsmith.api.parameters import Parameters, Values
from einsmith.api.recipe import OpRecipe, read_recipe
from einsmith.errors import ProgramError, TargetError
from einsmith.language.parse import Parsed, parse
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.runtime.locks import Lock
from einsmith.text import Listing

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from einsmith.api.frameworks import Framework
    from einsmith.api.tuning import Tuning
    from einsmith.api.variant import Variant
    from einsmith.api.variant_cache import VariantCache
    from einsmith.backends.driver import Driver
    from einsmith.runtime.layout import Sizes
    from einsmith.tune.progress import Show
    from einsmith.tune.report import TuningReport

_TUNING_OPTIONS = (
    *("seconds", "trials", "preselected", "progress", "out"),
    *("in_process", "builders", "devices", "cluster", "server"),
)

_ops: weakref.WeakSet[Op] = weakref.WeakSet()
"""Every live op, so that each hears of a new winner."""
_ops_lock = Lock()
_tunings = 0


def op(
    text: str,
    *,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    target: str | None = None,
    dynamic: bool | Mapping[str, Sequence[int]] | None = None,
    providers: Iterable[str] | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    config: str | None = None,
    dialect: str = "einsmith",
) -> Op:
    """Parses a program. Nothing is compiled until the op meets its arguments.

    `inputs` orders the positional arguments, and `outputs` makes the result a tuple. `target`
    defaults to where the arguments live. `dynamic={"a": [0]}` makes those dimensions run-time
    sizes. `config` pins the winner of an earlier `tune`. `dialect` may be `antares` or `autort`.
    """
    parsed = parse(text, inputs, outputs, dialect)
    options = check_options(
        [name for name in parsed.arguments if name not in parsed.scalars],
        target=target,
        dynamic=dynamic,
        providers=providers,
        precision=precision,
        deterministic=deterministic,
        config=config,
        dialect=dialect,
    )
    named_alone = isinstance(outputs, str) and len(parsed.outputs) == 1
    return Op(parsed, options, gives_tuple=outputs is not None and not named_alone)


class Op(CallDispatcher):
    """Made by `es.op`. Methods take the arguments by position or as one mapping."""

    def __init__(self, parsed: Parsed, options: Options, gives_tuple: bool) -> None:
        super().__init__(
            Parameters(
                arguments=parsed.arguments,
                scalars=frozenset(parsed.scalars),
                sizes=frozenset(parsed.sizes),
                updated=frozenset(parsed.updated),
                outputs=parsed.outputs,
                gives_tuple=gives_tuple,
            )
        )
        self._parsed = parsed
        self._options = options
        self._recipe = OpRecipe(parsed.text, parsed.listed, parsed.outputs, options).to_text()
        self._families: dict[Hashable, VariantCache] = {}
        with _ops_lock:
            _ops.add(self)

    @property
    def text(self) -> str:
        return self._parsed.text

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensor and scalar arguments, in positional order."""
        return self._parsed.arguments

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._parsed.outputs

    def tune(
        self,
        /,
        *args: Any,
        seconds: float | None = None,
        trials: int | None = None,
        preselected: bool = False,
        progress: Show | bool | None = None,
        in_process: bool = False,
        builders: int | None = None,
        devices: Iterable[int | str] | str | None = None,
        cluster: Any = None,
        server: str | None = None,
        out: Any = None,
        **unknown: Any,
    ) -> TuningReport:
        """Searches for a faster kernel, which later calls and later processes then use.

        It measures on the arguments' device, on this machine's `devices`, on the workers of a Dask
        `cluster`, or through the service at the URL `server`.
        """
        from einsmith.api.tuning import Venue
        from einsmith.tune.budget import Budget

        inspection, values = self._inspect("tune", args, out, unknown, _TUNING_OPTIONS)
        venue = Venue(bool(in_process), builders, devices, cluster, server)
        budget = Budget.start(seconds, trials)
        tuning = self._tuning_for(inspection, values)
        report = tuning.at(venue, budget, preselected, progress)
        if not venue.is_remote:
            with self._lock:
                variant, _ = self._choose(inspection, values)
                _ = variant.artifact  # so that a later process finds the winner built
                self._family(inspection).keep(variant, inspection.signature)
        return report

    def explain(self, /, *args: Any, out: Any = None, **unknown: Any) -> str:
        """The kernels that a call would run, and why: fusion, mappings, tiles and the roofline."""
        from einsmith.api.explanation import explain

        return Listing(explain(self._variant_for(*self._inspect("explain", args, out, unknown))))

    def source(self, /, *args: Any, out: Any = None, **unknown: Any) -> str:
        """The generated source of every kernel that a call would run."""
        _, source_module = self._variant_for(*self._inspect("source", args, out, unknown)).plan
        return Listing("\n\n".join(launch.text for launch in source_module.launches))

    def export(
        self,
        folder: str | PathLike[str],
        /,
        *args: Any,
        name: str = "op",
        out: Any = None,
        **unknown: Any,
    ) -> Path:
        """Writes a C library for arguments like these, which `es.load` can open too."""
        from einsmith.api.exported import export

        variant = self._exported_variant(*args, out=out, **unknown)
        return export(folder, name, variant, self._parameters)

    def _exported_variant(self, /, *args: Any, out: Any = None, **unknown: Any) -> Variant:
        """For a launcher in C: only the sizes that `dynamic=` names are left to run time."""
        inspection, values = self._inspect("export", args, out, unknown, ("name", "out"))
        with self._lock:
            variant, _ = self._choose(inspection, values, opens_scalars=False)
            if self._options.dynamic is None and variant.signature.symbols:
                variant = self._family(inspection).fixed(inspection.signature)
            elif self._options.dynamic:
                self._family(inspection).keep(variant, inspection.signature)
        return variant

    def _variant(self, /, *args: Any, out: Any = None, **unknown: Any) -> Variant:
        """For Einsmith's own tools: the program, plan and artifact that a call would use."""
        return self._variant_for(*self._inspect("variant", args, out, unknown))

    def _tuning(self, /, *args: Any, out: Any = None, **unknown: Any) -> Tuning:
        """For Einsmith's own tools: what `tune` would work on. It needs no device."""
        return self._tuning_for(*self._inspect("tuning", args, out, unknown))

    def __repr__(self) -> str:
        dialect = self._parsed.dialect
        option = "" if dialect == Options.dialect else f", dialect={dialect!r}"
        return f"es.op({self.text!r}{option})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._recipe, self._parameters.gives_tuple)

    def _through(self, tracer: Framework, values: Values) -> Any:
        return tracer.call(self._recipe, self._parameters, values)

    def _load(self, inspection: Inspection, values: Values) -> tuple[LaunchPlan, Driver, Sizes]:
        variant, sizes = self._choose(inspection, values)
        context = variant.context
        if inspection.place != HOST and (
            context.target == "cuda:interpreter" or context.device.target != inspection.place.kind
        ):
            raise TargetError(
                f"the arguments are on {inspection.place}, but the target is {context.target!r}:"
                " move them with .cpu() or .numpy(), or leave out target="
            )
        executable = variant.executable
        self._family(inspection).keep(variant, inspection.signature)
        return LaunchPlan.of(executable.artifact), executable.driver, sizes

    def _inspect(
        self,
        method: str,
        args: Values,
        out: Any,
        unknown: Mapping[str, Any],
        options: Sequence[str] = ("out",),
    ) -> tuple[Inspection, Values]:
        for name in unknown:
            if name in self.inputs:
                advice = f"pass arguments by position or as one mapping, as in {{{name!r}: ...}}"
            else:
                advice = suggestion(name, options)
            raise ProgramError(f"{method} has no option {name!r}; {advice}")
        values = regular(self._parameters, self._parameters.arrange(args, {}, out))
        return inspect(self._parameters, values), values

    def _tuning_for(self, inspection: Inspection, values: Values) -> Tuning:
        from einsmith.api.tuning import Tuning

        place, drawn = inspection.place, partial(samples, inspection, values)
        target = self._options.target or place.kind
        call = inspection.signature
        return Tuning(self._parsed, self._options, target, place.index, call, drawn, _announce)

    def _variant_for(self, inspection: Inspection, values: Values) -> Variant:
        with self._lock:
            return self._choose(inspection, values)[0]

    def _choose(
        self, inspection: Inspection, values: Values, opens_scalars: bool = True
    ) -> tuple[Variant, Sizes]:
        family = self._family(inspection)
        return family.choose(
            inspection.signature, partial(samples, inspection, values), opens_scalars
        )

    def _family(self, inspection: Inspection) -> VariantCache:
        place, call = inspection.place, inspection.signature
        key = (
            place,
            *((tensor.dtype, len(tensor.shape)) for tensor in call.inputs),
            *("int" if isinstance(kind, int) else kind for _, kind in call.scalars),
        )
        if key not in self._families:
            from einsmith.api.variant import OpContext
            from einsmith.api.variant_cache import VariantCache
            from einsmith.backends.registry import device_for

            target = self._options.target or place.kind
            index = self._options.index if place == HOST else place.index
            context = OpContext.of(
                self._parsed, self._options, target, index, device_for(target, index)
            )
            self._families[key] = VariantCache(context, call)
        return self._families[key]

    def _hear_of(self, tuned: str) -> None:
        """Takes note of a new record in the family that `tuned` names."""
        for family in list(self._families.values()):
            if family.tuning_records.family == tuned:
                with self._lock:
                    family.tuning_records.refresh()
                    self._forget_calls()


def tuning_count() -> int:
    """How many new records this process has made, for those who keep kernels of their own."""
    return _tunings


def _announce(family: str) -> None:
    global _tunings
    with _ops_lock:
        everyone, _tunings = list(_ops), _tunings + 1
    for each in everyone:
        each._hear_of(family)


def _restore(recipe: str, gives_tuple: bool) -> Op:
    """Pickles name this function, so it must keep its module, name and parameters."""
    saved = read_recipe(recipe)
    parsed = parse(saved.text, saved.inputs, saved.outputs, saved.options.dialect)
    return Op(parsed, saved.options, gives_tuple)
