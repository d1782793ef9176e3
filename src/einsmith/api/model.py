"""`es.model`: a whole network that compiles itself for the arrays that it is called on."""

from __future__ import annotations

import os
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from einsmith.api.inspection import Inspection, inspect, library_of, regular
from einsmith.api.library import HOST, Array, Location
from einsmith.api.model_calls import Loaded, ModelCalls, as_array, dense_like, model_parameters
from einsmith.api.options import Options, check_options, suggestion
from einsmith.api.parameters import Parameters, Values
from einsmith.errors import ProgramError, ShapeError, TargetError
from einsmith.graph.source import ModelSource, Port, TracedSource
from einsmith.language.source import fresh_name
from einsmith.runtime.bind_plan import reset_state
from einsmith.runtime.error_flags import synchronize
from einsmith.runtime.locks import Lock
from einsmith.text import Listing

if TYPE_CHECKING:
    from pathlib import Path

    from einsmith.api.model_build import ModelBuild
    from einsmith.api.model_builds import ModelBuilds
    from einsmith.api.model_report import ModelReport
    from einsmith.runtime.layout import Sizes

_MOST_DISPATCHERS = 256


def model(
    source: Any,
    /,
    *examples: Any,
    target: str | None = None,
    dynamic: bool | Mapping[str, Sequence[int]] | None = None,
    providers: Iterable[str] | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    **named_examples: Any,
) -> Model:
    """Reads a model. Nothing is compiled until it meets its arguments.

    `source` is an `.onnx` or `.pt2` file, an `onnx.ModelProto`, an `ExportedProgram`, or an
    `nn.Module` with examples of its arguments. The options are those of `es.op`. A `.pt2` file can
    run code when it is read, as a pickle can.
    """
    from einsmith.api.model_sources import read_source

    checked = partial(
        check_options,
        target=target,
        providers=providers,
        precision=precision,
        deterministic=deterministic,
        config=None,
    )
    checked((), dynamic=None)  # before the reading, which may take long
    read = read_source(source, examples, named_examples)
    options = checked([port.name for port in read.inputs], dynamic=dynamic)
    source = os.path.abspath(source) if isinstance(source, str | os.PathLike) else source
    return Model(read, options, (source, examples, named_examples))


class _NeedsValues(Exception):
    """A build has turned out to depend on an input's values, which calls must be told apart by."""


class _BuildingCalls(ModelCalls):
    """The calls that name the same optional inputs, and agree in the values of those `pinned`."""

    def __init__(self, owner: Model, parameters: Parameters, pinned: Sequence[str]) -> None:
        super().__init__(parameters, owner._dtypes)
        # With no cycle, a model that is dropped frees its weights at once.
        self._owner, self._pinned = weakref.proxy(owner), pinned

    def _find(self, inspection: Inspection, values: Values) -> Loaded:
        found: Loaded = self._owner._load(self._pinned, inspection, values)
        return found


