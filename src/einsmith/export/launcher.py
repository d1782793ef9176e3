"""The launcher in C: its guards, its workspace and its error messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from einsmith.errors import TargetError
from einsmith.export.launches import Launches
from einsmith.export.spelling import Spelling, readable, string
from einsmith.export.templates import template
from einsmith.ir.expr import Sym, Tensor


def launcher(spelling: Spelling, launches: Launches) -> str:
    artifact = spelling.package.artifact
    members = [spelling.symbol(symbol) for symbol in artifact.symbols]
    members.append(f"es_starts[{len(artifact.slots) + 1}]")
    return template(
        "launcher.c",
        name=spelling.name,
        device=launches.device,
        kernel_count=str(len(artifact.kernels)),
        tensor_count=str(len(spelling.tensors)),
        slot_count=str(len(artifact.slots)),
        kernels="\n".join(launches.declarations()),
        open=launches.opening(),
        launches=_body(launches.statements()),
        symbols=_body(f"int64_t {member};" for member in members),
        views=_body(_views(spelling)),
        measure=_body([*_symbols(spelling), *_guards(spelling), *_workspace(spelling)]),
        check=_body(_checks(spelling)),
        prepare=_body(_layouts(spelling)),
        faults=_body(_faults(spelling)),
    )


def _body(lines: Iterable[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def _views(spelling: Spelling) -> Iterator[str]:
    for position, tensor in enumerate(spelling.tensors):
        given = f"arguments->{spelling.field(tensor.name)}"
        written = int(spelling.package.writes(tensor))
        facts = f"{len(tensor.shape)}, {tensor.dtype.itemsize}, {tensor.alignment}, {written}"
        layout = f"{given}.shape, {given}.strides" if tensor.shape else "NULL, NULL"
        yield f"tensors[{position}] = (es_tensor){{{string(tensor.name)}, {given}.data, {facts},"
        yield f"    {layout}}};"


def _symbols(spelling: Spelling) -> Iterator[str]:
    """Reads each symbol from the first dimension, or else the first stride, that it stands for."""
    fresh, found = spelling.package.fresh, dict[Sym, tuple[str, str]]()
    supplied = [(n, tensor) for n, tensor in enumerate(spelling.tensors) if tensor not in fresh]
    for n, tensor in supplied:
        for dim, size in enumerate(tensor.shape):
            if isinstance(size, Sym):
                found.setdefault(size, ("ES_ERROR_SHAPE", f"tensors[{n}].shape[{dim}]"))
    for n, tensor in supplied:
        for dim, size in enumerate(tensor.strides):
            if isinstance(size, Sym):
                read = f"es_stride(&tensors[{n}], {dim}, {size.hint})"
                found.setdefault(size, ("ES_ERROR_STRIDE", read))
    if missing := [s.name for s in spelling.package.artifact.symbols if s not in found]:
        raise TargetError(f"export cannot find {missing[0]} among the arguments' sizes")
    yield "(void)tensors;"
    for symbol, (failure, read) in found.items():
        value = spelling.size(symbol)
        rules = f"{symbol.multiple}, {symbol.limit}"
        yield f"{value} = {read};"
        yield f"ES_TRY(es_check_symbol({failure}, {string(symbol.name)}, {value}, {rules}));"


def _guards(spelling: Spelling) -> Iterator[str]:
    for position, tensor in enumerate(spelling.tensors):
        if tensor not in spelling.package.fresh:
            yield _layout_check(spelling, position, tensor)
    for condition in spelling.package.artifact.assumptions:
        message = string(f"the kernels need {readable(condition)}")
        yield f'ES_REQUIRE({spelling.size(condition)}, ES_ERROR_SHAPE, "%s", {message});'


def _workspace(spelling: Spelling) -> Iterator[str]:
    yield "size->es_starts[0] = 0;"
    for slot, tensors in enumerate(spelling.package.artifact.slots):
        start, stop = f"size->es_starts[{slot}]", f"size->es_starts[{slot + 1}]"
        for turn, tensor in enumerate(tensors):
            end = f"es_end({start}, {_span(spelling, tensor)})"
            yield f"{stop} = es_max({stop}, {end});" if turn else f"{stop} = {end};"


def _checks(spelling: Spelling) -> Iterator[str]:
    for limit in spelling.package.artifact.limits:
        test, message = spelling.size(limit.condition), string(limit.message)
        yield f'ES_REQUIRE({test}, ES_ERROR_SHAPE, "%s", {message});'
    for position, tensor in enumerate(spelling.tensors):
        if tensor in spelling.package.fresh:
            yield _layout_check(spelling, position, tensor)
        yield f"spans[{position}] = {_span(spelling, tensor)};"


def _layouts(spelling: Spelling) -> Iterator[str]:
    for tensor in spelling.package.fresh:
        given = f"arguments->{spelling.field(tensor.name)}"
        for part, sizes in (("shape", tensor.shape), ("strides", tensor.strides)):
            for dim, size in enumerate(sizes):
                yield f"{given}.{part}[{dim}] = {spelling.size(size)};"


def _faults(spelling: Spelling) -> Iterator[str]:
    for position, (source, _) in enumerate(spelling.package.artifact.kernels):
        for code, message in enumerate(source.faults, 1):
            yield f"  if (i == {position} && code == {code}) message = {string(message)};"


def _layout_check(spelling: Spelling, position: int, tensor: Tensor) -> str:
    return f"ES_TRY(es_check_layout(&tensors[{position}],{_layout(spelling, tensor)}));"


def _span(spelling: Spelling, tensor: Tensor) -> str:
    return f"es_span_of({tensor.dtype.itemsize}, {len(tensor.shape)},{_layout(spelling, tensor)})"


def _layout(spelling: Spelling, tensor: Tensor) -> str:
    return f"\n      {spelling.sizes(tensor.shape)}, {spelling.sizes(tensor.strides)}"
