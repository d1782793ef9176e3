"""A batch: one kernel runs on several sets of tensors, each in blocks of its own.

f(x) over 8 blocks, 3 copies   ->   for block < 24: f([x 0, x 1, x 2][block // 8]) at block % 8
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.ir.expr import Axis, Tensor, as_expr
from einsmith.ir.program import Program
from einsmith.lower.tile import Bind, Kernel


def copy_of(tensor: Tensor, copy: int) -> Tensor:
    return replace(tensor, name=f"{tensor.name} copy {copy}")


def batched_signature(program: Program, copies: int) -> Program:
    """It takes all of one copy's inputs before the next one's, and likewise its outputs."""
    inputs, outputs = (
        tuple(copy_of(tensor, copy) for copy in range(copies) for tensor in tensors)
        for tensors in (program.inputs, program.outputs)
    )
    return replace(program, inputs=inputs, outputs=outputs)


def batched_kernel(kernel: Kernel, copies: int) -> Kernel:
    each, copy = kernel.block.extent, Axis("copy of the batch", copies)
    block = Axis("block of the batch", each * copies)
    places = Bind(copy, as_expr(block // each)), Bind(kernel.block, as_expr(block % each))
    return replace(kernel, block=block, body=(*places, *kernel.body), copy=copy)
