"""The header that an export's users include."""

from __future__ import annotations

from einsmith.export.spelling import Spelling, comment, element_type, readable
from einsmith.export.templates import template
from einsmith.ir.expr import Tensor
from einsmith.runtime.launch_plan import LaunchPlan


def header(spelling: Spelling) -> str:
    package = spelling.package
    program = "\n".join(f"    {line}" for line in package.text.strip().splitlines())
    about = f"{package.name}, exported by Einsmith for {package.target}:\n\n{program}"
    fixed = [f"{n} == {kind}" for n, kind in package.signature.scalars if isinstance(kind, int)]
    if demands := conditions(package.plan) + fixed:
        about += "\n\nIt holds where:\n" + "\n".join(f"    {demand}" for demand in demands)
    fields = [_tensor(spelling, tensor) for tensor in spelling.tensors]
    fields += [f"  {kind} {spelling.field(name)};" for name, kind in spelling.scalars.items()]
    return template(
        "header.h",
        name=package.name,
        about=comment(about),
        fields="\n".join(fields),
        setting="device" if package.is_gpu else "threads",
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
        role = "written" if tensor in package.fresh else "updated"
    layout = f"{tensor.dtype}[{', '.join(map(readable, tensor.shape))}]"
    if tensor.strides != Tensor.dense(tensor.name, tensor.dtype, tensor.shape).strides:
        layout += f" with strides ({', '.join(map(readable, tensor.strides))})"
    note = f"{tensor.name}, {role}: {layout}, at a multiple of {tensor.alignment} bytes."
    data = f"{'const ' * (role == 'read')}{element_type(tensor.dtype)} *data;"
    extents = f" int64_t shape[{rank}], strides[{rank}];" if rank else ""
    return f"{comment(note, '  ')}\n  struct {{ {data}{extents} }} {spelling.field(tensor.name)};"
