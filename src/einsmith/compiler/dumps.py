"""What `EINSMITH_DEBUG` asks for: the stages of a compilation, as text files in one folder."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping, Sequence

from einsmith import settings
from einsmith.codegen.names import Names
from einsmith.codegen.source import SourceModule
from einsmith.compiler.config import Config
from einsmith.devices.device import Device
from einsmith.ir.printer import print_program
from einsmith.lower.printer import print_kernel
from einsmith.lower.tile import Kernel
from einsmith.plan.planner import Plan
from einsmith.plan.printer import print_plan

_LONGEST_NAME = 40
_SUFFIXES = {"triton": "py", "cuda": "cu", "opencl": "cl"}


def dump_stages(
    source_module: SourceModule,
    device: Device,
    plan: Plan,
    config: Config,
    kernels: Sequence[Kernel],
) -> None:
    program = source_module.program
    files = {
        "1_program.txt": print_program(program),
        "2_plan.txt": print_plan(plan),
        "3_config.json": config.to_text() + "\n",
        "4_tiles.txt": "\n".join(map(print_kernel, kernels)),
    }
    for at, source in enumerate(source_module.launches):
        files[f"5_source_{at}.{_SUFFIXES.get(source.language, source.language)}"] = source.text
    name = "_".join(tensor.name for tensor in program.outputs)
    dump(f"{device.target}_{device.arch}_{name}", files)


def dump(title: str, files: Mapping[str, str]) -> None:
    """Writes the files to a folder named for the title and their contents, if dumps are wanted."""
    root = settings.debug_dir()
    if root is None:
        return
    contents = {name: text.encode(errors="replace") for name, text in files.items()}
    digest = hashlib.sha256(b"\0".join(contents.values())).hexdigest()[:10]
    folder = root / f"{Names(()).fresh(title)[:_LONGEST_NAME]}-{digest}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in contents.items():
            (folder / name).write_bytes(data)
    except OSError as error:
        warnings.warn(f"EINSMITH_DEBUG: cannot write to {root}: {error.strerror}", stacklevel=2)
