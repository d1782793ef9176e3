"""The micro-kernel of a product: a tile of accumulators that stays in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from einsmith.codegen.cpu.library import HelperLibrary
from einsmith.codegen.cpu.operations import wrapping
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.storage import LINE
from einsmith.errors import ProgramError
from einsmith.ir.dtypes import INT32, DType

_TURN = 8
"""The terms between prefetches: half a cache line of float32."""


class Warmed(NamedTuple):
    """A tensor that the epilogue reads or writes: its bytes from row to row, and in an element."""

    pitch: int
    itemsize: int


@dataclass(frozen=True)
class Micro:
    """Pitches and steps count elements."""

    instruction: str
    builtin: str
    dtype: DType
    operand: DType
    """The accumulator's type, or int32 for words of several terms."""
    heights: tuple[int, ...]
    breadths: tuple[int, ...]
    """The vectors in a row of each register tile. The first is a whole panel's."""
    width: int
    panels: int
    c_pitch: int
    a_step: int | str
    """From one term of a row to the next: a constant, an "argument", or a "table" of offsets."""
    a_aligned: bool
    b_pitch: int
    panel_pitch: int
    is_direct: bool = False
    """Whether `b` is a tensor, with a table of its terms' offsets and no room after its end."""
    skips_rows: bool = False
    """Whether `targets` gives each row's offset in `c`."""
    looks_ahead: bool = False
    """Whether to prefetch the next rows of `a`, for which `starts` has entries too."""
    warms: int = 0
    """The lines of the result's tensor to prefetch with each register tile."""
    fetches: int = 0
    """The bytes of the `following` panels to prefetch with each term of a register tile."""
    warmed: tuple[Warmed, ...] = ()
    """Where `is_last`, each register tile prefetches its part of these while it sums."""
    depth: int = 1
    """The most terms in a call."""
    is_paced: bool = False
    """Whether a `pace` of at most that many bytes is given at run time, as the rows are."""
    a_pitch: int | None = None
    """From row to row of `a`, where `heights` fit the rows exactly. Otherwise `starts` lists them.

    A tall register tile would run out of registers for its rows' addresses.
    """

    @property
    def vectors(self) -> int:
        return self.breadths[0]

    @property
    def is_offset(self) -> bool:
        """Whether `a` was raised by 128. See `_corrections`."""
        return self.instruction == "vnni" and not self.builtin


def asked_tile(schedule: CpuSchedule) -> tuple[int, int] | None:
    """The register tile's rows and its vectors in each, where the schedule gives them."""
    match schedule.micro:
        case ():
            return None
        case (rows, vectors):
            return rows, vectors
    raise ProgramError(
        f"the config's 'micro' must be a count of rows and one of vectors, not {[*schedule.micro]}"
    )


def product_function(library: HelperLibrary, stem: str, micro: Micro) -> str:
    """Defines a function that sweeps `c` a few rows at a time, which keeps them of `a` in L1."""
    name, right = f"es_{stem}", library.type(micro.operand)
    left = right if micro.a_aligned else library.unaligned(micro.operand)
    parameters = [f"{library.type(micro.dtype)} *c", f"const {left} *a", f"const {right} *b"]
    parameters += ["const int64_t *starts"] * (micro.a_pitch is None)
    parameters += ["const int64_t *targets"] * micro.skips_rows
    parameters += ["const int64_t *steps"] * (micro.a_step == "table")
    parameters += ["const int64_t *terms"] * micro.is_direct
    parameters += ["const void *result", "const int64_t *lines"] * bool(micro.warms)
    parameters += ["const void *following"] * bool(micro.fetches)
    parameters += [f"const void *later{at}" for at in range(len(micro.warmed))]
    parameters += ["int32_t *sums"] * micro.is_offset
    parameters += ["int64_t rows", "int64_t cols", "int64_t depth", "int fresh"]
    parameters += ["int is_top"] * micro.is_offset
    parameters += ["int is_last"] * bool(micro.warmed)
    parameters += ["int64_t pace"] * micro.is_paced
    parameters += ["int64_t step"] * (micro.a_step == "argument")
    tallest = micro.heights[0]
    onward = f"targets += {tallest}" if micro.skips_rows else f"c += {tallest * micro.c_pitch}"
    down = f"starts += {tallest}" if micro.a_pitch is None else f"a += {tallest * micro.a_pitch}"
    later = (f"later{at} += {tallest * each.pitch}" for at, each in enumerate(micro.warmed))
    advance = ", ".join([f"rows -= {tallest}", down, onward, *later])
    lines = _corrections(library, micro) if micro.is_offset else []
    lines.append(f"for (; rows > 0; {advance}) {{")
    strips = {height: _strip(library, micro, left, height) for height in micro.heights}
    lines += _choice("rows", {h: [f"  {line}" for line in own] for h, own in strips.items()})
    body = "".join(f"  {line}\n" for line in [*lines, "}"])
    heading = f"static __attribute__((noinline)) void {name}(\n    {', '.join(parameters)})"
    return library.define(name, f"{heading} {{\n{body}}}")


