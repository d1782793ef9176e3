"""A kernel's library goes when nothing can call it, and no sooner.

Each case has a process of its own, where PyTorch does not hold OpenMP's runtime in memory.
"""

import subprocess
import sys
from textwrap import dedent

import pytest

from einsmith import settings

PRELUDE = """
import gc, os, threading
import numpy as np
import einsmith as es

x = np.arange(1 << 20, dtype=np.float32) % 64

def loaded():
    gc.collect()
    with open("/proc/self/maps") as maps:
        lines = [line for line in maps if "/einsmith-tmp-" in line or "memfd:einsmith" in line]
    return len({line.split()[4] for line in lines})

def adder(number):
    op = es.op(f"y[I] = x[I] + {number}")
    assert (op(x) == x + number).all() and "#pragma omp" in op.source(x)
    return op

assert es.op("y[] = x[0]")(x) == 0  # so the first library has no threads
adder(0)
lasting = loaded()
assert lasting == 2
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def run(script, before="", **variables):
    environment = settings.child_environment() | {"EINSMITH_NUM_THREADS": "2", **variables}
    environment.pop("OMP_WAIT_POLICY")  # a thread that spins would meet unloaded code at once
    command = [sys.executable, "-c", dedent(before) + PRELUDE + dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("compiler", ["cc", "zig"])
def test_libraries_go_with_their_ops_and_the_threads_live_on(compiler):
    script = """
    ops = [adder(number) for number in range(1, 5)]
    twin = adder(4)
    assert loaded() == lasting + 4
    del ops
    assert loaded() == lasting + 1 and (twin(x) == x + 4).all()
    del twin
    threads = os.listdir("/proc/self/task")
    for turn in range(100):
        adder(1 + turn % 4)
        assert loaded() == lasting
    assert os.listdir("/proc/self/task") == threads
    """
    run(script, EINSMITH_CC=compiler)


def test_a_launch_alone_keeps_its_library():
    run("""
    launch = adder(1)._variant(x).executable.bind().launch
    assert loaded() == lasting + 1
    launch(0, 0, x.ctypes.data, (y := np.zeros_like(x)).ctypes.data)
    assert (y == x + 1).all()
    del launch
    assert loaded() == lasting
    """)


def test_a_finaliser_may_call_an_op_that_is_garbage_too():
    run("""
    class Model:
        def __del__(self):
            survivors.append(self)
            assert (self.op(x) == x + 1).all()

    survivors, model = [], Model()
    model.op, model.cycle = adder(1), model
    del model
    assert loaded() == lasting + 1 and (survivors.pop().op(x) == x + 1).all()
    assert loaded() == lasting
    """)


@pytest.mark.slow
def test_threads_load_run_and_unload_side_by_side_and_outlast_the_interpreter():
    run("""
    def work(first):
        for turn in range(40):
            adder(1 + (first + turn) % 3)
            gc.collect()

    threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert loaded() == lasting

    def forever(op):
        while True:
            op(x)

    threading.Thread(target=forever, args=(adder(1),), daemon=True).start()
    """)


def test_an_op_keeps_a_bounded_number_of_libraries():
    run("""
    from einsmith.api import dispatch, variant_cache

    dispatch._MOST_CALLS = variant_cache._MOST_VARIANTS = 2
    op = es.op("y[I] = x[I] * 2", dynamic=False)
    for size in range(1, 9):
        assert (op(x[:size]) == x[:size] * 2).all()
    assert loaded() <= lasting + 3
    """)


@pytest.mark.slow
def test_a_tuning_in_this_process_keeps_no_loser():
    run("""
    op = es.op("y[I] +=! x[I, J]")
    assert len(op.tune(x.reshape(1024, -1), trials=5, in_process=True, progress=False).trials) == 5
    assert loaded() <= lasting + 1
    """)


def test_libraries_in_memory_give_their_descriptors_back():
    without_a_folder = """
    from einsmith.backends import loading

    def refuse():
        raise PermissionError

    loading.TemporaryFolder = refuse
    """
    script = """
    descriptors = len(os.listdir("/proc/self/fd"))
    for turn in range(12):
        adder(1 + turn % 3)
        assert loaded() == lasting
    assert len(os.listdir("/proc/self/fd")) == descriptors
    """
    run(script, without_a_folder)
