"""What generated kernels reach on the default device. Each also runs with `python -m`."""

from __future__ import annotations

from einsmith.api.op import op
from einsmith.api.spec import Spec
from einsmith.backends.registry import device_for
from einsmith.compat.autort.devices import default_target

__all__ = ["fp32test", "memtest", "mmtest"]

_CHAINS, _STEPS = 8, 32


def memtest() -> float:
    """Prints and returns the bytes a second of a copy that no cache holds."""
    count = 2**27 if _is_gpu() else 2**25
    rate = 8 * count / _seconds("y[N] = x[N]", x=(count,))
    print(f"AutoRT Device Memory Bandwidth: (Actual ~= {rate / 1e9:.2f} GB/s) on {_name()}")
    return rate


def fp32test() -> float:
    """Prints and returns the operations a second of independent float32 multiply-adds."""
    count = 2**24 if _is_gpu() else 2**18
    chains = (
        "(" * _STEPS + "x[N]" + "".join(f" * x[N] + {start + step}.5)" for step in range(_STEPS))
        for start in range(_CHAINS)
    )
    operations = count * (2 * _CHAINS * _STEPS + _CHAINS - 1)
    rate = operations / _seconds("y[N] = " + " + ".join(chains), x=(count,))
    print(f"AutoRT FP32 TFLOPS: (Actual ~= {rate / 1e12:.4g} TFLOPS) on {_name()}")
    return rate


def mmtest() -> float:
    """Prints and returns the operations a second of an untuned float32 matrix product."""
    size = 4096 if _is_gpu() else 1024
    square = (size, size)
    rate = 2 * size**3 / _seconds("c[M, N] +=! a[M, K] * b[K, N]", a=square, b=square)
    print(f"AutoRT MM {size}x{size}x{size}: (Actual ~= {rate / 1e12:.4g} TFLOPS) on {_name()}")
    return rate


def _is_gpu() -> bool:
    return default_target() != "cpu"


def _name() -> str:
    return device_for(default_target()).name


def _seconds(text: str, **shapes: tuple[int, ...]) -> float:
    from einsmith.tune.measure import measure

    specs = {name: Spec("float32", shape) for name, shape in shapes.items()}
    variant = op(text, target=default_target())._variant(specs)
    return measure(variant.program, variant.artifact, variant.context.target, {})
