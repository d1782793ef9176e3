"""The header that an export's users include."""

from __future__ import annotations

from einsmith.export.spelling import Spelling, comment, element_type, listed, readable
from einsmith.export.templates import template
from einsmith.ir.expr import Tensor
from einsmith.runtime.launch_plan import LaunchPlan

_MODEL_ERRORS = """\
/* The file of weights is absent, truncated, damaged, or another export's. */
#define ES_ERROR_WEIGHTS ((es_status)9)
"""
_MODEL_FUNCTIONS = """
/* As `create`, with the path of {file}. `create`, and a path of NULL, look for that in the
 * working directory. The file is mapped, and must not be written while the handle lives. */
es_status {name}_open({name}_handle **handle, int {setting}, const char *weights);

/* Gives the handle's state, such as a cache, its first values again. It waits for the device. */
es_status {name}_reset({name}_handle *handle);
"""


def header(spelling: Spelling) -> str:
    package = spelling.package
    program = "\n".join(f"    {line}" for line in package.text.strip().splitlines())
    about = f"{package.name}, exported by Einsmith for {package.target}:\n\n{program}"
    fixed = [f"{n} == {kind}" for n, kind in package.signature.scalars if isinstance(kind, int)]
    if demands := conditions(package.plan) + fixed:
        about += "\n\nIt holds where:\n" + "\n".join(f"    {demand}" for demand in demands)
    for plan in package.preferred:
        about += f"\n\nThese arguments have kernels of their own:\n    {listed(plan.inputs)}"
    fields = [_tensor(spelling, tensor) for tensor in spelling.tensors]
    fields += [f"  {kind} {spelling.field(name)};" for name, kind in spelling.scalars.items()]
    setting = "device" if package.is_gpu else "threads"
    functions = _MODEL_FUNCTIONS.format(
        name=package.name, file=package.weights_name, setting=setting
    )
    return template(
        "header.h",
        name=package.name,
        about=comment(about),
        fields="\n".join(fields),
        setting=setting,
        errors=_MODEL_ERRORS * package.is_model,
        functions=functions * package.is_model,
        meaning="the GPU's index" if package.is_gpu else "how many to use, or 0 for all",
    )


def conditions(plan: LaunchPlan) -> list[str]:
    """What the run-time sizes must satisfy, in words."""
    ranges = (
        f"{symbol.name} is from 0 to {symbol.limit}"
        + (f", and a multiple of {symbol.multiple}" if symbol.multiple > 1 else "")
        for symbol in plan.symbols
    )
    return [*ranges, *map(readable, plan.assumptions)]


def _tensor(spelling: Spelling, tensor: Tensor) -> str:
    package, rank = spelling.package, len(tensor.shape)
    role = "read"
    if package.writes(tensor):
        role = "written" if tensor in spelling.fresh else "updated"
    layout = f"{tensor.dtype}[{', '.join(map(readable, tensor.shape))}]"
    if tensor.strides != Tensor.dense(tensor.name, tensor.dtype, tensor.shape).strides:
        layout += f" with strides ({', '.join(map(readable, tensor.strides))})"
    note = f"{tensor.name}, {role}: {layout}, at a multiple of {tensor.alignment} bytes."
    data = f"{'const ' * (role == 'read')}{element_type(tensor.dtype)} *data;"
    extents = f" int64_t shape[{rank}], strides[{rank}];" if rank else ""
    return f"{comment(note, '  ')}\n  struct {{ {data}{extents} }} {spelling.field(tensor.name)};"