def prefetches(micro: Micro, terms: int) -> list[str]:
    """Of the following panels, for so many terms."""
    size = micro.fetches * terms
    asks = (f"__builtin_prefetch(following + {at}, 0, 2);" for at in range(0, size, LINE))
    return [*asks, f"following += {f'pace * {terms}' if micro.is_paced else size};"] if size else []


def _warming(micro: Micro, height: int, vectors: int) -> list[str]:
    """A few rows in each turn: all at once, they would hold up the loads of the panel."""
    each, panel = -(-height // max(micro.depth // _TURN, 1)), micro.vectors * micro.width
    asks = [
        f"  __builtin_prefetch(later{at} + j * {panel * itemsize}"
        f" + (k / {_TURN} * {each} + {row}) * {pitch} + {place}, 0, 2);"
        for at, (pitch, itemsize) in enumerate(micro.warmed)
        for row in range(each)
        for place in range(0, vectors * micro.width * itemsize, LINE)
    ]
    return [f"if (is_last && k < {-(-height // each) * _TURN}) {{", *asks, "}"] if asks else []


def _row(micro: Micro, row: int | str) -> str:
    return f"a + starts[{row}]" if micro.a_pitch is None else f"a + ({row}) * {micro.a_pitch}LL"


def _corrections(library: HelperLibrary, micro: Micro) -> list[str]:
    """VNNI takes `a` unsigned, so it was raised by 128. This is what that adds to each column.

    The first strip of a tile's rows leaves it in `sums` for the others.
    """
    dtype, width, own = micro.dtype, micro.width, range(micro.vectors)
    raised = library.call("splat", dtype, width, "(int32_t)0x80808080")
    vector, row = library.type(dtype, width), f"b + j * {micro.panel_pitch} + k * {micro.b_pitch}"

    def added(j: int) -> str:
        terms = library.call("load", dtype, width, f"{row} + {j * width}")
        return library.call("vnni", dtype, width, f"sum{j}", raised, terms)

    return [
        f"{vector} *excess = ({vector} *)sums;",
        f"for (int64_t j = 0; is_top && j * {micro.vectors * width} < cols; j++) {{",
        f"  {vector} {', '.join(f'sum{j} = {{0}}' for j in own)};",
        "  for (int64_t k = 0; k < depth; k++) {",
        *(f"    sum{j} = {added(j)};" for j in own),
        "  }",
        *(f"  excess[j * {micro.vectors} + {j}] = sum{j};" for j in own),
        "}",
    ]


def _strip(library: HelperLibrary, micro: Micro, left: str, height: int) -> list[str]:
    """`height` rows against each panel in turn. `left` is the C type of `a`'s elements."""
    panel = micro.vectors * micro.width
    lines = [
        f"const {left} {', '.join(f'*a{i} = {_row(micro, i)}' for i in range(height))};",
        f"for (int64_t j = 0; j * {panel} < cols; j++) {{",
        f"  const {library.type(micro.operand)} *panel = b + j * {micro.panel_pitch};",
        f"  {library.type(micro.dtype)} *out = c + j * {panel};",
    ]
    if micro.warms:
        lines.append(f"  for (int line = 0; line < {micro.warms}; line++)")
        lines.append("    __builtin_prefetch((const char *)result + *lines++, 1);")
    tiles = {each: _register_tile(library, micro, left, height, each) for each in micro.breadths}
    lines += _choice(f"(cols - j * {panel} + {micro.width - 1}) / {micro.width}", tiles)
    return [*lines, "}"]


def _choice(needed: str, bodies: dict[int, list[str]]) -> list[str]:
    """Runs the body of the least size that is `needed` or more, or else that of the greatest."""
    sizes, lines = [*bodies], []
    for place, size in enumerate(sizes):
        test = "".join(f"if ({needed} > {less}) " for less in sizes[place + 1 : place + 2])
        lines.append(f"  {'} else ' * bool(place)}{test}{{")
        lines += [f"  {line}" for line in bodies[size]]
    return [*lines, "  }"]


def _register_tile(
    library: HelperLibrary, micro: Micro, left: str, height: int, vectors: int
) -> list[str]:
    dtype, width = micro.dtype, micro.width
    vector, rows, columns = library.type(dtype, width), range(height), range(vectors)

    def call(stem: str, *arguments: str) -> str:
        return library.call(stem, dtype, width, *arguments)

    def operand(name: str, stem: str, *source: str) -> str:
        value = library.call(stem, micro.operand, width, *source)
        return f"    {library.type(micro.operand, width)} {name} = {value};"

    def place(i: int, j: int) -> str:
        if micro.skips_rows:
            return f"out + targets[{i}] + {j * width}"
        return f"out + {i * micro.c_pitch + j * width}"

    def first(j: int) -> str:
        return f"-excess[j * {micro.vectors} + {j}]" if micro.is_offset else "{0}"

    def add(a: str, b: str) -> str:
        return f"{a} + {b}" if dtype.is_float else wrapping(library, "+", a, b, dtype, width)

    def multiply_add(a: str, b: str, c: str) -> str:
        if micro.builtin:
            return f"({vector}){micro.builtin}({c}, {a}, {b})"
        if micro.instruction != "fma":
            return call(micro.instruction, c, a, b)
        if dtype.is_float:
            return call("fma", a, b, c)
        return add(wrapping(library, "*", a, b, dtype, width), c)

    spellings = {"table": "steps[k]", "argument": "k * step", 1: "k"}
    at = spellings.get(micro.a_step, f"k * {micro.a_step}")
    lines = []
    for i in rows:
        lines.append(f"  {vector} {', '.join(f'c{i}_{j} = {first(j)}' for j in columns)};")
        lines.append(f"  __builtin_prefetch({place(i, 0)}, 1);")
    row = "panel + terms[k]" if micro.is_direct else "panel"
    loads: list[tuple[str, ...]] = [("load", f"{row} + {j * width}") for j in columns]
    if micro.is_direct:
        left_over = f"cols - j * {micro.vectors * width} - {(vectors - 1) * width}"
        limit = library.call("splat", INT32, width, left_over)
        lines.append(
            f"  {library.type(INT32, width)} last = {library.iota(INT32, width)} < {limit};"
        )
        loads[-1] = "load_or_zero", loads[-1][1], "last"
    term = [operand(f"b{j}", *load) for j, load in enumerate(loads)]
    for i in rows:
        term.append(operand(f"x{i}", "splat", f"a{i}[{at}]"))
        term += [f"    c{i}_{j} = {multiply_add(f'x{i}', f'b{j}', f'c{i}_{j}')};" for j in columns]
    advance = "k++" if micro.is_direct else f"k++, panel += {micro.b_pitch}"
    lines.append("  int64_t k = 0;")
    if (micro.looks_ahead or micro.fetches or micro.warmed) and height == micro.heights[0]:
        ahead = range(-(-height // micro.panels) * micro.looks_ahead)
        for i in ahead:
            row = f"{height} + (j * {len(ahead)} + {i}) % {height}"
            lines.append(f"  const {left} *next{i} = {_row(micro, row)};")
        lines.append(f"  while (k + {_TURN} <= depth) {{")
        lines += [f"    __builtin_prefetch(&next{i}[{at}], 0, 2);" for i in ahead]
        lines += [
            f"    {x}" for x in (*prefetches(micro, _TURN), *_warming(micro, height, vectors))
        ]
        lines.append(f"    #pragma GCC unroll {_TURN}")
        lines.append(f"    for (int turn = 0; turn < {_TURN}; turn++, {advance}) {{")
        lines += [*(f"  {line}" for line in term), "    }", "  }"]
    else:
        lines.append("  #pragma GCC unroll 4")
    lines += [f"  for (; k < depth; {advance}) {{", *term, "  }"]
    places = {f"c{i}_{j}": place(i, j) for i in rows for j in columns}
    lines.append("  if (!fresh) {")
    lines += [f"    {total} = {add(call('load', out), total)};" for total, out in places.items()]
    lines.append("  }")
    return lines + [f"  {call('store', out, total)};" for total, out in places.items()]
