"""Bad models are refused by name, at once, and before anything is built."""

import os
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import einsmith as es
from einsmith.onnx import limits
from einsmith.onnx.registry import converters
from einsmith.onnx.schemas import NEWEST_OPSET
from tests.onnx.models import assembled, check, parsed, port

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def no_builds(monkeypatch):
    monkeypatch.setattr("einsmith.graph.compile.build_kernels", None)


def refusal(model, *args, kind=es.ProgramError):
    with pytest.raises(kind) as caught:
        es.model(model)(*args) if args else es.model(model)
    return str(caught.value)


def test_all_that_is_lacking_is_in_one_message():
    message = refusal(
        parsed(
            """g (float[2, 3] x, string[2] words, seq(float[2]) xs)
            => (float[?] y, complex64[2] z) {
            a = Unique(x)
            b = local.Wrapped(a)
            c = If(flag) <then_branch = t () => (float[?] u) { u = RandomNormalLike(b) },
                          else_branch = e () => (float[?] v) { v = Pad<mode = "spiral">(b, b) }>
            y = other.Mystery(c, words, xs)
            z = Cast<to = 14>(x)
            idle = Bernoulli(x)
        }
        <domain: "local", opset_import: ["": 21]>
        Wrapped (p) => (q) { q = NonMaxSuppression(p, p) }""",
            flag=True,
        )
    )
    lacks = ("Unique", "RandomNormalLike", "other.Mystery", "NonMaxSuppression", "'spiral'")
    for name in (*lacks, "string", "sequence", "complex64"):
        assert name in message
    assert "Bernoulli" not in message  # no output needs it


def test_faults_that_show_only_with_sizes_are_in_one_message(no_builds):
    model = parsed("""g (float[2, 3] x) => (float[?] y, float[?] z) {
        a = Softmax<axis = 5>(x)
        y = Relu(a)
        z = MatMul(x, x)
    }""")
    message = refusal(model, X)
    assert "Softmax: the axis 5" in message and "MatMul" in message and "Relu" not in message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, ghost)", "nothing assigns.*'ghost'"),
        ("a = Relu(y) y = Relu(a)", "depends on itself"),
        ("y = Relu(x) y = Relu(x)", "'y' is assigned twice"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
        ("y = Softmax<axis = 1.5>(x)", "axis is not of type INT"),
        ("y = Relu<slope = 2>(x)", "no attribute 'slope'"),
        ("i = Shape(x) y = Add(x, i)", "types float and int64"),
        ("y = Shape(x)", "declared as float, and is of type int64"),
        ("s = Constant<value_ints = [4, -1]>() y = Reshape(x, s)", r"\[2, 3\] cannot become"),
        ("i = Constant<value_int = 2>() y = Gather(x, i)", "out of range"),
        ("y = Transpose<perm = [0, 0]>(x)", "repeated"),
        ('y = Einsum<equation = "ij->k);">(x)', "equation is malformed"),
    ],
)
def test_malformed_nodes(body, cause, no_builds):
    with pytest.raises(es.Error, match=cause):
        es.model(parsed(f"g (float[2, 3] x) => (float[?] y) {{ {body} }}"))(X)


def test_an_operator_of_a_later_opset_is_refused(monkeypatch):
    monkeypatch.setattr("einsmith.onnx.checks.NEWEST_OPSET", 12)
    model = parsed("g (float[2] x) => (float[2] y) { y = Abs(x) }")
    assert "Abs of opset 13 is not supported" in refusal(model)
    model.opset_import[0].version = 999
    assert "opset 999 is not supported" in refusal(model)


def test_a_shape_from_much_data_is_refused(no_builds):
    model = parsed("g (float[n] x) => (int64[1, ?] y) { y = NonZero(x) }")
    assert "NonZero: a shape depends on" in refusal(model, np.ones(10_000, np.float32))


