"""Products on the matrix instructions: built, emulated, and run where the hardware is."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cpu.build import CBuilder
from einsmith.codegen.cpu.emit import emit
from einsmith.devices.profiles import load_profile
from tests.codegen.cpu.harness import HOST, fenced, link, needs, run
from tests.codegen.cpu.test_statements import product_kernel

X86 = {
    "vnni": ("avx512vnni", "vpdpbusd"),
    "avx512_bf16": ("avx512bf16", "vdpbf16ps"),
    "amx_int8": ("amx-int8", "tdpbssd"),
    "amx_bf16": ("amx-bf16", "tdpbf16ps"),
}
layouts = pytest.mark.parametrize(
    ("flipped", "tile"), [(False, (20, 40, 27)), (True, (64, 128, 128))]
)
on_x86 = pytest.mark.skipif("sse2" not in HOST.features, reason="needs an x86-64 processor")


def case(instruction, flipped, tile):
    """A kernel, its arrays and the exact result."""
    rng, wide = np.random.default_rng(3), "bf16" in instruction
    a, b = rng.integers(-128, 128, (77, 149)), rng.integers(-128, 128, (149, 91))
    dtype = ml_dtypes.bfloat16 if wide else np.int8
    left, right = (
        fenced(x.T.astype(dtype)).T if flipped else fenced(x.astype(dtype)) for x in (a, b)
    )
    y = fenced(np.zeros((77, 91), np.float32 if wide else np.int32))
    return product_kernel(left, right, y, instruction, tile), (left, right, y), a @ b


def result(made, arrays, device, edit=str):
    link(made, ["a", "b", "y"], device, edit=edit)(0, 0, *(each.ctypes.data for each in arrays))
    return arrays[-1]


def emulated(text):
    """Each assembly statement as a call, with its operands in the order that it names them."""

    def call(match):
        name, _, operands = match[1].partition(" ")
        values = re.findall(r'"\+?([rvm])"\((.*?)\)(?=,| :|$)', match[2])
        values = [value if kind == "r" else f"&{value}" for kind, value in values]
        operands = operands.replace("(%0,%1,1)", "%0, %1").replace("%%tmm", "")
        return f"{name}({re.sub(r'%(.)', lambda at: values[int(at[1])], operands)});"

    calls = re.sub(r'__asm__(?: volatile)?\("(.*?)"(.*)\);', call, text)
    return Path(__file__).with_name("emulation.h").read_text() + calls


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@on_x86
@layouts
@pytest.mark.parametrize("instruction", X86)
def test_emulated(instruction, flipped, tile):
    made, arrays, expected = case(instruction, flipped, tile)
    device = replace(load_profile("cpu", "x86_64"), vector_bytes=64, features=())
    assert (result(made, arrays, device, emulated) == expected).all()


@on_x86
@pytest.mark.parametrize("instruction", X86)
def test_the_instruction_is_in_the_built_code(instruction, tmp_path):
    device, made = load_profile("cpu", "amx"), case(instruction, True, (64, 128, 128))[0]
    (tmp_path / "kernel.so").write_bytes(CBuilder().build(emit(made, device), device).code)
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.so"], text=True)
    assert X86[instruction][1] in listing


@layouts
@pytest.mark.parametrize(
    "instruction", [pytest.param(name, marks=needs(X86[name][0])) for name in X86]
)
def test_on_the_hardware(instruction, flipped, tile):
    made, arrays, expected = case(instruction, flipped, tile)
    assert (result(made, arrays, HOST) == expected).all()


@pytest.mark.skipif(
    "neon" in HOST.features and "dotprod" not in HOST.features, reason="the processor lacks sdot"
)
def test_sdot():
    made, (a, b, y), expected = case("sdot", False, (20, 40, 27))
    device = replace(load_profile("cpu", "aarch64"), features=("neon", "dotprod"))
    run(made, {"a": a, "b": b, "y": y}, device)
    assert (y == expected).all()


@pytest.mark.parametrize("depth", [200, 202])
def test_bytes_in_whole_words_or_not_with_two_quantised_results(depth):
    """Each strip of rows takes the columns' sums that the first one made."""
    text = """
        s[M, N] +=! a[M, K] * b[N, K]
        q[M, N] = clamp(round(s[M, N].cast(float32) / t[N]), -128, 127)
        r[M, N] = clamp(round((q[M, N] + 3) / u[N]), -128, 127)
        y[M, N] = r[M, N].cast(int8)
        z[M, N] = r[M, N] * 2
    """
    rng = np.random.default_rng(4)
    a, b = (rng.integers(-128, 128, (rows, depth), np.int8) for rows in (100, 150))
    t, u = (rng.uniform(scale, 2 * scale, 150).astype(np.float32) for scale in (500, 1))
    y, z = es.op(text, outputs=["y", "z"])(a=a, b=b, t=t, u=u)
    q = np.clip(np.rint((a.astype(np.int32) @ b.T).astype(np.float32) / t), -128, 127)
    expected = np.clip(np.rint((q + 3) / u), -128, 127)
    assert (y == expected).all()
    assert (z == 2 * expected).all()
