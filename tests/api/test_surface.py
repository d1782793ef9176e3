"""The public names and their signatures. A release may add to them, and never take any away.

After a deliberate addition: `python tests/api/test_surface.py > tests/api/surface.txt`.
"""

import dataclasses
import enum
import inspect
from importlib import import_module
from pathlib import Path

from einsmith.api.exported import Exported
from einsmith.api.exported_model import ExportedModel
from einsmith.api.model_report import ModelReport
from einsmith.api.options import PROVIDERS
from einsmith.torch.eager.sessions import Log
from einsmith.torch.gradients import Backward
from einsmith.tune.report import Status, Trial, TuningReport

MODULES = (
    "einsmith",
    "einsmith.plugin",
    "einsmith.conformance",
    "einsmith.torch",
    "einsmith.torch.compile",
    "einsmith.torch.ops",
    "einsmith.onnx.backend",
    "einsmith.compat.antares",
    "einsmith.compat.autort",
    "einsmith.compat.autort.utils",
)
RETURNED = {
    "es.load()": Exported,
    "es.load() of a model": ExportedModel,
    "model.tune()": ModelReport,
    "op.tune()": TuningReport,
    "trial": Trial,
    "trial.status": Status,
    "backward()": Backward,
    "use()": Log,
}
"""Classes that users meet only as results."""
NEVER_CONSTRUCTED = {
    "Op",
    "Model",
    "DeviceArray",
    "Exported",
    "ExportedModel",
    "ModelReport",
    "Report",
    "TuningReport",
    "Trial",
    "Backward",
    "Log",
}
OPAQUE = {"Emitter"}
"""A back end gets one from a function, and only hands it on."""


def parameters(function):
    """Names, kinds and defaults. Annotations are left out, since their spelling may change."""
    signature = inspect.signature(function)
    plain = (each.replace(annotation=each.empty) for each in signature.parameters.values())
    return str(inspect.Signature(list(plain)))


def members(kind):
    """What Einsmith's own classes give `kind`, by name."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("einsmith"):
            found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    return {name: value for name, value in found.items() if name[0] != "_" or name == "__call__"}


def lines(name, value):
    if isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(each.value for each in value)}"
    elif inspect.isclass(value) and value.__name__ in OPAQUE:
        yield f"class {name}"
    elif inspect.isclass(value) and value.__module__.startswith("einsmith"):
        is_built = dataclasses.is_dataclass(value) or "__init__" in vars(value)
        is_built &= value.__name__ not in NEVER_CONSTRUCTED
        is_built &= not getattr(value, "_is_protocol", False)
        yield f"class {name}{parameters(value) if is_built else ''}"
        if issubclass(value, Exception):
            yield f"{name} derives from {value.__base__.__name__}"
        for member, attribute in sorted(members(value).items()):
            yield from lines(f"{name}.{member}", attribute)
    elif inspect.isfunction(function := inspect.unwrap(getattr(value, "__func__", value))):
        yield f"{name}{parameters(function)}"
    else:
        yield name


def surface():
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            yield from lines(f"{module.__name__}.{name}", getattr(module, name))
    for name, kind in RETURNED.items():
        yield from lines(name, kind)
    yield f"providers: {', '.join(PROVIDERS)}"


def test_the_public_surface_is_the_promised_one():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_every_public_name_of_a_module_is_in_its_list():
    """Submodules aside, which Python adds as they are imported."""
    for module in map(import_module, ("einsmith", "einsmith.plugin", "einsmith.conformance")):
        names = (name for name, value in vars(module).items() if not inspect.ismodule(value))
        assert sorted(name for name in names if name[0] != "_") == sorted(module.__all__)


if __name__ == "__main__":
    print(*surface(), sep="\n")