def weighted():
    text = "g (float[2, 3] x) => (float[2, 400] y) { p = MatMul(x, w) y = Add(p, b) }"
    values = np.random.default_rng(0).standard_normal((4, 400), np.float32)
    return parsed(text, w=values[:3], b=values[3])


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole, path = weighted().SerializeToString(), tmp_path / "cut.onnx"
    for length in (
        *range(80),
        *range(80, len(whole), 97),
        *range(len(whole) - 30, len(whole) - 11),
    ):
        path.write_bytes(whole[:length])
        assert "truncated" in refusal(path)


def test_damaged_bytes_raise_only_our_errors(tmp_path, no_builds):
    text = """g (float[2, 3] x) => (float[?, ?] y) {
        s = Shape(x) t = Transpose<perm = [1, 0]>(x) r = Reshape(t, s) a = Slice(r, k, s)
        p = Pad<mode = "edge">(a, pads) c = Concat<axis = 1>(p, p) y = Softmax<axis = -1>(c)
    }"""
    whole = parsed(text, k=[0, 1], pads=[0, 1, 1, 0]).SerializeToString()
    path, refused = tmp_path / "damaged.onnx", 0
    for seed in range(300):
        random, damaged = Random(seed), bytearray(whole)
        damaged[random.randrange(len(whole))] = random.choice([0, 1, 2, 127, 255, seed % 256])
        path.write_bytes(damaged)
        try:
            model = es.model(path)
            if len(model.inputs) == 1:
                model._source.build(*built_on(model, X))
        except es.Error:
            refused += 1
    assert 100 < refused < 300


def built_on(model, x):
    from einsmith.graph.builder import GraphBuilder
    from einsmith.ir.dtypes import FLOAT32

    builder = GraphBuilder()
    return builder, {model.inputs[0]: builder.input(FLOAT32, x.shape)}


