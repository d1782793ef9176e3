"""Devices named by model, by a user's profile, and by an Antares hardware file."""

import codecs

import pytest

import einsmith as es
from einsmith.cli.wsl import wsl_routes
from einsmith.devices.profiles import architectures, load_profile, models

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
LIMITS = {
    "MaxThreadsPerBlock": 512,
    "MaxBlockDimX": 512,
    "MaxSharedMemoryPerBlock": 16384,
    "WarpSize": 32,
    "ClockRate": 705000,
    "MultiProcessorCount": 54,
    "ComputeCapabilityMajor": 8,
    "ComputeCapabilityMinor": 0,
    "GlobalMemoryBusWidth": 1024,
    "MemoryClockRate": 1000000,
}


def hardware(**changes):
    entries = (LIMITS | changes).items()
    return "".join(f"{key}: {value}\n" for key, value in entries if value is not None)


@pytest.fixture
def load(tmp_path):
    def from_file(data, suffix="cfg", target="cuda"):
        path = tmp_path / f"my gpu.{suffix}"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return load_profile(target, str(path))

    return from_file


@pytest.mark.parametrize("target", ["cpu", "cuda", "rocm", "opencl", "webgpu"])
def test_every_name_loads_and_so_does_its_architecture(target):
    for name in architectures(target) + models(target):
        device = load_profile(target, name)
        own = load_profile(target, device.arch)
        assert (device.warp, device.features, device.types) == (own.warp, own.features, own.types)


@pytest.mark.parametrize(
    ("target", "name", "arch", "teraflops"),
    [
        ("cuda", "GeForce RTX 3080", "sm_86", 29.8),
        ("cuda", "rtx5090", "sm_120", 104.8),
        ("rocm", "mi250x", "gfx90a", 47.9),
        ("rocm", "rx-7800-xt", "gfx1101", 37.3),
        ("webgpu", "l40s", "generic", 91.6),
    ],
)
def test_a_model_has_its_published_rate(target, name, arch, teraflops):
    device = load_profile(target, name)
    assert (device.arch, round(device.peak("float32") / 1e12, 1)) == (arch, teraflops)


def test_a_model_of_another_maker_is_refused():
    with pytest.raises(es.TargetError, match=r"no cuda architecture named 'mi300x'.*a model: p100"):
        load_profile("cuda", "mi300x")


@pytest.mark.parametrize(
    "saved",
    [
        hardware(),
        hardware().replace("\n", "\r\n"),
        hardware().replace("\n", "\r"),
        hardware().encode("utf-8-sig"),
        hardware().replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_LE + hardware().encode("utf-16-le"),
        codecs.BOM_UTF16_BE + hardware().encode("utf-16-be"),
        ("# G\u00e9rard's card\n\n" + hardware().replace("\n", " \t\n\n")).encode(),
        hardware().replace(": ", "\u00a0:\u00a0\u201c").replace("\n", "\u201d\n"),
        hardware().replace(": ", " = ").lower().rstrip() + "\x1a",
        hardware(MaxSharedMemoryPerBlock="16,384  # bytes", MaxGridDimX=2**31 - 1),
    ],
    ids=range(11),
)
def test_a_hardware_file_however_it_is_saved(load, saved):
    device = load(saved)
    assert (device.name, device.arch, device.units) == ("my gpu", "sm_80", 54)
    assert (device.local_bytes, device.max_threads) == (16384, 512)
    assert device.peak("float16") == pytest.approx(312e12 / 4)
    assert device.bandwidth == pytest.approx(0.9 * 256e9)


