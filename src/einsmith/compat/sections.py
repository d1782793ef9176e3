"""One kernel of a saved file. Several share the file, and NNFusion cuts out a body on its own."""

from __future__ import annotations

import re
from collections.abc import Iterable
from textwrap import indent

from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.ir.walk import hint
from einsmith.targets.source import FaultWord, Source

_INDENT = "  "
_HELPER = re.compile(r"^(\S[^\n]*?\b(es_\w+)\([^\n]*\) \{\n.*?^\}\n)", re.MULTILINE | re.DOTALL)


def described(tensors: Iterable[Tensor]) -> str:
    return ", ".join(map(_described, tensors))


def _described(tensor: Tensor) -> str:
    name = tensor.name if tensor.name.isidentifier() else re.sub(r"\W", "_", tensor.name)
    return f"{name}:{tensor.dtype}{[hint(size) for size in tensor.shape] or [1]}"


def section(source: Source, number: int, device: Device) -> str:
    name = f"template_op_kernel{number}"
    text = re.sub(rf"\b{source.name}\b", name, source.text)
    inputs, outputs = _sides(source)
    blocks, threads = (hint(source.blocks), source.warps * device.warp) if device.is_gpu else (1, 1)
    extents = [f"// [thread_extent] blockIdx.x = {blocks}"]
    extents += [f"// [thread_extent] threadIdx.x = {threads}"]
    if source.language in ("cuda", "hip"):
        text = _standing_alone(text, name, source, extents)
    else:
        start = re.search(rf"\b{name}\([^{{;]*\{{\n", text)
        assert start is not None, text
        text = text[: start.end()] + _lines(extents) + text[start.end() :]
        text = re.sub(r"\bes_(?=\w)", f"es_k{number}_", text) if number else text
    return f"// LOCAL: {name} -- {described(inputs)} -> {described(outputs)}\n\n{text.strip()}\n"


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
        if isinstance(argument, FaultWord):
            opening.append(f"__shared__ int {identifier}[1];  // nothing reads it")
            continue
        parameters.append(declared[argument])
        if isinstance(argument, Tensor) and argument.dtype.bits < 32:
            # Under another signature it may be a `half*`, and the body works on bits.
            body = re.sub(rf"(?<![.\w]){identifier}\b", f"es_{identifier}_bits", body)
            opening.append(f"{kind} es_{identifier}_bits = ({kind}){identifier};")
    if helpers := _HELPER.findall(text[found.end() :]):
        members = "\n".join("static " + each.removeprefix("static ") for each, _ in helpers)
        opening += ["struct es_helpers {", indent(members.rstrip(), _INDENT), "};"]
        body = re.sub(rf"\b({'|'.join(each for _, each in helpers)})\(", r"es_helpers::\1(", body)
    directives = re.findall(r"^#.*\n", text[: found.start()], re.MULTILINE)
    kernel = f"{heading}({', '.join(parameters)}) {{\n{_lines(opening)}{body}}}\n"
    return "".join([*directives, kernel])


def _lines(lines: list[str]) -> str:
    return indent("\n".join(lines), _INDENT) + "\n"
