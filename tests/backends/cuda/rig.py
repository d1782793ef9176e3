"""Small Triton kernels written by hand, and a way to run them on any driver."""

import textwrap
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from einsmith.backends.registry import builder_for
from einsmith.codegen.source import Descriptor, ErrorFlag, Source
from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ir.expr import Param, Sym, Tensor, ceil_div

HEAD = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _affine(a, b, c, d):
    return a * c, b * c + d


"""


def kernel(body, *, blocks=1, written=None, name="probe", options=None, **arguments):
    """`arguments` maps the kernel's parameters to what they stand for."""
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = f"{HEAD}@triton.jit\ndef {name}({', '.join(arguments)}):\n{lines}\n"
    values = tuple(arguments.values())
    tensors = [a.tensor if isinstance(a, Descriptor) else a for a in values]
    tensors = [t for t in tensors if isinstance(t, Tensor) and t.name in (written or t.name)]
    return Source(name, "triton", text, values, tuple(tensors), blocks, **(options or {}))


def tensor_of(name, array):
    return Tensor.dense(name, DTYPES[array.dtype.name], array.shape)


def described(tensor, *block):
    return Descriptor(tensor, tensor.shape, tensor.strides, block)


N = Sym("n", 1000)
ALPHA = Param("alpha", DType.FLOAT32)
X, Y = (Tensor.dense(name, DType.FLOAT32, (N,)) for name in "xy")
SCALE = kernel(
    """
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + i, mask=i < n, other=0.0)
    if tl.sum((value > 1000).to(tl.int32)) > 0:
        tl.store(fault, 7)
    tl.store(y + i, value * alpha, mask=i < n)
    """,
    name="scale",
    blocks=ceil_div(N, 256),
    x=X,
    n=N,
    alpha=ALPHA,
    fault=ErrorFlag(),
    y=Y,
)


def product(dtype=DType.FLOAT16, *, k=64, stages=3):
    """c = a @ b.T through descriptors, with M and K known only at run time."""
    rows, depth = Sym("m", 200), Sym("k", 208, 16)
    a = Tensor.dense("a", dtype, (rows, depth))
    b = Tensor.dense("b", dtype, (72, depth))
    c = Tensor.dense("c", DType.FLOAT32, (rows, 72))
    return kernel(
        f"""
        row = tl.program_id(0) * 128
        total = tl.zeros((128, 128), tl.{"int32" if dtype.is_integer else "float32"})
        for at in tl.range(0, depth, {k}):
            total = tl.dot(a.load([row, at]), b.load([0, at]).T, total, out_dtype=total.dtype)
        c.store([row, 0], total.to(tl.float32))
        """,
        name="product",
        blocks=ceil_div(rows, 128),
        options={"stages": stages},
        a=described(a, 128, k),
        depth=depth,
        b=described(b, 128, k),
        c=described(c, 128, 128),
    )


@cache
def built(source, device):
    return builder_for("triton", device).build(source, device)


@dataclass
class Rig:
    driver: object
    mock: object = None

    def link(self, sources, tensors, params=()):
        kernels = [(source, built(source, self.driver.device)) for source in sources]
        for source, binary in kernels if self.mock else ():
            self.mock.teach(source, binary)
        return self.driver.link(kernels, tensors, params)

    def put(self, array):
        memory = self.driver.allocate(array.nbytes)
        memory.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return memory

    def get(self, memory, like):
        return memory.read(0, like.nbytes).view(like.dtype).reshape(like.shape)

    def run(self, sources, arrays, *, scalars=None, sizes=None, faults=0):
        """Gives what the arrays hold afterwards."""
        scalars = scalars or {}
        memories = {name: self.put(array) for name, array in arrays.items()}
        launch = self.link(sources, list(arrays), list(scalars)).bind(sizes or {})
        launch(0, faults, *(memory.address for memory in memories.values()), *scalars.values())
        return {name: self.get(memories[name], array) for name, array in arrays.items()}

    def compute(self, body, *, blocks=1, **arrays):
        tensors = {name: tensor_of(name, array) for name, array in arrays.items()}
        return self.run([kernel(body, blocks=blocks, **tensors)], arrays)


def on(*kinds):
    """Runs a test with each of these kinds of `rig`."""
    cases = [pytest.param(k, marks=[pytest.mark.gpu] if k == "gpu" else []) for k in kinds]
    return pytest.mark.parametrize("rig", cases, indirect=True)
