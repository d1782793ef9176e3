"""The CUDA C, HIP and OpenCL C dialects."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.simt import nvidia
from einsmith.codegen.simt.c_family import KEYWORDS, CDialect, named
from einsmith.codegen.simt.dialect import BITCASTS, UINT32, UINT64
from einsmith.devices.device import Device
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.operations import BINARY_MATH, UNARY_MATH

LIBRARY = sorted((UNARY_MATH | BINARY_MATH | {"abs", "fma", "pow"}) - {"sigmoid", "div"})
_INSTRUCTIONS = ("abs", "floor", "ceil", "trunc", "round", "sqrt", "fma", "copysign")
_INTEGERS = (INT32, UINT32, INT64, UINT64)
TYPES = {BOOL: "bool", INT32: "int", UINT32: "unsigned", FLOAT32: "float", FLOAT64: "double"}
TYPES |= {INT64: "long long", UINT64: "unsigned long long"}
VECTORS = {INT32: "int", UINT32: "uint", FLOAT32: "float", FLOAT64: "double"}
VECTORS |= {INT64: "longlong", UINT64: "ulonglong"}
SUFFIXES = {UINT32: "u", INT64: "LL", UINT64: "ULL", FLOAT32: "f"}
EXTREMES = {(n, dtype): f"{n}({{0}}, {{1}})" for n in ("max", "min") for dtype in _INTEGERS}


def present(types: dict[DType, str], device: Device) -> dict[DType, str]:
    return {t: name for t, name in types.items() if t.bits < 64 or t.label in device.types}


def cuda(device: Device) -> CDialect:
    """CUDA C that needs no header. Build it with --fmad=false."""
    fast, definitions = nvidia.instructions(device, "fmaf")
    bitcasts = {
        ("bitcast", FLOAT32): "__float_as_uint({0})",
        ("bitcast", UINT32): "__uint_as_float({0})",
        ("bitcast", FLOAT64): "((unsigned long long)__double_as_longlong({0}))",
        ("bitcast", UINT64): "__longlong_as_double({0})",
    }
    merges = {(name, dtype) for name in ("max", "min") for dtype in _INTEGERS}
    merges |= {("add", dtype) for dtype in (INT32, UINT32, UINT64, FLOAT32, FLOAT64)}
    return CDialect(
        language="cuda",
        types=present(TYPES, device),
        functions=named(LIBRARY, FLOAT32, suffix="f")
        | named(LIBRARY, FLOAT64)
        | EXTREMES
        | bitcasts
        | fast,
        keywords=KEYWORDS,
        eager_logic=True,
        thread="threadIdx.x",
        block="blockIdx.x",
        barrier="__syncthreads();",
        shuffle=nvidia.SHUFFLE,
        run_bytes=16,
        suffixes=SUFFIXES,
        vectors=VECTORS,
        atomics={(name, dtype): f"atomic{name.title()}({{0}}, {{1}})" for name, dtype in merges}
        | {("add", INT64): "atomicAdd((unsigned long long*)({0}), (unsigned long long)({1}))"}
        | {("swap", dtype): "atomicCAS({0}, {1}, {2})" for dtype in (UINT32, UINT64)},
        heading='extern "C" __global__ void __launch_bounds__({bounds})',
        helper="static __device__ __forceinline__",
        shared="__shared__ __align__(16) {type} {name}[{size}];",
        definitions=definitions,
    )


_HIP_DECODE = "((float)__builtin_bit_cast(_Float16, (unsigned short){0}))"
_HIP_SWAP = (
    "__atomic_compare_exchange_n(at, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);\n"
    "return old;"
)


def hip(device: Device) -> CDialect:
    """HIP that needs no header or device library: each function is an instruction or a helper."""
    single = (*_INSTRUCTIONS, "exp", "exp2", "log", "log2", "log10")
    merge = "__hip_atomic_fetch_{name}({{0}}, {{1}}, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)"
    runs = [(dtype, count) for dtype in VECTORS for count in (2, 4) if dtype.bits * count <= 128]
    return CDialect(
        language="hip",
        types=present(TYPES, device),
        functions=named(single, FLOAT32, "__builtin_", "f")
        | named(_INSTRUCTIONS, FLOAT64, "__builtin_")
        | {("bitcast", a): f"__builtin_bit_cast({TYPES[b]}, {{0}})" for a, b in BITCASTS.items()}
        | {
            ("encode_float16", FLOAT32): "es_encode_float16({0})",
            ("decode_float16", UINT32): _HIP_DECODE,
            ("approx_exp2", FLOAT32): "__builtin_amdgcn_exp2f({0})",
            ("approx_exp", FLOAT32): "__builtin_amdgcn_exp2f({0} * 1.442695f)",
        },
        keywords=KEYWORDS,
        thread="__builtin_amdgcn_workitem_id_x()",
        block="__builtin_amdgcn_workgroup_id_x()",
        barrier="es_barrier();",
        shuffle="es_shuffle({0}, {1})",
        run_bytes=16,
        suffixes=SUFFIXES,
        vectors={dtype: f"es_{name}" for dtype, name in VECTORS.items()},
        atomics={
            (name, dtype): merge.format(name=name)
            for name in ("add", "max", "min")
            for dtype in _INTEGERS
        }
        | {
            ("swap", dtype): f"es_swap{dtype.bits}({{0}}, {{1}}, {{2}})"
            for dtype in (UINT32, UINT64)
        },
        heading='extern "C" __attribute__((global)) '
        "__attribute__((amdgpu_flat_work_group_size({threads}, {threads}))) void",
        helper="static __attribute__((device, always_inline)) inline",
        shared="__attribute__((shared, aligned(16))) {type} {name}[{size}];",
        preamble="#pragma clang fp contract(off)\n",
        definitions={
            "es_barrier": (
                "void es_barrier()",
                '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");\n'
                "__builtin_amdgcn_s_barrier();\n"
                '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");',
            ),
            "es_shuffle": (
                "unsigned es_shuffle(unsigned value, int flip)",
                f"const int lane = __builtin_amdgcn_workitem_id_x() % {device.warp};\n"
                "return __builtin_amdgcn_ds_bpermute((lane ^ flip) * 4, value);",
            ),
            "es_encode_float16": (
                "unsigned es_encode_float16(float value)",
                "return __builtin_bit_cast(unsigned short, (_Float16)value);",
            ),
            **{
                f"es_swap{dtype.bits}": (
                    f"{word} es_swap{dtype.bits}({word}* at, {word} old, {word} value)",
                    _HIP_SWAP,
                )
                for dtype, word in ((UINT32, TYPES[UINT32]), (UINT64, TYPES[UINT64]))
            },
        },
        needs={
            (name := f"es_{VECTORS[dtype]}{count}"): f"typedef {TYPES[dtype]} {name} "
            f"__attribute__((ext_vector_type({count})));"
            for dtype, count in runs
        },
    )


_WRITE_PART = """const uint shift = (uint)((size_t)at & 3) * 8;
uint guess, seen = 0;
do {
  guess = seen;
  const uint merged = (guess & ~(mask << shift)) | ((value & mask) << shift);
  seen = atomic_cmpxchg((__global uint*)(at - shift / 8), guess, merged);
} while (seen != guess);"""


def _overwrites(device: Device) -> dict[tuple[str, DType], str]:
    """Atomic stores. In OpenCL, plain stores to one element are a data race at any width."""
    texts = dict.fromkeys((INT32, UINT32, FLOAT32), "atomic_xchg({0}, {1})")
    for dtype in DType:
        if dtype.bits < 32:
            mask = f"{2**dtype.bits - 1:#x}u"
            texts[dtype] = f"es_write_part((__global uchar*)({{0}}), (uint)({{1}}), {mask})"
        elif dtype.bits == 64 and "int64_atomics" in device.features:
            texts[dtype] = "atom_xchg((__global ulong*)({0}), as_ulong({1}))"
    return {("write", dtype): text for dtype, text in texts.items()}


def opencl(device: Device) -> CDialect:
    """OpenCL C 1.2. With the feature `ptx80` it also uses the instructions of NVIDIA's GPUs."""
    types = TYPES | {UINT32: "uint", INT64: "long", UINT64: "ulong"}
    extensions = ["cl_khr_fp64"] * ("float64" in device.types)
    dialect = CDialect(
        language="opencl",
        types=present(types, device),
        functions=named(LIBRARY, FLOAT32)
        | named(LIBRARY, FLOAT64)
        | EXTREMES
        | {("bitcast", a): f"as_{types[b]}({{0}})" for a, b in BITCASTS.items()},
        keywords=KEYWORDS,
        thread="((uint)get_local_id(0))",
        block="get_group_id(0)",
        barrier="barrier(CLK_LOCAL_MEM_FENCE);",
        run_bytes=16,
        suffixes=SUFFIXES | {INT64: "L", UINT64: "UL"},
        vectors=types,
        vector="({type})({parts})",
        atomics={
            (name, dtype): f"atomic_{name}({{0}}, {{1}})"
            for name in ("add", "max", "min")
            for dtype in (INT32, UINT32)
        }
        | _overwrites(device)
        | {
            ("swap", UINT32): "atomic_cmpxchg({0}, {1}, {2})",
            ("swap", UINT64): "atom_cmpxchg({0}, {1}, {2})",
        },
        spaces={"global": "__global ", "shared": "__local "},
        pointer="__global {type}* es_{name}_buffer, long es_{name}_offset",
        opening="__global {type}* restrict {name} = "
        "(__global {type}*)((__global char*)es_{name}_buffer + es_{name}_offset);",
        heading="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
        helper="static inline",
        shared="__local {type} {name}[{size}] __attribute__((aligned(16)));",
        preamble="#pragma OPENCL FP_CONTRACT OFF\n"
        + "".join(f"#pragma OPENCL EXTENSION {name} : enable\n" for name in extensions),
        needs={"atom_": "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable"},
        definitions={
            "es_write_part": (
                "void es_write_part(__global uchar* at, uint value, uint mask)",
                _WRITE_PART,
            )
        },
    )
    if "ptx80" not in device.features:
        return dialect
    fast, definitions = nvidia.instructions(device, "fma")
    functions, definitions = {**dialect.functions, **fast}, {**dialect.definitions, **definitions}
    return replace(dialect, functions=functions, shuffle=nvidia.SHUFFLE, definitions=definitions)
