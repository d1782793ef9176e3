"""The micro-kernel for Intel's tile registers: four accumulators of 16 by 16."""

from __future__ import annotations

from einsmith.codegen.cpu.library import HelperLibrary
from einsmith.codegen.cpu.micro import Micro, prefetches

OPCODES = {"amx_int8": "tdpbssd", "amx_bf16": "tdpbf16ps"}
SIDE = 16
"""A tile register's rows, and the 32-bit words in each."""

_SHAPES = """\
static const struct {
  uint8_t palette, start, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} es_tiles __attribute__((aligned(64))) = {
  1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};"""


def product_function(library: HelperLibrary, stem: str, micro: Micro, a_pitch: int) -> str:
    """`a` and `b` hold words of several terms each, and `depth` counts words."""
    library.define("es_tiles", _SHAPES)
    name, element = f"es_{stem}", library.type(micro.dtype)
    corners = [
        (i, j, f"out + {i * SIDE * micro.c_pitch + j * SIDE}") for i in (0, 1) for j in (0, 1)
    ]

    def move(text: str, address: str, pitch: int) -> str:
        return f'__asm__ volatile("{text}" :: "r"({address}), "r"({pitch * 4}LL) : "memory");'

    def load(register: int, address: str, pitch: int) -> str:
        return move(f"tileloadd (%0,%1,1), %%tmm{register}", address, pitch)

    def plain(text: str) -> str:
        return f'__asm__ volatile("{text}" :);'

    start = [
        "if (fresh) {",
        *(f"  {plain(f'tilezero %%tmm{2 * i + j}')}" for i, j, _ in corners),
        "} else {",
        *(f"  {load(2 * i + j, out, micro.c_pitch)}" for i, j, out in corners),
        "}",
    ]
    step = prefetches(micro, SIDE)
    for i, j, _ in corners:
        step += [load(4 + i, f"a + (i + {i * SIDE}) * {a_pitch} + k", a_pitch)] * (j == 0)
        step += [load(6 + j, f"panel + k * {micro.b_pitch} + {j * SIDE}", micro.b_pitch)] * (i == 0)
        operands = f"%%tmm{6 + j}, %%tmm{4 + i}, %%tmm{2 * i + j}"
        step.append(plain(f"{OPCODES[micro.instruction]} {operands}"))
    finish = [
        move(f"tilestored %%tmm{2 * i + j}, (%0,%1,1)", out, micro.c_pitch) for i, j, out in corners
    ]
    lines = [
        f"static __attribute__((noinline)) void {name}(",
        f"    {element} *c, const int32_t *a, const int32_t *b,"
        f"{' const void *following,' * bool(micro.fetches)}"
        " int64_t rows, int64_t cols, int64_t depth, int fresh"
        f"{', int64_t pace' * micro.is_paced}) {{",
        '  __asm__ volatile("ldtilecfg %0" :: "m"(es_tiles));',
        f"  for (int64_t i = 0; i < rows; i += {2 * SIDE})",
        f"    for (int64_t j = 0; j * {2 * SIDE} < cols; j++) {{",
        f"      const int32_t *panel = b + j * {micro.panel_pitch};",
        f"      {element} *out = c + i * {micro.c_pitch} + j * {2 * SIDE};",
        *(f"      {line}" for line in start),
        f"      for (int64_t k = 0; k < depth; k += {SIDE}) {{",
        *(f"        {line}" for line in step),
        "      }",
        *(f"      {line}" for line in finish),
        "    }",
        f"  {plain('tilerelease')}",
        "}",
    ]
    return library.define(name, "\n".join(lines))
