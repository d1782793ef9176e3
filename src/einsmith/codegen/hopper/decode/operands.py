"""A product's operand as runs of eight neighbouring terms, which a thread reads at once."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.dialect import register_type
from einsmith.ir.build import all_of, cast, conjuncts
from einsmith.ir.dtypes import FLOAT32, INT64, DType
from einsmith.ir.expr import Apply, Const, Expr
from einsmith.ir.linear import Linear, known_factor, slope
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Load, Tile, TileDim

RUN = 8
_CONVERTED = (DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2)
"""An instruction converts two of them."""


@dataclass(frozen=True)
class Runs:
    """Unlike a `TermRun`, its address and its mask may come from data, as a paged cache's do."""

    value: Expr
    along: TileDim
    load: Load
    """What it reads along that dim, masked by every condition that makes the value zero."""
    source: Load | None
    """The load as it stands in `value`, unless the value is that load's own bits."""

    @staticmethod
    def of(value: Expr, along: TileDim) -> Runs | None:
        """None unless it reads one tensor along the dim, in aligned runs."""
        loads = [load for load in find(Load, value) if along in load.free]
        if len(loads) != 1 or not _is_run(loads[0], along):
            return None
        (load,), (conditions, inner) = loads, _unguarded(value)
        whole = [each for each in conditions if _is_uniform(each, along)]
        masked = Load(load.tensor, load.indices, all_of([load.mask, *whole]), load.other)
        is_bare = inner is load and load.dtype is value.dtype and whole == conditions
        return Runs(value, along, masked, None if is_bare else load)

    @property
    def words(self) -> int:
        return RUN * self.load.dtype.itemsize // 4

    def address(self, out: Writer) -> str:
        return f"{out.buffer(self.load.tensor).name} + {out.index(self.load.offset)}"

    def read(self, out: Writer, words: str, wanted: str) -> None:
        """The dim is spelled as the run's first term."""
        address, mask = self.address(out), out.value(self.load.mask)
        out.line(f"es_read_once({words}, {address}, {wanted} && {mask});")

    def unpack(self, out: Writer, words: str, target: str) -> None:
        """Fills `target` with the run's terms, two to a word, from the `words` that were read."""
        if self.source is None:
            out.line(*(f"{target}[{at}] = {words}[{at}];" for at in range(RUN // 2)))
            return
        dtype, bits = self.load.dtype, self.load.dtype.bits
        code, wide = Tile("code", (), dtype), Tile("wide", (), FLOAT32)
        word, known = f"{words}[term * {bits} / 32]", dict[Expr, Expr]({self.source: code})
        text = f"({out.cuda.element(dtype)})({word} >> term * {bits} % 32)"
        texts: dict[Expr, str] = {code: out.cuda.convert(text, dtype, register_type(dtype))}
        if dtype in _CONVERTED:
            known[cast(self.source, FLOAT32)], texts[wide] = wide, f"es_{dtype}({word}, term % 4)"
        with out.spelling(texts):
            pack_terms(out, substitute(self.value, known), self.along, target)


def pack_terms(out: Writer, value: Expr, along: TileDim, target: str) -> None:
    """Fills `target` with a run of `value`, computed term by term."""
    is_rounded = isinstance(value, Apply) and value.name == "cast"
    is_rounded = is_rounded and value.children[0].dtype is FLOAT32
    exact = cast(value.children[0] if is_rounded else value, FLOAT32)
    with out.unrolled(pair=RUN // 2):
        out.line("float both[2];")
        place = f"({out.spellings[along]} + term)"
        with out.unrolled(term=("2 * pair", 2)), out.spelling({along: place}):
            out.assign("both[term % 2]", out.value(exact))
        out.line(f"{target}[pair] = es_pack_{value.dtype}(both[0], both[1]);")


def _unguarded(value: Expr) -> tuple[list[Expr], Expr]:
    """The conditions outside which it is zero, and what is left without them and exact casts."""
    conditions, dtype = list[Expr](), value.dtype
    while True:
        match value:
            case Apply("cast", (inner,)) if inner.dtype in (dtype, FLOAT32):
                value = inner
            case Apply("select", (condition, inner, Const(0))):
                conditions, value = conditions + conjuncts(condition), inner
            case _:
                return conditions, value


def _is_run(load: Load, along: TileDim) -> bool:
    tensor = load.tensor
    if not (load.dtype.is_float or load.dtype.bits == 8) or load.dtype.bits > 16:
        return False
    starts = (substitute(index, {along: 0}) for index in load.indices)
    steps = zip(starts, tensor.strides, strict=True)
    return (
        slope(load.offset, along) == 1
        and load.other.value == 0
        and tensor.alignment % (RUN * load.dtype.itemsize) == 0
        and all(known_factor(start) * known_factor(stride) % RUN == 0 for start, stride in steps)
        and all(_is_uniform(each, along) for each in conjuncts(load.mask))
    )


def _is_uniform(condition: Expr, along: TileDim) -> bool:
    """Whether it holds for all of a run's terms or for none."""
    match condition:
        case Apply(("lt" | "le") as order, (left, right)) if left.dtype is INT64:
            slack = Linear.of(right) - Linear.of(left) + -(order == "lt")
            if abs(step := slack.terms.get(along, 0)) == 1:
                edge = (slack - Linear({along: step}) + (step < 0)).expr()
                return along not in edge.free and known_factor(edge) % RUN == 0
    return along not in condition.free
