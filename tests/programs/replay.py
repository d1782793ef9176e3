"""Compares the source that two versions generate for the suite, random programs and the jobs.

python -m tests.programs.replay HEAD      # against the working tree
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.suite import workloads
from tests.programs.corners import CornerWriter
from tests.programs.generator import random_case
from tests.programs.layers import LayerWriter

ROOT = Path(__file__).resolve().parents[2]
_TARGETS = ("cpu", "cuda:sm_90", "cuda:sm_80", "webgpu:generic")


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("old", help="a commit, or a folder that holds the package")
    add("new", nargs="?", default=str(ROOT / "src"), help="another; by default the working tree")
    add("--targets", nargs="+", default=_TARGETS)
    add("--seeds", type=int, default=40, help="how many random programs")
    add("--suite", action=argparse.BooleanOptionalAction, default=True)
    add("--jobs", nargs="*", help="also the small forms of these jobs, or of all, on the CPU")
    add("--lines", type=int, default=40, help="how much of each difference to show")
    return parser


def _plain(value):
    if not isinstance(value, np.ndarray):
        return value
    return [value.dtype.name, value.shape, [step // value.itemsize for step in value.strides]]


def _requests(options):
    cases = [
        random_case(seed, writer=(None, CornerWriter, LayerWriter)[seed % 3])
        for seed in range(options.seeds)
    ]
    for target in options.targets:
        for row in workloads("cpu" if target == "cpu" else "gpu") if options.suite else ():
            request = {"text": row.program, "in": row.inputs, "out": {}}
            yield f"{row.name} on {target}", request | {"options": {"target": target}}
        for seed, case in enumerate(cases):
            arrays = {"in": case.arguments, "out": case.out}
            request = {key: {n: _plain(v) for n, v in own.items()} for key, own in arrays.items()}
            own = case.options | {"target": target, "outputs": case.outputs}
            yield f"seed {seed} on {target}", request | {"text": case.text, "options": own}
    if options.jobs is not None:
        from benchmarks.jobs import JOBS

        yield from ((f"job {name}", {"job": name}) for name in options.jobs or JOBS)


def _package(version, folder):
    """The folder that holds `einsmith` as of a version."""
    if Path(version, "einsmith").is_dir():
        return Path(version).resolve()
    command = ["git", "-C", ROOT, "archive", "--end-of-options", version, "src"]
    archive = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"{version} is neither a commit nor a folder that holds einsmith")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def _record(version, requests, folder):
    folder.mkdir()
    paths = os.pathsep.join(map(str, [_package(version, folder), ROOT]))
    environment = os.environ | {"PYTHONPATH": paths, "EINSMITH_CACHE_DIR": str(folder / "store")}
    script = Path(__file__).with_name("record.py")
    return subprocess.Popen([sys.executable, script, requests, folder / "found"], env=environment)


def main(*words):
    options = _parser().parse_args(words)
    with tempfile.TemporaryDirectory() as name:
        requests, sides = Path(name, "requests"), [Path(name, "old"), Path(name, "new")]
        requests.write_text(json.dumps(dict(_requests(options))), "utf-8")
        versions = zip((options.old, options.new), sides, strict=True)
        recorders = [_record(version, requests, side) for version, side in versions]
        statuses = [recorder.wait() for recorder in recorders]
        if any(statuses):
            sys.exit("a version could not be recorded")
        old, new = (json.loads((side / "found").read_text("utf-8")) for side in sides)
    changed = [name for name in old if old[name] != new[name]]
    for name in changed:
        texts = (found[name].splitlines() for found in (old, new))
        lines = list(difflib.unified_diff(*texts, options.old, options.new, lineterm="", n=1))
        print(name, *lines[: options.lines], sep="\n")
    errors = sum(text.partition(":")[0].endswith("Error") for text in new.values())
    print(f"{len(changed)} of {len(old)} programs changed; {errors} give an error, not source")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
