"""The launcher in C: its guards, its workspace and its error messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from textwrap import wrap

from einsmith.errors import TargetError
from einsmith.export import constants
from einsmith.export.launches import Launches
from einsmith.export.spelling import Spelling, readable, string
from einsmith.export.templates import template
from einsmith.ir.expr import Sym, Tensor
from einsmith.runtime.memory_plan import arrange, stacking

_LAUNCHES_IN_A_FUNCTION = 32
"""A compiler's time grows faster than a function's length."""
_PARTS = ("measure", "check", "prepare", "kernels")


def launcher(spelling: Spelling, launches: Launches) -> str:
    package = spelling.package
    plans = [*(Spelling(package, plan) for plan in package.preferred), spelling]
    members = [*dict.fromkeys(each.symbol(s) for each in plans for s in each.plan.symbols)]
    most = max(len(each.temporaries) for each in plans)
    members += ["es_plan", f"es_starts[{most + 1}]", "es_bytes"]
    rows = (", ".join(f"es_{part}_{number}" for part in _PARTS) for number in range(len(plans)))
    return template(
        "launcher.c",
        name=spelling.name,
        device=launches.device,
        kernel_count=str(len(spelling.package.kernels)),
        tensor_count=str(len(spelling.tensors)),
        constants="\n".join(constants.declarations(spelling)),
        kernels="\n".join(launches.declarations()),
        open=launches.opening(),
        unoptimised="ES_UNOPTIMISED" * package.is_model,
        replays=str(int(launches.replays)),
        holding=constants.functions(spelling),
        symbols=_body(f"int64_t {member};" for member in members),
        views=_body(_views(spelling)),
        plans="\n".join(_plan(at, each, type(launches)(each)) for at, each in enumerate(plans)),
        table=_body(f"{{{row}}}," for row in rows),
        messages=_body(_error_messages(spelling)),
    )


def _plan(number: int, spelling: Spelling, launches: Launches) -> str:
    statements, step = [*launches.statements()], _LAUNCHES_IN_A_FUNCTION
    runs = [[*chain(*statements[at : at + step])] for at in range(0, len(statements), step)]
    bodies = {f"es_kernels_{number}_{at}": run for at, run in enumerate(runs) if runs[1:]}
    calls = [f"ES_TRY({name}(ES_GIVEN));" for name in bodies]
    bodies[f"es_kernels_{number}"] = calls or [*chain(*runs)]
    functions = (
        f"ES_LAUNCHES({name}) {{\n{_body(['ES_MAY_IGNORE;', *lines, 'return ES_OK;'])}\n}}"
        for name, lines in bodies.items()
    )
    return template(
        "plan.c",
        name=spelling.name,
        number=str(number),
        launches="\n\n".join(functions),
        measure=_body([*_symbols(spelling), *_guards(spelling), *_workspace(spelling)]),
        check=_body(_checks(spelling)),
        prepare=_body(_layouts(spelling)),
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
    fresh, found = spelling.fresh, dict[Sym, tuple[str, str]]()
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
    if missing := [s.name for s in spelling.plan.symbols if s not in found]:
        raise TargetError(f"export cannot find {missing[0]} among the arguments' sizes")
    yield "(void)tensors;"
    for symbol, (failure, read) in found.items():
        value = spelling.size(symbol)
        rules = f"{symbol.multiple}, {symbol.limit}"
        yield f"{value} = {read};"
        yield f"ES_TRY(es_check_symbol({failure}, {string(symbol.name)}, {value}, {rules}));"


def _guards(spelling: Spelling) -> Iterator[str]:
    for position, tensor in enumerate(spelling.tensors):
        if tensor not in spelling.fresh:
            yield _layout_check(spelling, position, tensor)
    for condition in spelling.plan.assumptions:
        message = string(f"the kernels need {readable(condition)}")
        yield f'ES_REQUIRE({spelling.size(condition)}, ES_ERROR_SHAPE, "%s", {message});'


def _workspace(spelling: Spelling) -> Iterator[str]:
    """Sets where each temporary starts, and the bytes that they all take."""
    plan, kept = spelling.plan, [*spelling.temporaries.items()]
    ranges = [each.live for _, each in kept]
    if not plan.symbols:
        offsets, total = arrange(ranges)
        yield from _table("static const int64_t starts", [*offsets, 0])
        yield "memcpy(size->es_starts, starts, sizeof starts);"
        yield f"size->es_bytes = {total};"
        return
    spans: dict[str, int] = {}
    steps: list[int] = []
    for number, lower in stacking(ranges):
        key, (tensor, _) = kept[number]
        if isinstance(key, tuple):
            own = plan.launches[key[0]].in_plan
            shape, strides = tuple(map(own, tensor.shape)), tuple(map(own, tensor.strides))
            tensor = replace(tensor, shape=shape, strides=strides)
        steps += [number, spans.setdefault(_span(spelling, tensor), len(spans)), len(lower), *lower]
    yield from ["const es_span spans[] = {", *(f"  {span}," for span in spans), "  {0, 0}};"]
    yield from _table("static const int32_t steps", [*steps, -1])
    yield f"int64_t ends[{len(kept) + 1}];"
    yield "size->es_bytes = es_stack(steps, spans, size->es_starts, ends);"


def _table(declaration: str, numbers: list[int]) -> Iterator[str]:
    yield f"{declaration}[] = {{"
    yield from (f"  {line}" for line in wrap(", ".join(map(str, numbers)), 94))
    yield "};"


def _checks(spelling: Spelling) -> Iterator[str]:
    for limit in spelling.plan.limits:
        test, message = spelling.size(limit.condition), string(limit.message)
        yield f'ES_REQUIRE({test}, ES_ERROR_SHAPE, "%s", {message});'
    for position, tensor in enumerate(spelling.tensors):
        if tensor in spelling.fresh:
            yield _layout_check(spelling, position, tensor)
        yield f"spans[{position}] = {_span(spelling, tensor)};"


def _layouts(spelling: Spelling) -> Iterator[str]:
    for tensor in spelling.fresh:
        given = f"arguments->{spelling.field(tensor.name)}"
        for part, sizes in (("shape", tensor.shape), ("strides", tensor.strides)):
            for dim, size in enumerate(sizes):
                yield f"{given}.{part}[{dim}] = {spelling.size(size)};"


def _error_messages(spelling: Spelling) -> Iterator[str]:
    for position, (source, _) in enumerate(spelling.package.kernels):
        for code, message in enumerate(source.faults, 1):
            yield f"  if (i == {position} && code == {code}) message = {string(message)};"


def _layout_check(spelling: Spelling, position: int, tensor: Tensor) -> str:
    return f"ES_TRY(es_check_layout(&tensors[{position}],{_layout(spelling, tensor)}));"


def _span(spelling: Spelling, tensor: Tensor) -> str:
    return f"es_span_of({tensor.dtype.itemsize}, {len(tensor.shape)},{_layout(spelling, tensor)})"


def _layout(spelling: Spelling, tensor: Tensor) -> str:
    return f"\n      {spelling.sizes(tensor.shape)}, {spelling.sizes(tensor.strides)}"
