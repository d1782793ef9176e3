"""Functions around the instructions whose operand lists vary: wgmma and the box copies."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import fill

from einsmith.ir.dtypes import DType

PTX_TYPES = {
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT8_E4M3FN: "e4m3",
    DType.FLOAT8_E5M2: "e5m2",
    DType.INT8: "s8",
    DType.FLOAT32: "tf32",
}
DEPTH_BYTES = 32
"""Of each operand's line, in one wgmma."""


@dataclass(frozen=True)
class Wgmma:
    """`(upper, lower, a, b)`: a thread's two rows of sums, and the operands' addresses.

    A left operand in registers is four words in place of its address.
    """

    dtype: DType
    columns: int
    left: int | None
    right: int
    """The matrix descriptors, less their addresses."""
    transposed: tuple[bool, bool]
    start: str
    """add; fresh; or reuse, which is fresh but keeps the assembler to the same registers."""

    def definition(self, name: str) -> str:
        kind, letter, total = ("float", "f", "f32") if self.dtype.is_float else ("int", "r", "s32")
        count, ptx = self.columns // 2, PTX_TYPES[self.dtype]
        sums = [f"{('upper', 'lower')[at // 2 % 2]}[{at // 4 * 2 + at % 2}]" for at in range(count)]
        inputs = ["b", *(["a0", "a1", "a2", "a3"] if self.left is None else ["a"])]
        lines = ["{ .reg .b32 low; .reg .b64 a, b;", _descriptor("b", count, self.right)]
        if self.left is None:
            left = "{" + ", ".join(f"%{count + at}" for at in range(1, 5)) + "}"
        else:
            left = "a"
            lines.append(_descriptor("a", count + 1, self.left))
        if self.start == "reuse":
            lines.append(".reg .pred never; mov.u32 low, %%ctaid.y; setp.ne.u32 never, low, 0;")
        options = [{"add": "1", "fresh": "0", "reuse": "never"}[self.start]]
        options += ["1", "1"] * self.dtype.is_float
        if self.dtype.itemsize == 2:
            options += (str(int(each)) for each in self.transposed[self.left is None :])
        shape = f"m64n{self.columns}k{DEPTH_BYTES // self.dtype.itemsize}"
        lines.append(f"wgmma.mma_async.sync.aligned.{shape}.{total}.{ptx}.{ptx} {{")
        lines += fill(", ".join(f"%{at}" for at in range(count)), 88).splitlines()
        lines.append(f"}}, {left}, b, {', '.join(options)}; }}")
        access = "=" if self.start == "fresh" else "+"
        outputs = ", ".join(f'"{access}{letter}"({each})' for each in sums)
        parameters = ", ".join(f"unsigned {each}" for each in (*inputs[1:], "b"))
        return "\n".join(
            [
                f"ES_INLINE void {name}({kind}* upper, {kind}* lower, {parameters}) {{",
                "  asm volatile(",
                *(f'    "{line}"' for line in lines),
                fill(outputs, 100, initial_indent="    : ", subsequent_indent="      "),
                "    : " + ", ".join(f'"r"({each})' for each in inputs) + ");",
                "}",
            ]
        )


def _descriptor(name: str, position: int, bits: int) -> str:
    low, high = bits & 0xFFFFFFFF, bits >> 32
    return f"add.u32 low, %{position}, {low:#x}; mov.b64 {name}, {{low, {high:#x}}};"


@dataclass(frozen=True)
class Copy:
    """`(map, address, corner...)`, and for a load the barrier to tell after its address."""

    rank: int
    kind: str
    """load, multicast (a load into both blocks of a cluster) or store."""

    def definition(self, name: str) -> str:
        names = ["address", *["barrier"] * (self.kind != "store")]
        places = [f"at{dimension}" for dimension in range(self.rank)]
        box = "[%0, {" + ", ".join(f"%{len(names) + 1 + at}" for at in range(self.rank)) + "}]"
        text = f"cp.async.bulk.tensor.{self.rank}d"
        if self.kind == "store":
            text += f'.global.shared::cta.bulk_group"\n    " {box}, [%1];'
        else:
            suffix, mask = (".multicast::cluster", ", 3") if self.kind == "multicast" else ("", "")
            text += f".shared::cluster.global.mbarrier::complete_tx::bytes{suffix}"
            text += f'"\n    " [%1], {box}, [%2]{mask};'
        parameters = [*(f"unsigned {each}" for each in names), *(f"int {each}" for each in places)]
        inputs = ", ".join(f'"r"({each})' for each in (*names, *places))
        return (
            f"ES_INLINE void {name}(const es_map& map, {', '.join(parameters)}) {{\n"
            f'  asm volatile(\n    "{text}"\n    :: "l"(&map), {inputs} : "memory");\n}}'
        )
