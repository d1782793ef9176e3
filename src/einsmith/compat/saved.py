"""Antares's saved source: a header that says what was asked for, the kernels, and a trailer."""

from __future__ import annotations

import re
from dataclasses import dataclass

from einsmith.compat.backends import AntaresBackend
from einsmith.compat.compute import Compute
from einsmith.compat.sections import described, labels_of, section
from einsmith.errors import Error

RULE = "// " + "-" * 75

_TRAILER = re.compile(r"^// Saved Perf = .*", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Saved:
    backend: str
    config: str | None
    compute: str
    kernels: str
    """Their text, without its spacing."""
    trailer: str


def render(compute: Compute, backend: AntaresBackend, config: str | None = None) -> str:
    """The source that a call would run, or that `config` gives. Nothing is built."""
    variant = compute.op(backend.or_stand_in(), config)._variant(compute.inputs)
    chosen, source_module = variant.plan
    is_default = config is None and variant.record is None
    labels = labels_of(source_module)
    inputs, outputs = (described(t, labels) for t in (compute.sources, compute.program.outputs))
    header = (
        f"// GLOBALS: {inputs} -> {outputs}\n"
        f"// BACKEND: {backend.name} (default)\n"
        f"// CONFIG: {'null' if is_default else chosen.to_text()}\n"
        f"// COMPUTE_V1: {compute.text}\n"
    )
    # A kernel that only checks indices has nobody to tell here. Every access is masked anyway.
    kernels = [source for source in source_module.launches if source.written]
    device = variant.context.device
    sections = (section(source, number, device, labels) for number, source in enumerate(kernels))
    return header + "".join(f"\n{RULE}\n{text}" for text in sections)


def trailer(
    seconds: float = -1.0, step: int = 0, planned: int = -1, completed: int | None = None
) -> str:
    """What follows the source of a job that is queued, being tuned, or `completed` in so many."""
    text = f"\n// Saved Perf = {seconds:.6e} sec / run; Step Produced = {step};"
    text += f" Planned Steps = {planned};"
    if completed is not None:
        text += f"\n// Antares Tuning Completed in {completed} steps."
    return text


def read_saved(text: str, name: str) -> Saved:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    fields = {}
    for label in ("BACKEND", "CONFIG", "COMPUTE_V1"):
        # Antares writes a program of several lines as it is, with their backslashes.
        found = re.search(rf"^[ \t]*// {label}: ((?:.*\\\n)*.*)", text, re.MULTILINE)
        if found is None and label != "CONFIG":
            raise Error(f"{name} is not what `antares save` writes: it has no `// {label}:` line")
        fields[label] = found[1].strip() if found else ""
    ending = _TRAILER.search(text)
    body = text[: ending.start()] if ending else text
    return Saved(
        backend=fields["BACKEND"].partition(" ")[0],
        config=None if fields["CONFIG"] in ("", "null") else fields["CONFIG"],
        compute=fields["COMPUTE_V1"],
        kernels=" ".join(body.partition("// LOCAL: ")[2].split()),
        trailer="\n" + ending[0].rstrip() if ending else "",
    )
