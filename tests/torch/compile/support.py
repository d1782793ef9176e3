"""What the tests of the back end share."""

import ctypes

import numpy as np
import pytest
import torch

from einsmith.backends.cpu.driver import CpuDriver
from einsmith.codegen.source import Source
from einsmith.compiler.config import Config
from einsmith.graph import windows
from einsmith.ir.expr import Axis, Expr, Read, Sym, as_expr, as_size
from einsmith.ir.program import Program
from einsmith.ir.walk import rewrite
from einsmith.kernel_cache import batch
from einsmith.reference.evaluator import evaluate
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.layout import concrete, span
from einsmith.torch.bench.subjects import tensors_in
from einsmith.torch.compile import Report, backend, specialization

strict = pytest.mark.filterwarnings("error:.*could not be:einsmith.errors.FallbackWarning")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def compiled(function, dynamic=False, **options):
    """The function under the back end, and its report."""
    report = Report()
    options["report"] = report
    return torch.compile(function, backend=backend, dynamic=dynamic, options=options), report


def assert_same(results, expected, tolerance=1e-4):
    """Each tensor's largest error is small beside its largest element."""
    results, expected = tensors_in(results), tensors_in(expected)
    assert len(results) == len(expected) > 0
    for ours, theirs in zip(results, expected, strict=True):
        scale = float(theirs.detach().double().abs().max()) if theirs.numel() else 0.0
        allowed = tolerance * scale if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed)


def titles(report):
    return [(kernel.uses, kernel.title.partition(" ->")[0]) for kernel in report.kernels]


def shorten_windows(monkeypatch):
    """So that a small graph is planned in many, whose plans disagree at their edges."""
    for name, value in (("_SHORTEST", 2), ("_LONGEST", 6), ("_MARGIN", 1)):
        monkeypatch.setattr(windows, name, value)
    monkeypatch.setattr(batch, "_LEAST_JOBS", 1000)


def interpret(monkeypatch):
    """Runs each partition in the reference evaluator, on the run's own memory, with no build."""

    def build(kernels):
        for kernel in kernels:
            program = kernel.lowered.program
            source = Source("reference", "reference", "", (), (), 1)
            ends = program.inputs, program.outputs, program.params, program.assumptions
            kernel.artifact = Artifact(
                "cpu", Config("full", ()).to_text(), *ends, ((source, program),)
            )
        return {}

    def link(driver, kernels, *arguments):
        if kernels and isinstance(kernels[0][1], Program):
            return _Interpreted(kernels[0][1])
        return real(driver, kernels, *arguments)

    real = CpuDriver.link
    monkeypatch.setattr(specialization, "build_kernels", build)
    monkeypatch.setattr(CpuDriver, "link", link)


class _Interpreted:
    def __init__(self, program):
        self.program = program

    def bind(self, sizes):
        program = self.program
        tensors = [
            concrete(each, sizes) for each in dict.fromkeys(program.inputs + program.outputs)
        ]

        def launch(stream, flags, *arguments):
            arrays = {t.name: _array_at(at, t) for t, at in zip(tensors, arguments, strict=False)}
            values = {tensor.name: arrays[tensor.name] for tensor in program.inputs}
            scalars = zip(program.params, arguments[len(tensors) :], strict=True)
            values |= {param.name: value for param, value in scalars}
            results = evaluate(_at_sizes(program, sizes), values)
            for tensor in program.outputs:
                arrays[tensor.name][...] = results[tensor.name]

        return launch


def _at_sizes(node, sizes):
    """A program, or any part of one, with numbers in place of its symbols."""

    def size(extent):
        return as_size(_at_sizes(as_expr(extent), sizes))

    def rule(each):
        match each:
            case Sym(name):
                return as_expr(sizes[name])
            case Axis(name, extent):
                return Axis(name, size(extent))
            case Read(tensor, indices, checked):
                return Read(concrete(tensor, sizes), indices, checked)

    if not sizes:
        return node
    if isinstance(node, Expr):
        return rewrite(node, rule)
    if isinstance(node, tuple):
        return tuple(_at_sizes(each, sizes) for each in node)
    if hasattr(node, "strides"):
        return concrete(node, sizes)
    if hasattr(node, "__dataclass_fields__"):
        return type(node)(**{name: _at_sizes(part, sizes) for name, part in vars(node).items()})
    return node


def _array_at(address, tensor):
    size = max(span(tensor)[1], tensor.dtype.itemsize)
    memory = (ctypes.c_char * size).from_address(address) if address else bytearray(size)
    strides = [step * tensor.dtype.itemsize for step in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype.numpy, memory, strides=strides)