@pytest.mark.parametrize(
    ("major", "minor", "warp", "arch"),
    [(9, 6, 64, "gfx906"), (9, 10, 64, "gfx90a"), (9, 4, 64, "gfx942"), (10, 31, 32, "gfx1031")],
)
def test_a_hardware_file_names_an_amd_gpu(load, major, minor, warp, arch):
    text = hardware(ComputeCapabilityMajor=major, ComputeCapabilityMinor=minor, WarpSize=warp)
    assert load(text, target="rocm").arch == arch


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lacks MaxThreadsPerBlock"),
        (hardware(WarpSize=None), "lacks WarpSize"),
        (hardware(WarpSize="thirty"), "line 4: WarpSize must be an integer, not 'thirty'"),
        (hardware(MaxSharedMemoryPerBlock="49.152"), "must be an integer, not '49.152'"),
        (hardware(MultiProcessorCount=0), "units must be a positive number"),
        (hardware(MaxThreadsPerBlock=8), "max_threads must be 32 or more"),
        (hardware() + "WarpSize: 64", "line 11: WarpSize was 32"),
        (hardware(ClokRate=1), "is ClokRate meant as ClockRate"),
        (hardware(WarpSize=64), "describes no GPU that the target cuda serves"),
        (b"\x7fELF\0\0\0" + bytes(range(1, 200)), "not a text file"),
        (f"{hardware()}# G\u00e9rard".encode("cp1252"), "line 11 is not valid UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_hardware_file_is_explained(load, text, message):
    with pytest.raises(es.TargetError, match=f"my gpu.cfg.*{message}"):
        load(text)


def test_a_profile_changes_its_base(load):
    text = "version = 1\r\nbase = \u201ca100\u201d\r\nunits = 54\r\n[flops]\r\nint8 = 1e12\r\n"
    device = load(text.encode("utf-16"), "toml")
    assert (device.arch, device.features, device.units) == ("sm_80", ("mma",), 54)
    assert (device.peak("float16"), device.peak("int8")) == (156e12, 1e12)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("base = 'sm_80'\nunit = 3", "unknown field 'unit'; did you mean 'units'"),
        ("base = 'sm_80'\nunits = 2.5", "units must be a positive integer"),
        ("base = 'sm_80'\nbandwidth = nan", "bandwidth must be a positive number"),
        ("base = 'sm_80'\nflops = 3", "flops must be a table"),
        ("base = 'sm_80'\nfeatures = ['mma -o x']", "features must be a list of words"),
        ("base = 'sm_80'\ntypes = ['real']", "types must be a list of element types"),
        ("base = 'sm_80'\nwarp = 64", "on sm_80, warp is 32"),
        ("base = 'sm_80'\ntarget = 'rocm'", "describes a device of rocm"),
        ("base = 'gfx942'", "no cuda architecture named 'gfx942'"),
        ("units = 3", "must name a `base`"),
        ("base sm_80", "not valid TOML"),
    ],
)
def test_a_bad_profile_is_explained(load, lines, message):
    with pytest.raises(es.TargetError, match=f"my gpu.toml.*{message}"):
        load(f"version = 1\n{lines}", "toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [("", "must say `version = 1`"), ("version = 2", "has version 2.*upgrade Einsmith")],
)
def test_a_profile_of_no_known_version_is_explained(load, line, message):
    with pytest.raises(es.TargetError, match=f"my gpu.toml {message}"):
        load(f"{line}\nbase = 'sm_80'", "toml")


@pytest.mark.parametrize("kind", ["cuda", "opencl"])
def test_kernels_keep_within_a_file_s_limits(tmp_path, kind):
    (path := tmp_path / "small.cfg").write_text(hardware(MaxThreadsPerBlock=64))
    op = es.op(PRODUCT, target=f"{kind}:{path}")
    kernels = op._variant(*[es.Spec("float16", (2048, 2048))] * 2).artifact.kernels
    assert max(binary.facts["threads"] for _, binary in kernels) <= 64
    assert max(binary.facts.get("shared", 0) for _, binary in kernels) <= 16384


def test_wsl_says_which_routes_reach_the_gpu(tmp_path):
    release = "5.15.153.1-microsoft-standard-WSL2"
    assert not wsl_routes("6.1.0-18-amd64", tmp_path)
    assert "WSL 1" in wsl_routes("4.4.0-19041-Microsoft", tmp_path)["cuda"]
    assert "/dev/dxg" in wsl_routes(release, tmp_path)["cuda"]
    for file in ("dev/dxg", "usr/lib/wsl/lib/libcuda.so.1", "mnt/c/Windows/System32/amdhip64.dll"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    routes = wsl_routes(release, tmp_path)
    assert [name for name, text in routes.items() if text.startswith("open")] == ["cuda", "windows"]
    assert "open for rocm:" in routes["windows"]
