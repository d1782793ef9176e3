"""What every driver of Triton kernels must do alike."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Param, Sym, Tensor
from tests.backends.cuda.rig import ALPHA, SCALE, described, kernel, on, product, tensor_of

everywhere = on("interpreter", "mock", "gpu")
random = np.random.default_rng(0)


def need(rig, feature):
    if feature not in rig.driver.device.features:
        pytest.skip(f"this GPU lacks {feature}")


@everywhere
def test_one_link_serves_every_size(rig):
    linked = rig.link([SCALE], ["y", "x"], [ALPHA])
    for n in (1000, 1, 0, 257):
        x = random.standard_normal(n).astype(np.float32)
        source, target = rig.put(x), rig.put(np.full(n + 8, 5, np.float32))
        linked.bind({"n": n})(0, 0, target.address, source.address, 2.5)
        expected = np.concatenate([x * np.float32(2.5), np.full(8, 5, np.float32)])
        np.testing.assert_array_equal(rig.get(target, expected), expected)


@everywhere
def test_scalars_arrive_in_their_own_types(rig):
    scalars = {
        Param("flag", DType.BOOL): True,
        Param("count", DType.INT64): -(2**40) - 3,
        Param("ratio", DType.FLOAT64): 0.1,
        Param("huge", DType.FLOAT32): -1e39,
    }
    narrow = Param("ratio", DType.FLOAT32)
    out = np.zeros(7)
    arguments = {param.name: param for param in scalars} | {
        "narrow": narrow,
        "small": Sym("small", 5),
        "large": Sym("large", 2**33),
    }
    body = "\n".join(f"tl.store(out + {at}, {name})" for at, name in enumerate(arguments))
    source = kernel(body, out=tensor_of("out", out), **arguments)
    scalars[narrow] = 0.1
    found = rig.run([source], {"out": out}, scalars=scalars, sizes={"small": 9, "large": 2**35})
    assert found["out"].tolist() == [
        1,
        -(2**40) - 3,
        0.1,
        -np.inf,
        float(np.float32(0.1)),
        9,
        2**35,
    ]


@everywhere
def test_each_kernel_has_its_own_fault_word(rig):
    words = rig.driver.allocate_shared(12)
    assert words.address % 256 == 0
    assert not words.read(0, 12).any()
    back = replace(
        SCALE, arguments=SCALE.arguments[-1:] + SCALE.arguments[1:-1] + SCALE.arguments[:1]
    )
    arrays = {"x": np.full(10, 600, np.float32), "y": np.zeros(10, np.float32)}
    sources = [replace(SCALE, blocks=0), SCALE, back]
    found = rig.run(sources, arrays, scalars={ALPHA: 2.0}, sizes={"n": 10}, faults=words.address)
    assert found["x"].tolist() == [2400] * 10
    assert words.read(0, 12).view(np.int32).tolist() == [0, 0, 7]


@everywhere
def test_a_dependent_launch_sees_the_one_before(rig):
    need(rig, "pdl")
    x = np.arange(4096, dtype=np.int32)
    a, b = tensor_of("a", x), tensor_of("b", x)
    body = """
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(target + i, tl.load(source + 4095 - i) + 1)
    """
    there, back = (
        kernel(body, blocks=8, options={"overlaps": True}, source=source, target=target)
        for source, target in [(a, b), (b, a)]
    )
    found = rig.run([there, back] * 3, {"a": x, "b": np.zeros_like(x)})
    np.testing.assert_array_equal(found["a"], x + 6)
    if rig.mock:
        assert [config.numAttrs for config in rig.mock.launches] == [1] * 6


@everywhere
@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.INT8])
def test_a_ragged_product_through_descriptors(rig, dtype):
    need(rig, "tma")
    linked = rig.link([product(dtype, k=128 // dtype.itemsize)], ["a", "b", "c"])
    for m, k in [(200, 208), (1, 16), (3, 0)]:
        launch = linked.bind({"m": m, "k": k})
        kept = []
        for _ in range(2):
            a, b = (random.integers(-4, 5, (n, k)).astype(dtype.numpy) for n in (m, 72))
            expected = a.astype(np.float32) @ b.astype(np.float32).T
            kept += [rig.put(a), rig.put(b), rig.put(np.full_like(expected, np.nan))]
            launch(0, 0, *(memory.address for memory in kept[-3:]))
            np.testing.assert_array_equal(rig.get(kept[-1], expected), expected)


@everywhere
def test_a_strided_box_reads_zero_outside_its_tensor(rig):
    need(rig, "tma")
    x = random.standard_normal((3, 7, 12))
    out = np.zeros((2, 8, 16))
    view = Tensor("x", DType.FLOAT64, (3, 5, 10), (84, 12, 1))
    body = """
    at = tl.arange(0, 256).reshape(2, 8, 16)
    tl.store(out + at, x.load([2, -1, -2]))
    """
    source = kernel(body, x=described(view, 2, 8, 16), out=tensor_of("out", out))
    expected = np.zeros_like(out)
    expected[0, 1:6, 2:12] = x[2, :5, :10]
    np.testing.assert_array_equal(rig.run([source], {"x": x, "out": out})["out"], expected)
    if rig.mock:
        assert rig.mock.maps[0]["type"] == 8  # CU_TENSOR_MAP_DATA_TYPE_FLOAT64
        assert rig.mock.maps[0]["box"][:3].tolist() == [16, 8, 2]


@everywhere
def test_threads_share_one_launch(rig):
    launch = rig.link([SCALE], ["x", "y"], [ALPHA]).bind({"n": 64})
    x = np.arange(64, dtype=np.float32)
    source, targets = rig.put(x), [rig.put(x) for _ in range(64)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: launch(0, 0, source.address, targets[n].address, n), range(64)))
    for n, target in enumerate(targets):
        np.testing.assert_array_equal(rig.get(target, x), x * n)


@everywhere
def test_memory_is_aligned_and_can_be_filled_written_and_read(rig):
    memory = rig.driver.allocate(100)
    assert memory.address % 256 == 0
    memory.fill(255)
    memory.write(np.arange(3, dtype=np.uint8), 10)
    assert memory.read(9, 5).tolist() == [255, 0, 1, 2, 255]
    assert rig.driver.allocate(0).read(0, 0).size == 0


@everywhere
def test_the_clock_gives_a_time(rig):
    launch = rig.link([SCALE], ["x", "y"], [ALPHA]).bind({"n": 64})
    x = np.ones(64, np.float32)
    source, target = rig.put(x), rig.put(x)
    call = lambda stream: launch(stream, 0, source.address, target.address, 3.0)  # noqa: E731
    assert 0 < rig.driver.time([call] * 3, 0.01) < np.inf
    np.testing.assert_array_equal(rig.get(target, x), 3 * x)


@on("gpu")
def test_launches_follow_a_pytorch_stream_and_its_graph_capture(rig):
    torch = pytest.importorskip("torch")
    x, y = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    launch = rig.link([SCALE], ["x", "y"], [ALPHA]).bind({"n": 1000})
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        x.fill_(4)
        launch(stream.cuda_stream, 0, x.data_ptr(), y.data_ptr(), 2.0)
        assert y.sum().item() == 8000, "the launch did not wait for its stream"

    with torch.cuda.graph(graph):
        unloaded = replace(SCALE, warps=2)
        launch = rig.link([unloaded], ["x", "y"], [ALPHA]).bind({"n": 1000})
        words = rig.driver.allocate_shared(1 << 17)
        launch(
            torch.cuda.current_stream().cuda_stream, words.address, x.data_ptr(), y.data_ptr(), 3
        )
    assert y.sum().item() == 8000, "the launch ran instead of being captured"
    x.fill_(2000)
    graph.replay()
    assert y.sum().item() == 6_000_000
    assert words.read(0, 4).view(np.int32).tolist() == [7]