class Model:
    """Made by `es.model`. Methods take the arguments by position, by name or as one mapping."""

    def __init__(
        self, source: ModelSource, options: Options | None = None, origin: Any = None
    ) -> None:
        from einsmith.api.model_build import SharedBuffers

        self._source, self._options, self._origin = source, options or Options(), origin
        self._flatten = source.flatten if isinstance(source, TracedSource) else None
        self._inputs = tuple(port.name for port in source.inputs)
        self._ports = {port.name: port for port in source.inputs}
        for name, values in source.defaults.items():
            self._ports[name] = Port(name, values.dtype.name, (None,) * values.ndim)
        taken = set(self._ports)
        self._outputs = tuple(fresh_name(port.name, taken) for port in source.outputs)
        """Unlike a model's own, these differ from each other and from the inputs."""
        self._dtypes = {name: port.dtype for name, port in self._ports.items()}
        self._shared = SharedBuffers()
        self._places: dict[Location, ModelBuilds] = {}
        self._pinned: tuple[str, ...] = ()
        self._dispatchers: dict[Hashable, ModelCalls] = {}
        self._lock = Lock()

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the arguments, in positional order."""
        return self._inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._source.outputs)

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """One output is given alone, and several as a tuple."""
        if not named and len(args) == len(self._inputs) and not self._pinned:
            calls = self._dispatchers.get(())
            if calls and all(map(library_of, args)):
                try:
                    return calls(*args, out=out)
                except _NeedsValues:
                    pass
        if "out" in self._ports and out is not None:
            named, out = {**named, "out": out}, None
        parameters, values = self._arrange(args, named)
        while True:
            pinned = self._pinned
            given = dict(zip(parameters.arguments, values, strict=True))
            known = (_values_of(given, name).tobytes() for name in pinned if name in given)
            key = (*parameters.arguments[len(self._inputs) :], *known)
            if (calls := self._dispatchers.get(key)) is None:
                if len(self._dispatchers) >= _MOST_DISPATCHERS:
                    self._dispatchers = {}
                calls = self._dispatchers[key] = _BuildingCalls(self, parameters, pinned)
            try:
                return calls(*values, out=out)
            except _NeedsValues:
                self._dispatchers.pop(key, None)

    def tune(
        self,
        /,
        *args: Any,
        seconds: float = 60.0,
        retune: bool = False,
        progress: bool | None = None,
        **named: Any,
    ) -> ModelReport:
        """Shares `seconds` among the kernels of a call. Later calls and processes use the winners.

        Kernels that are tuned already are left out, unless `retune`.
        """
        from einsmith.api.model_report import report_of
        from einsmith.graph.tuning import tune_all
        from einsmith.tune.budget import Budget

        Budget.start(seconds, None)
        options = ("seconds", "retune", "progress")
        inspection, values = self._inspect("tune", args, named, options)
        with self._lock:
            builds = self._builds(inspection.place)
            _ = builds.context.driver  # an absent device is refused before anything is built
            build = builds.for_example(*_request(inspection, values))
            build.compile()
            try:
                tune_all(build.kernels, float(seconds or 60), bool(retune), progress)
            finally:
                build.forget_plan()
                self._dispatchers = {}
            build.compile()
        return report_of(build)

    def explain(self, /, *args: Any, **named: Any) -> str:
        """The kernels that a call would run, and why: fusion, mappings, tiles and the roofline."""
        from einsmith.api.model_report import explain

        return Listing(explain(self._build_for(*self._inspect("explain", args, named))[0]))

    def source(self, /, *args: Any, **named: Any) -> str:
        """The generated source of each distinct kernel that a call would run."""
        build, _ = self._build_for(*self._inspect("source", args, named))
        return Listing("\n\n".join(kernel.summary().source for kernel in build.kernels))

    def export(
        self, folder: str | os.PathLike[str], /, *args: Any, name: str = "model", **named: Any
    ) -> Path:
        """Writes a C library and a file of weights, which `es.load` can open too.

        It takes arguments like these, with any sizes that the model declares or `dynamic` lists.
        """
        from einsmith.api.exported import folder_path
        from einsmith.api.exported_model import package_of
        from einsmith.export.folder import require_exportable, write_package
        from einsmith.export.spelling import check_name

        path, name = folder_path(folder), check_name(name)
        inspection, values = self._inspect("export", args, named, ("name",))
        with self._lock:
            builds = self._builds(inspection.place)
            require_exportable(builds.context.target)
            package = package_of(builds.for_export(*_request(inspection, values)), name)
            self._dispatchers = {}
        write_package(path, package, builds.context.device)
        return path

    def reset(self) -> None:
        """Gives the state, such as a cache, the values that it had when the model was read."""
        synchronize()
        for state in self._shared.states.values():
            reset_state(state)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, p)) for p in (self._source.inputs, self._source.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has what the model was read from, and none of the state that calls have left."""
        return _restore, (self._origin, vars(self._options))

    def _arrange(self, args: Values, named: Mapping[str, Any]) -> tuple[Parameters, Values]:
        if self._flatten and (flat := self._flatten(args, named)) is not None:
            args, named = tuple(flat), {}
        keys = [*named, *(args[0] if len(args) == 1 and isinstance(args[0], Mapping) else ())]
        optional = [name for name in self._source.defaults if name in keys]
        parameters = model_parameters([*self._inputs, *optional], self._outputs)
        pairs = zip(parameters.arguments, parameters.arrange(args, named), strict=False)
        return parameters, tuple(as_array(name, x, self._dtypes[name]) for name, x in pairs)

    def _inspect(
        self, method: str, args: Values, named: Mapping[str, Any], options: Sequence[str] = ()
    ) -> tuple[Inspection, Values]:
        for name in named if len(args) == len(self._inputs) else ():
            if name not in self._ports and not self._flatten:
                advice = f"; {suggestion(name, options)}" if options else ""
                raise ProgramError(f"{method} has no option {name!r}{advice}")
        parameters, values = self._arrange(args, named)
        values = regular(parameters, values)
        return inspect(parameters, values), values

    def _load(self, pinned: Sequence[str], inspection: Inspection, values: Values) -> Loaded:
        build, sizes = self._build_for(inspection, values)
        context, place = build.context, inspection.place
        if build.pinned.keys() - pinned:
            self._pinned = tuple(dict.fromkeys([*self._pinned, *build.pinned]))
            raise _NeedsValues
        if place != HOST and (
            context.target == "cuda:interpreter" or context.device.target != place.kind
        ):
            raise TargetError(
                f"the arguments are on {place}, but the target is {context.target!r}:"
                " move them with .cpu() or .numpy(), or leave out target="
            )
        driver = context.driver
        with self._lock:
            return build.plan.at(sizes), driver, sizes

    def _build_for(self, inspection: Inspection, values: Values) -> tuple[ModelBuild, Sizes]:
        with self._lock:
            return self._builds(inspection.place).for_call(*_request(inspection, values))

    def _builds(self, place: Location) -> ModelBuilds:
        from einsmith.api.model_builds import ModelBuilds
        from einsmith.kernel_cache.context import BuildContext

        options = self._options
        target = options.target or place.kind
        place = Location(target, options.index if place == HOST else place.index)
        if place not in self._places:
            context = BuildContext.on(
                target,
                place.index,
                providers=options.providers,
                tf32=options.tf32,
                deterministic=options.deterministic,
            )
            self._places[place] = ModelBuilds(
                self._source, self._ports, self._outputs, options, context, self._shared
            )
        return self._places[place]


def _request(inspection: Inspection, values: Values) -> tuple[Any, Any]:
    given = {name: values[position] for name, position in inspection.positions.items()}
    return [*map(dense_like, inspection.signature.inputs)], partial(_values_of, given)


def _values_of(given: Mapping[str, Any], name: str) -> Array:
    array = np.asarray(given[name]) if isinstance(given[name], np.generic) else given[name]
    library = library_of(array)
    if library is None or not library.has_data(array):
        raise ShapeError(
            f"the model's shapes depend on the values of {name}, so it must be an array"
        )
    found = library.to_numpy(array)
    return np.array(found, found.dtype.newbyteorder("="), order="C")


def _restore(origin: Any, options: Mapping[str, Any]) -> Model:
    """Pickles name this function, so it must keep its module, name and parameters."""
    from einsmith.api.model_sources import read_source

    return Model(read_source(*origin), Options(**options), origin)
