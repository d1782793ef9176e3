import json
from dataclasses import fields

import pytest

import einsmith as es
from einsmith.compiler import config as configs
from einsmith.compiler.config import Config

X = es.Spec("float32", (64,))


def text(**kernel):
    kernel = {"skeleton": "map", "cols": [0], "n": 32, **kernel}
    return json.dumps({"version": 1, "fusion": "full", "kernels": [kernel]})


def source(target, **kernel):
    return es.op("y[I] = x[I] + 1", target=target, config=text(**kernel)).source(X)


def test_options_are_written_in_the_order_of_version_1():
    options = {"swizzle": 2, "warps": 8, "stages": 3, "tma": "all", "overlap": True}
    options |= {"micro": [2, 2], "threaded": False, "emitter": "hopper", "cluster": 2}
    options |= {"alternate": True, "stream": True, "delay": True}
    assert Config.from_text(text(**dict(reversed(options.items())))).to_text() == text(**options)


def test_emitters_that_share_an_option_agree_on_its_type_and_default():
    for field in (field for each in configs._SCHEDULE_TYPES for field in fields(each)):
        known = configs.FIELDS[field.name]
        assert (field.type, field.default) == (known.type, known.default)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90", "webgpu:generic"])
def test_a_config_equals_its_own_text_read_back(target):
    default = es.op("y[I] = x[I] + 1", target=target)._variant(X).compiler.default()
    assert {Config.from_text(default.to_text())} == {default}


def test_another_emitters_option_is_ignored_where_version_1_did_so():
    assert source("cpu", warps=8, tma="all", delay=True, cluster=1) == source("cpu")


@pytest.mark.parametrize(
    ("target", "kernel", "cause"),
    [
        ("cpu", {"cluster": 2}, "the default emitter has no option 'cluster'"),
        ("cpu", {"micro": [0, 1]}, "must be positive"),
        ("cuda:sm_90", {"emitter": "simt", "stream": True}, "simt emitter has no option 'stream'"),
        ("cuda:sm_90", {"warps": 3}, "powers of two"),
        ("cuda:sm_90", {"stages": 0}, "must be positive"),
        ("cuda:sm_90", {"tma": "some"}, "tma must be one of"),
        ("cuda:sm_90", {"wraps": 4}, "unknown field 'wraps'"),
    ],
)
def test_a_bad_option_is_named(target, kernel, cause):
    with pytest.raises(es.ProgramError, match=cause):
        source(target, **kernel)
