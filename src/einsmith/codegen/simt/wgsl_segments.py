"""A WGSL kernel in which a tensor that is too large for one binding takes several.

    w[es_launch.w + i]   ->   es_load_in_w(i), which picks the binding that holds that element

It rewrites the text, since only a launch knows how large a tensor of run-time sizes is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_DECLARATION = "@group(0) @binding({}) var<storage, read_write> {}: array<{}>;"


def segmented(text: str, binding: int, elements: int, further: range) -> str:
    """The tensor at `binding` keeps its first `elements` there, and `further` ones the rest."""
    pattern = re.escape(_DECLARATION).replace(r"\{\}", "{}").format(binding, r"(\w+)", "(.+)")
    found = re.search(pattern, text)
    assert found is not None
    name, element = found.groups()
    text = _through_accessors(text, name, element)
    parts = [name, *(f"es_segment_{place}" for place in further)]

    def chosen(function: re.Match[str]) -> str:
        heading, body = function.groups()
        lines = [f"{heading}\n  let es_whole = es_launch.{name} + offset;"]
        for number, part in enumerate(parts):
            test = f"if es_whole < {elements * (number + 1)} " * (part != parts[-1])
            own = re.sub(rf"\b{name}\[", f"{part}[", body)
            start = f"let es_at = es_whole - {elements * number};"
            lines.append(f"  {'else ' * bool(number)}{test}{{\n  {start}\n{own}\n  }}")
        return "\n".join([*lines, "}\n"])

    accessor = rf"(fn es_\w+_in_{name}\(.*?)\n  let es_at = [^\n]*\n(.*?)\n\}}\n"
    text = re.sub(accessor, chosen, text, flags=re.DOTALL)
    added = (
        _DECLARATION.format(at, part, element) for at, part in zip(further, parts[1:], strict=True)
    )
    return "\n".join([*added, text])


def _through_accessors(text: str, name: str, element: str) -> str:
    """The plain loads and stores of a tensor, as calls like those of `wgsl_memory`."""
    opening = f"{name}[es_launch.{name} + "
    if opening not in text:
        return text
    for start in reversed([each.start() for each in re.finditer(rf"\b{re.escape(opening)}", text)]):
        stop = next(_closings(text, start + len(opening)))
        offset, rest = text[start + len(opening) : stop], text[stop + 1 :]
        if rest.startswith(" = "):
            value, rest = rest.removeprefix(" = ").split(";", 1)
            text = f"{text[:start]}es_store_in_{name}({offset}, {value});{rest}"
        else:
            text = f"{text[:start]}es_load_in_{name}({offset}){rest}"
    place = f"  let es_at = es_launch.{name} + offset;"
    return (
        f"{text}\nfn es_load_in_{name}(offset: i32) -> {element} {{\n{place}\n"
        f"  return {name}[es_at];\n}}\n"
        f"\nfn es_store_in_{name}(offset: i32, value: {element}) {{\n{place}\n"
        f"  {name}[es_at] = value;\n}}\n"
    )


def _closings(text: str, start: int) -> Iterator[int]:
    """Where a square bracket closes that was opened before `start`."""
    depth = 0
    for at in range(start, len(text)):
        depth += {"[": 1, "]": -1}.get(text[at], 0)
        if depth < 0:
            yield at
