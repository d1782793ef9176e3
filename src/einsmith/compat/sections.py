"""One kernel of a saved file. Several share the file, and NNFusion cuts out a body on its own."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from textwrap import indent

from einsmith.codegen.source import ErrorFlag, Source, SourceModule
from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.ir.walk import hint
from einsmith.language.source import fresh_name

_INDENT = "  "
_SHARED = {"cuda": "__shared__", "hip": "__attribute__((shared))"}
_PROTOTYPE = re.compile(r"^\S.*\bes_\w+\(.*\);\n", re.MULTILINE)
_HELPER = re.compile(r"^(\S[^\n]*?\b(es_\w+)\([^\n]*\) \{\n.*?^\}\n)", re.MULTILINE | re.DOTALL)


def labels_of(source_module: SourceModule) -> dict[str, str]:
    """Each tensor's name in the file. NNFusion takes any with `input` or `output` for its own."""
    program = source_module.program
    labels = {tensor.name: tensor.name for tensor in (*program.inputs, *program.outputs)}
    made = {statement.tensor.name for statement in program.statements}
    taken = made | set(labels)
    for name in (t.name for source in source_module.launches for t in source.written):
        if name not in labels:
            is_kept = name in made and "put" not in name
            labels[name] = name if is_kept else fresh_name("mediate", taken)
    return labels


def described(tensors: Iterable[Tensor], labels: Mapping[str, str]) -> str:
    return ", ".join(f"{labels[t.name]}:{t.dtype}{[*map(hint, t.shape)] or [1]}" for t in tensors)


def section(source: Source, number: int, device: Device, labels: Mapping[str, str]) -> str:
    """The kernel under Antares's name for it, after its LOCAL line."""
    name = f"template_op_kernel{number}"
    text = re.sub(rf"\b{source.name}\b", name, source.text)
    blocks, threads = (hint(source.blocks), source.warps * device.warp) if device.is_gpu else (1, 1)
    extents = [f"// [thread_extent] blockIdx.x = {blocks}"]
    extents += [f"// [thread_extent] threadIdx.x = {threads}"]
    if source.language in _SHARED:
        text = _standing_alone(text, name, source, extents)
    else:
        start = re.search(rf"\b{name}\([^{{;]*\{{\n", text)
        assert start is not None, text
        text = text[: start.end()] + _lines(extents) + text[start.end() :]
        # Each kernel brings its own helpers, whose names would clash in one file.
        text = re.sub(r"\bes_(?=\w)", f"es_k{number}_", text) if number else text
    inputs, outputs = (described(side, labels) for side in _sides(source))
    return f"// LOCAL: {name} -- {inputs} -> {outputs}\n\n{text.strip()}\n"


def _sides(source: Source) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that a kernel only reads, and those that it writes, each sorted by name."""
    written = {tensor.name for tensor in source.written}
    tensors = sorted((a for a in source.arguments if isinstance(a, Tensor)), key=lambda a: a.name)
    return [t for t in tensors if t.name not in written], [t for t in tensors if t.name in written]


def _standing_alone(text: str, name: str, source: Source, extents: list[str]) -> str:
    """CUDA C or HIP whose body needs only its tensors, which it takes in Antares's order."""
    found = re.search(rf"^(.*\b{name})\((.*)\) \{{\n((?s:.*?))^\}}\n", text, re.MULTILINE)
    assert found is not None, text
    heading, listed, body = found.groups()
    declared = dict(zip(source.arguments, listed.split(", "), strict=True))
    inputs, outputs = _sides(source)
    parameters, opening = [], [*extents]
    for argument in dict.fromkeys([*inputs, *outputs, *source.arguments]):
        kind, identifier = declared[argument].replace(" __restrict__", "").rsplit(" ", 1)
        if isinstance(argument, ErrorFlag):
            opening.append(f"{_SHARED[source.language]} int {identifier}[1];  // nothing reads it")
            continue
        parameters.append(declared[argument])
        if isinstance(argument, Tensor) and argument.dtype.bits < 32:
            # Under another signature it may be a `half*`, and the body works on bits.
            body = re.sub(rf"(?<![.\w]){identifier}\b", f"es_{identifier}_bits", body)
            opening.append(f"{kind} es_{identifier}_bits = ({kind}){identifier};")
    if helpers := _HELPER.findall(text[found.end() :]):
        # Nothing may stand outside the body, and C++ allows functions there only in a struct.
        members = "\n".join("static " + each.removeprefix("static ") for each, _ in helpers)
        opening += ["struct es_helpers {", indent(members.rstrip(), _INDENT), "};"]
        body = re.sub(rf"\b({'|'.join(each for _, each in helpers)})\(", r"es_helpers::\1(", body)
    preamble = _PROTOTYPE.sub("", text[: found.start()]).rstrip()
    kernel = f"{heading}({', '.join(parameters)}) {{\n{_lines(opening)}{body}}}\n"
    return f"{preamble}\n{kernel}"


def _lines(lines: list[str]) -> str:
    return indent("\n".join(lines), _INDENT) + "\n"
