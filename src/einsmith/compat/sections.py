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
    return ", ".join(_described(tensor, tensor.name) for tensor in tensors)


def _described(tensor: Tensor, name: str) -> str:
    shape = [hint(size) for size in tensor.shape] or [1]
    return f"{re.sub(r'[^0-9A-Za-z_]', '_', name)}:{tensor.dtype}{shape}"


def section(source: Source, number: int, device: Device) -> str:
    name = f"template_op_kernel{number}"
    text = re.sub(rf"\b{source.name}\b", name, source.text)
    tensors = {each: each.name for each in source.arguments if isinstance(each, Tensor)}
    threads = source.warps * device.warp if device.is_gpu else 1
    blocks = hint(source.blocks) if device.is_gpu else 1
    extents = [f"blockIdx.x = {blocks}", f"threadIdx.x = {threads}"]
    opening = [f"// [thread_extent] {extent}" for extent in extents]
    if source.language in ("cuda", "hip"):
        text, tensors = _standing_alone(text, name, source, opening)
    else:
        start = re.search(rf"\b{name}\([^{{;]*\{{\n", text)
        assert start is not None, text
        text = text[: start.end()] + _lines(opening) + text[start.end() :]
        text = re.sub(r"\bes_(?=\w)", f"es_k{number}_", text) if number else text
    written = {tensor.name for tensor in source.written}
    inputs, outputs = (
        ", ".join(
            _described(*pair) for pair in tensors.items() if (pair[0].name in written) == side
        )
        for side in (False, True)
    )
    return f"// LOCAL: {name} -- {inputs} -> {outputs}\n\n{text.strip()}\n"


def _standing_alone(
    text: str, name: str, source: Source, opening: list[str]
) -> tuple[str, dict[Tensor, str]]:
    """CUDA C or HIP whose body needs only its tensors, and those in order with their names."""
    found = re.search(rf"^(.*\b{name})\((.*)\) \{{\n((?s:.*?))^\}}\n", text, re.MULTILINE)
    assert found is not None, text
    heading, listed, body = found.groups()
    written = {tensor.name for tensor in source.written}

    def place(pair: tuple[object, str]) -> tuple[int, str]:
        if isinstance(pair[0], Tensor):
            return pair[0].name in written, pair[0].name
        return 2, ""

    parameters, tensors, opening = [], {}, list(opening)
    for argument, declared in sorted(
        zip(source.arguments, listed.split(", "), strict=True), key=place
    ):
        kind, identifier = declared.replace(" __restrict__", "").rsplit(" ", 1)
        if isinstance(argument, FaultWord):
            opening.append(f"__shared__ int {identifier}[1];  // nothing reads it")
            continue
        parameters.append(declared)
        if isinstance(argument, Tensor):
            tensors[argument] = identifier
            if argument.dtype.bits < 32:
                # Under another signature it may be a `half*`, and the body works on bits.
                body = re.sub(rf"(?<![.\w]){identifier}\b", f"es_{identifier}_bits", body)
                opening.append(f"{kind} es_{identifier}_bits = ({kind}){identifier};")
    if helpers := _HELPER.findall(text[found.end() :]):
        members = "\n".join("static " + each.removeprefix("static ") for each, _ in helpers)
        opening += ["struct es_helpers {", indent(members.rstrip(), _INDENT), "};"]
        body = re.sub(rf"\b({'|'.join(each for _, each in helpers)})\(", r"es_helpers::\1(", body)
    directives = re.findall(r"^#.*\n", text[: found.start()], re.MULTILINE)
    kernel = f"{heading}({', '.join(parameters)}) {{\n{_lines(opening)}{body}}}\n"
    return "".join([*directives, kernel]), tensors


def _lines(lines: list[str]) -> str:
    return indent("\n".join(lines), _INDENT) + "\n"