def test_a_tensor_with_too_few_bytes_is_refused():
    model = weighted()
    model.graph.initializer[0].raw_data = b"1234"
    assert "'w' is damaged" in refusal(model)


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in a file beside it, and a copy of that file outside its folder."""
    (folder := tmp_path / "model").mkdir()
    onnx.save(weighted(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "outside.data").write_bytes((folder / "m.data").read_bytes())
    return folder / "m.onnx"


def relocate(path, **fields):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for each in model.graph.initializer for entry in each.external_data):
        entry.value = str(fields.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())


def test_external_data_is_read_beside_the_model(external):
    (external.parent / "inner").mkdir()
    (external.parent / "m.data").rename(external.parent / "inner" / "m.data")
    relocate(external, location="inner/m.data")
    check(external, {"x": X})


def test_a_hubs_links_to_one_folder_of_blobs_are_followed(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(f"../model/{name}")
    np.testing.assert_array_equal(es.model(snapshot / "m.onnx")(X), es.model(weighted())(X))


@pytest.mark.parametrize(
    "location",
    ["../outside.data", "{root}/outside.data", "link", "up/outside.data", "..\\outside.data"],
)
def test_data_outside_the_folder_is_refused(external, tmp_path, location):
    (external.parent / "link").symlink_to(tmp_path / "outside.data")
    (external.parent / "up").symlink_to(tmp_path)
    relocate(external, location=location.format(root=tmp_path))
    assert "leaves the model's folder" in refusal(external)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": "gone.data"}, "'gone.data' is missing"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "loop"}, "cannot be read"),
        ({"location": ""}, "not the name of a file"),
        ({"offset": 10**6}, "'m.data' is truncated"),
        ({"offset": -4}, "damaged"),
        ({"offset": "x"}, "damaged"),
        ({"length": 8}, "damaged"),
    ],
)
def test_external_data_that_cannot_be_read(external, fields, cause):
    os.mkfifo(external.parent / "pipe")
    (external.parent / "loop").symlink_to("loop")
    relocate(external, **fields)
    assert cause in refusal(external)


def test_a_proto_has_no_folder_for_external_data(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    assert "give the model's path" in refusal(onnx.load(external, load_external_data=False))


def test_names_never_become_code(tmp_path):
    names = [
        'x"); abort(); /*',
        "*/\n#error y",
        "__import__('os').abort()",
        "%s%n\x1b{0}",
        "é" * 300,
    ]
    x, w, a, y, size = names
    nodes = [
        helper.make_node("Mul", [x, w], [a], name=y),
        helper.make_node("Exp", [a], [y], name=x),
    ]
    model = assembled(nodes, [port(x, X, [size, 3])], [y], initializers={w: X[0] / 9})
    source = check(model, {x: X}, dynamic=True).source(X)
    assert not any(part in source for part in ("abort", "#error y", "%n", "é"))
    model.graph.node[0].op_type = w
    message = refusal(model)
    assert repr(w) in message and "\n#error" not in message


def function(name, callees):
    pairs = enumerate(callees)
    nodes = [
        helper.make_node(op, [f"v{at}"], [f"v{at + 1}"], domain="local" * (op != "Neg"))
        for at, op in pairs
    ]
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["v0"], [f"v{len(callees)}"], nodes, imports)


@pytest.mark.parametrize(
    ("depth", "calls", "last", "cause"),
    [
        (20, 4, "Neg", "number of nodes, with functions expanded"),
        (3000, 1, "Neg", "nesting of subgraphs and functions"),
        (3, 1, "F0", "local.F0 calls itself"),
    ],
)
def test_functions_that_never_end(depth, calls, last, cause):
    model = parsed("g (float[2] x) => (float[2] y) { y = local.F0(x) }")
    model.functions.extend(function(f"F{at}", [f"F{at + 1}"] * calls) for at in range(depth))
    model.functions.append(function(f"F{depth}", [last]))
    assert cause in refusal(model)


def test_an_attribute_of_the_wrong_type_through_a_function(no_builds):
    text = """g (float[2, 3] x) => (float[2, 3] y) { y = local.F<rate = "1); abort(">(x) }
    <domain: "local", opset_import: ["": 21]>
    F <rate> (x) => (y) { y = Elu<alpha: float = @rate>(x) }"""
    assert "alpha is not of type FLOAT" in refusal(parsed(text), X)


def test_subgraphs_that_nest_too_deeply():
    model = parsed("g (bool x) => (bool y) { y = Not(x) }")
    for _ in range(limits.MAX_NESTING + 1):
        inner = helper.make_graph(model.graph.node, "inner", [], model.graph.output)
        leaf = helper.make_graph([], "leaf", [], [helper.make_empty_tensor_value_info("x")])
        model.graph.node[0].CopyFrom(
            helper.make_node("If", ["x"], ["y"], then_branch=inner, else_branch=leaf)
        )
    assert "nesting of subgraphs" in refusal(model)


LOOP = """y = Loop(n, , x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
    d = Identity(c) w = Identity(v)
}>"""


@pytest.mark.parametrize(
    ("body", "n", "cause"),
    [
        ("y = ConstantOfShape(n)", [2**30, 2**30], "limit"),
        ("z = ConstantOfShape(n) y = NonZero(z)", [2**18, 2**18], "decides a shape"),
        ("y = Expand(x, n)", [2**62, 2, 3], "limit"),
        ("y = Tile(x, n)", [2**31, 2**31], "limit"),
        ("y = Unsqueeze(x, n)", range(40), "the rank of 'y' is 42"),
        (LOOP, 2**62, "steps to unroll"),
    ],
)
def test_sizes_past_the_limits(body, n, cause, no_builds):
    model = parsed(f"g (float[2, 3] x) => (float[?] y) {{ {body} }}", n=np.array(n))
    assert cause in refusal(model, X, kind=es.Error)


def test_a_tensor_that_only_claims_to_be_huge():
    model = weighted()
    model.graph.initializer[0].CopyFrom(TensorProto(name="w", data_type=1, dims=[2**40, 2**40]))
    assert "past a limit" in refusal(model)


def test_the_manual_names_each_operator_that_is_lacking():
    page = (Path(__file__).parents[2] / "docs/reference/onnx.md").read_text("utf-8")
    table = page.partition("| not supported |")[2].partition("\n\n")[0]
    schemas = (s for s in onnx.defs.get_all_schemas() if s.since_version <= NEWEST_OPSET)
    bare = {
        s.name
        for s in schemas
        if not (s.domain or s.has_function or s.has_context_dependent_function)
    }
    assert [name for name in bare - {*converters()} if f"`{name}`" not in table] == []
