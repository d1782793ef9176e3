"""The `antares` command, against digests that are worked out here from Antares's rules."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.registry import builder_for
from einsmith.cli.antares.main import main
from einsmith.cli.antares.variables import MEANINGS
from einsmith.cli.main import main as einsmith
from einsmith.compat.backends import backend_for
from einsmith.compat.compute import read_compute
from einsmith.compat.saved import render

PRODUCT = (
    '- S = 48; einstein_v2(input_dict={"input0": {"dtype": "float32", "shape": [S, S]}, "input1":'
    ' {"dtype": "float32", "shape": [S, S]}},'
    ' exprss="output0[N, M] +=! input0[N, K] * input1[K, M]")'
)
SOFTMAX = (
    '- einstein_v2("top[N] >=! input0[N, C]; sum[N] +=! (input0[N, C] - top[N]).call(`exp`);'
    ' output0[N, C] = (input0[N, C] - top[N]).call(`exp`) / sum[N]", {"input0": "float32[5, 100]"})'
)
MIXED = (
    '- einstein_v2("a[N] = words[N] - 9; b[N] = a[N].cast(`int16`); c[N] = low[N] * low[zero[N]];'
    ' d[N] = a[N].cast(`int64`); seen[zero[N] + N % 2] +=. low[N].up_cast()", {"words": "int8[7]",'
    ' "low": "float16[7]", "zero": "int32[7]", "seen": "float32[2]"}, ["a", "b", "c", "d"])'
)


def floats(place, *shape):
    return ((np.arange(np.prod(shape)) + place + 1.0) % 71).reshape(shape)


def digest(values, wrap=False):
    products = [(x + 1) % 83 * value for x, value in enumerate(np.ravel(values).tolist())]
    return float(sum(each % 2**64 if wrap else each for each in products))


def digests(printed):
    results = json.loads(re.search(r"^\[EvalAgent\] Results = (.*)$", printed, re.M)[1])
    assert results.pop("TPR") > 0
    assert list(results) == [f"K/{at}" for at in range(len(results))]
    return pytest.approx(list(results.values()), rel=1e-5)


def softmax_digest():
    powers = np.exp(floats(0, 5, 100))
    return [digest(powers / powers.sum(1, keepdims=True))]


def mixed_digests():
    half, a = floats(0, 7), np.array([2, 0, 0, 0, 1, 1, 1]) - 9
    as_bytes = a.astype("<i2").view("uint8")
    seen = [half[::2].sum(), half[1::2].sum()]
    return [
        digest(a, True),
        digest(as_bytes),
        digest(half * half[0]),
        digest(a, True),
        digest(seen),
    ]


def make(folder):
    return subprocess.run(["make", "-C", folder], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def antares(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("einsmith.cli.antares.evaluation._TIMING_SECONDS", 0.01)

    def call(*arguments, code=0, **variables):
        for name in MEANINGS:
            monkeypatch.delenv(name, raising=False)
        for name, value in ({"BACKEND": "c-mcpu"} | variables).items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        out, err = capsys.readouterr()
        assert ending.value.code == code, out + err
        return out + err

    return call


def test_with_no_program_it_runs_a_relu():
    command = [sys.executable, "-m", "einsmith.cli.antares"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    size = int(re.search(r"// GLOBALS: input0:float32\[(\d+)\] -> output0:", printed)[1])
    assert digests(printed) == [digest(floats(0, size))]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["c-mcpu", pytest.param("c-cuda", marks=pytest.mark.gpu)])
def test_tuning_commits_and_later_runs_use_it(antares, backend):
    job = {"COMPUTE_V1": PRODUCT, "BACKEND": backend}
    printed = antares("save", "mm.c", STEP=3, COMMIT=1, CHECK=1, **job)
    assert digests(printed) == [digest(floats(0, 48, 48) @ floats(1, 48, 48))]
    assert "(Checked: True)" in printed
    config = re.search(r"\[Best Config\] CONFIG='(.*)'", printed)[1]
    saved = Path("mm.c").read_text()
    assert saved.startswith(
        "// GLOBALS: input0:float32[48, 48], input1:float32[48, 48] -> output0:float32[48, 48]\n"
        f"// BACKEND: {backend} (default)\n// CONFIG: {config}\n// COMPUTE_V1: {PRODUCT}\n"
    )
    assert re.search(
        r"\n// Saved Perf = \d\.\d{6}e-\d\d sec / run; Step Produced = [123]; Planned Steps = 3;"
        r"\n// Antares Tuning Completed in 3 steps\.$",
        saved,
    )
    assert saved in antares(CODE_ONLY=1, **job)
    assert "COMMIT=force" in antares(STEP=3, COMMIT=1, code=2, **job)
    antares(CONFIG=config, COMMIT="force", **job)
    assert "Planned Steps = -1;" in antares(CODE_ONLY=1, **job)
    assert "1 committed" in antares("clean")
    assert "Saved Perf" not in antares(CODE_ONLY=1, **job)


@pytest.mark.parametrize("backend", ["c-mcpu", pytest.param("c-cuda", marks=pytest.mark.gpu)])
def test_three_kernels_round_trip(antares, backend):
    compute = read_compute(SOFTMAX)
    unfused = compute.op(backend_for(backend))._variant(compute.inputs).compiler.default("none")
    printed = antares("save", "s.c", COMPUTE_V1=SOFTMAX, CONFIG=unfused.to_text(), BACKEND=backend)
    assert digests(printed) == softmax_digest()
    saved = Path("s.c").read_text()
    assert re.findall(
        r"^// -{20,}\n// LOCAL: template_op_kernel(\d) -- .* -> (\w+)", saved, re.M
    ) == [
        ("0", "top"),
        ("1", "sum"),
        ("2", "output0"),
    ]
    if backend == "c-mcpu":
        subprocess.run(["cc", "-fsyntax-only", "-march=native", "-w", "s.c"], check=True)
    Path("s.c").write_bytes(saved.replace("\n", "\r\n").encode("utf-16"))
    printed = antares("eval", "s.c", BACKEND="")
    assert digests(printed) == softmax_digest() and "warning" not in printed
    antares("compile", "s.c", "folder", BACKEND=backend)
    assert digests(make("folder")) == softmax_digest()


def test_data_and_digests_of_every_kind(antares):
    printed = antares("save", "m.c", COMPUTE_V1=MIXED, BACKEND="c-scpu")
    assert "low:float16[7], words:int8[7], zero:int32[7] -> a:int32[7], b:int16[7]," in printed
    assert digests(printed) == mixed_digests()
    antares("compile", "m.c", "folder", BACKEND="c-scpu")
    assert digests(make("folder")) == mixed_digests()


def test_files_replace_inputs(antares, tmp_path):
    job = {
        "COMPUTE_V1": '- einstein_v2("y[N] = x[i[N]]", {"x": "float32[9]", "i": "int32[4]"})',
        "VALUE_PATH": tmp_path,
        "ANTARES_DRIVER_PATH": tmp_path / "driver",
    }
    np.save("i.npy", np.array([8, 3]))
    printed = antares(VERBOSE=0, **job)
    assert digests(printed) == [digest(floats(1, 9)[[8, 3, 8, 3]])] and "GLOBALS" not in printed
    assert list((tmp_path / "driver" / "builds").iterdir())
    np.save("i.npy", np.array([9]))
    assert "out of range" in antares(code=2, **job)
    np.save("i.npy", np.array([1, 2, 3]))
    assert "does not fill i" in antares(code=2, **job)


def test_a_file_of_antares_s_own_gives_its_program_and_never_its_code(antares):
    program = SOFTMAX.replace("; sum", "; \\\n sum")
    Path("old.cc").write_text(
        "// GLOBALS: input0:float32[5, 100] -> output0:float32[5, 100]\n"
        '// BACKEND: c-mcpu (default)\n// CONFIG: {"___output0": {"Fi": [-1, 4]}}\n'
        f"// COMPUTE_V1: {program}\n\n// LOCAL: template_op_kernel0 -- a -> b\n#error never\n"
    )
    printed = antares("eval", "old.cc")
    assert digests(printed) == softmax_digest()
    assert "a schedule of Antares's own" in printed and "is not used" in printed
    assert "BACKEND=c-mcpu" in antares("eval", "old.cc", BACKEND="c-scpu", code=2)


@pytest.mark.parametrize("program", [PRODUCT, MIXED, SOFTMAX], ids=["product", "mixed", "softmax"])
def test_each_cuda_body_builds_as_nnfusion_cuts_it_out(antares, program):
    job = {"COMPUTE_V1": program, "BACKEND": "c-cuda", "HARDWARE_CONFIG": "NVIDIA-A100"}
    antares("save", "k.cu", CODE_ONLY=1, **job)
    saved = Path("k.cu").read_text()
    compute = read_compute(program)
    variant = compute.op(backend_for("c-cuda").on("a100"))._variant(compute.inputs)
    device, source = variant.context.device, variant.plan[1].launches[0]
    types = {"float32": "float", "float16": "opaque", "int8": "char", "int16": "short"}
    types |= {"int32": "int", "int64": "long long"}
    pasted = "struct opaque { short bits; };\n"
    for at, section in enumerate(saved.split("// LOCAL: ")[1:]):
        assert section.partition("\n")[2].lstrip().startswith('extern "C" __global__')
        body = section[section.index(") {\n") + 4 : section.index("\n}\n")]
        assert re.search(r"// \[thread_extent\] threadIdx.x = \d+\n", body)
        tensors = re.findall(r"(\w+):(\w+)\[", section.partition("\n")[0])
        listed = ", ".join(f"{types[dtype]}* {name}" for name, dtype in tensors)
        pasted += f'extern "C" __global__ void pasted{at}({listed}) {{\n{body}\n}}\n'
    whole = replace(source, name="template_op_kernel0", text=saved + pasted)
    assert builder_for("cuda", device).build(whole, device).code


def test_variables_choose_the_device(antares, monkeypatch):
    devices = []

    def spy(source, number, device, labels):
        devices.append(device)
        return ""

    monkeypatch.setattr("einsmith.compat.saved.section", spy)
    Path("card.cfg").write_text(
        "MaxThreadsPerBlock: 1024\nMaxSharedMemoryPerBlock: 49152\nWarpSize: 32\n"
        "MaxBlockDimX: 1024\nMaxBlockDimY: 1024\nMaxBlockDimZ: 64\nMaxRegistersPerBlock: 65536\n"
        "ClockRate: 1530000\nMultiProcessorCount: 7\n"
        "ComputeCapabilityMajor: 7\nComputeCapabilityMinor: 0\n"
    )
    antares(CODE_ONLY=1, BACKEND="c-scpu", CPU_THREADS=3)
    antares(CODE_ONLY=1, BACKEND="c-mcpu", CPU_THREADS=3)
    antares(CODE_ONLY=1, BACKEND="c-cuda_win64", HARDWARE_CONFIG="card")
    antares(CODE_ONLY=1, BACKEND="c-rocm", AMDGFX="1100")
    assert [device.units for device in devices[:3]] == [1, 3, 7]
    assert [device.arch for device in devices[2:]] == ["sm_70", "gfx1100"]


def test_saved_hip_builds():
    compute, backend = read_compute(MIXED), backend_for("c-rocm").on("gfx942")
    variant = compute.op(backend)._variant(compute.inputs)
    whole = replace(
        variant.plan[1].launches[0], name="template_op_kernel0", text=render(compute, backend)
    )
    assert builder_for("hip", variant.context.device).build(whole, variant.context.device).code


def test_a_long_reduction_stays_one_cuda_kernel():
    compute = read_compute('- einstein_v2("y[N] +=! x[N, K]", {"x": "float32[2, 4000000]"})')
    backend = backend_for("c-cuda").on("sm_90")
    assert render(compute, replace(backend, providers=("simt",))).count("__global__") == 2
    assert render(compute, backend).count("__global__") == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ((), {"COMPUTE_V1": "einstein_v2()"}, 'must start with "- "'),
        ((), {"COMPUTE_V1": "- import os"}, "an import"),
        ((), {"COMPUTE_V1": PRODUCT.replace("48", "10 ** 6")}, "this machine has"),
        ((), {"BACKEND": "c-ipu"}, "Use c-mcpu"),
        ((), {"BACKEND": "c-hlsl_win64"}, "CODE_ONLY=1 makes the source"),
        ((), {"STEP": "many"}, "STEP must be a whole number"),
        ((), {"CHECK": "maybe"}, "CHECK must be 0 or 1"),
        ((), {"CONFIG": "{"}, "not JSON"),
        ((), {"VALUE_PATH": "nowhere"}, "not a folder"),
        ((), {"BACKEND": "c-cuda", "HARDWARE_CONFIG": "sm_61", "STEP": 2}, "needs the device"),
        ((), {"BACKEND": "c-cuda", "HARDWARE_CONFIG": "sm_61"}, "CODE_ONLY=1"),
        (("save", "nowhere/a.c"), {}, "no folder"),
        (("eval", "absent.c"), {}, "cannot read"),
        (("eval", es.__file__), {}, "not what `antares save` writes"),
        (("tf-setup",), {}, "No such command"),
    ],
)
def test_a_mistake_exits_2(antares, arguments, variables, words):
    assert words in antares(*arguments, code=2, **variables)


def test_einsmith_s_own_command_reads_the_dialects(tmp_path):
    np.save(tmp_path / "x.npy", np.int32([-7, 7]))
    files = "-i", f"x={tmp_path / 'x.npy'}", "-o", str(tmp_path / "y.npy")
    with pytest.raises(SystemExit, match="0"):
        einsmith(["run", "y[N] = x[N] / 2", "--dialect", "antares", *files])
    assert np.load(tmp_path / "y.npy").tolist() == [-3, 3]


def test_the_small_commands(antares):
    assert all(name in antares("help") for name in ("rest-server", "COMPUTE_V1"))
    assert re.search(r"c-mcpu +cpu +runs here", antares("backends"))
    assert "CustomOp" in antares("torch-setup")


def test_the_rest_server_gets_its_port_and_back_end(antares, monkeypatch):
    calls = []
    monkeypatch.setattr("einsmith.cli.serve.serve", lambda **options: calls.append(options))
    antares("rest-server", HTTP_PORT=1234, BACKEND="c-cuda", DEVICE_ID=1)
    assert calls == [{"port": 1234, "backend": "c-cuda", "devices": ["cuda:1"]}]
