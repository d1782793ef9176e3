"""Runs each of Hopper's cases once under compute-sanitizer's memcheck, racecheck and synccheck.

python -m tests.codegen.hopper.sanitize
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

TOOLS = ("racecheck", "memcheck", "synccheck")
_SHARES = 5


def run_share(share):
    from tests.codegen.hopper.cases import CASES
    from tests.codegen.hopper.decode_cases import DECODE_CASES
    from tests.conftest import Target

    for name, case in [*CASES.items(), *DECODE_CASES.items()][share::_SHARES]:
        arrays = case.arrays()
        case.check(Target("cuda").call(case.op("cuda"), **arrays), arrays)
        print(f"{name} is right", flush=True)


def _is_clean(tool, share):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "3"]
    command += [sys.executable, "-m", __spec__.name, str(share)]
    # With PyTorch's cache, a stray access could land in memory that is allocated.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    shown = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print(f"{tool}, {done.stdout.count(' is right')} cases: {shown}", flush=True)
    return done.returncode == 0


def main():
    with ThreadPoolExecutor(len(TOOLS) * _SHARES) as pool:
        verdicts = [pool.submit(_is_clean, *job) for job in product(TOOLS, range(_SHARES))]
    return not all(verdict.result() for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(run_share(int(sys.argv[1])) if sys.argv[1:] else main())
