"""The SYCL 2020 dialect. A kernel is a function that submits it to a queue, on USM pointers."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.simt.c_family import KEYWORDS, CDialect, named
from einsmith.codegen.simt.dialect import BITCASTS, INDENT, UINT32, UINT64, Module
from einsmith.codegen.simt.dialects import EXTREMES, LIBRARY, SUFFIXES, TYPES, VECTORS, present
from einsmith.devices.device import Device
from einsmith.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64

_PREAMBLE = """\
// Build it without fast math: for icpx, with -fsycl -fp-model=precise.
#include <sycl/sycl.hpp>
#pragma clang fp contract(off)
"""
_ATOMIC = (
    "template <class T> using es_atomic = sycl::atomic_ref<T, sycl::memory_order::relaxed,"
    " sycl::memory_scope::device, sycl::access::address_space::global_space>;"
)
_LAUNCHER = """
extern "C" void {name}(sycl::queue& es_queue, size_t es_blocks{parameters}) {{
  es_queue.submit([&](sycl::handler& es_handler) {{{accessors}
    const sycl::nd_range<1> es_range(es_blocks * {threads}, {threads});
    es_handler.parallel_for(es_range, [=](sycl::nd_item<1> es_item) {{
      es_thread({arguments});
    }});
  }});
}}
"""


@dataclass(frozen=True)
class Sycl(CDialect):
    def module(self, module: Module) -> str:
        """Shared arrays are local accessors of 16-byte vectors, for their alignment."""
        given = [self.parameter(each) for each in module.parameters.values()]
        arguments = ["es_item", *(each.name for each in module.parameters.values())]
        shared, accessors = [], ""
        for each in module.shared:
            kind, vectors = self.type_name(each.dtype), -(-each.size * each.dtype.itemsize // 16)
            shared.append(f"{kind}* {each.name}")
            arguments.append(f"({kind}*)&{each.name}[0]")
            accessors += f"\n{INDENT * 2}sycl::local_accessor<es_uint4> {each.name}"
            accessors += f"({vectors}, es_handler);"
        parameters = ", ".join(["sycl::nd_item<1> es_item", *given, *shared])
        text = "\n".join([f"{self.helper} void es_thread({parameters}) {{", *module.lines, "}\n"])
        text += _LAUNCHER.format(
            name=module.name,
            parameters="".join(f", {each}".replace(" __restrict__", "") for each in given),
            accessors=accessors,
            threads=module.threads,
            arguments=", ".join(arguments),
        )
        declarations, definitions = self.helper_texts(module.helpers, text)
        needed = (line for word, line in self.needs.items() if word in text + definitions)
        return "\n".join([self.preamble, *needed, declarations, text]) + definitions


def sycl(device: Device) -> Sycl:
    integers = (INT32, UINT32, INT64, UINT64)
    runs = [(dtype, count) for dtype in VECTORS for count in (2, 4) if dtype.bits * count <= 128]

    def atomic(kind: str, call: str) -> str:
        return f"es_atomic<{kind}>(*({{0}})).{call}"

    return Sycl(
        language="sycl",
        types=present(TYPES, device),
        functions=named(LIBRARY, FLOAT32, "sycl::")
        | named(LIBRARY, FLOAT64, "sycl::")
        | {key: f"sycl::{text}" for key, text in EXTREMES.items()}
        | {("bitcast", a): f"sycl::bit_cast<{TYPES[b]}>({{0}})" for a, b in BITCASTS.items()},
        keywords=KEYWORDS | {"std"},
        thread="((unsigned)es_item.get_local_id(0))",
        block="es_item.get_group(0)",
        barrier="sycl::group_barrier(es_item.get_group());",
        run_bytes=16,
        suffixes=SUFFIXES,
        vectors={dtype: f"es_{name}" for dtype, name in VECTORS.items()},
        atomics={
            (name, dtype): atomic(TYPES[dtype], f"fetch_{name}({{1}})")
            for name in ("add", "max", "min")
            for dtype in integers
        }
        | {("add", FLOAT32): atomic("float", "fetch_add({1})")}
        | {("swap", t): f"es_swap{t.bits}({{0}}, {{1}}, {{2}})" for t in (UINT32, UINT64)},
        helper="static inline",
        preamble=_PREAMBLE,
        definitions={
            f"es_swap{dtype.bits}": (
                f"{word} es_swap{dtype.bits}({word}* at, {word} old, {word} value)",
                f"es_atomic<{word}>(*at).compare_exchange_strong(old, value);\nreturn old;",
            )
            for dtype, word in ((UINT32, TYPES[UINT32]), (UINT64, TYPES[UINT64]))
        },
        needs={"es_atomic": _ATOMIC}
        | {
            (name := f"es_{VECTORS[dtype]}{count}"): f"struct __attribute__((may_alias, aligned("
            f"{dtype.itemsize * count}))) {name} {{ {TYPES[dtype]} {', '.join('xyzw'[:count])}; }};"
            for dtype, count in runs
        },
    )
