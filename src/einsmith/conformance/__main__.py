"""Runs the kit on one target. It exits 1 if a check fails, and 2 if the target cannot be used."""

from __future__ import annotations

import argparse
import sys
import traceback

from einsmith.backends.registry import driver_for
from einsmith.conformance import CHECKS, Failure, check
from einsmith.errors import Error


def main() -> int:
    parser = argparse.ArgumentParser("python -m einsmith.conformance", description=__doc__)
    parser.add_argument("target", help="a target's name, such as opencl or a plug-in's")
    parser.add_argument("checks", nargs="*", help=f"by default all: {', '.join(CHECKS)}")
    options = parser.parse_args()
    if unknown := [name for name in options.checks if name not in CHECKS]:
        parser.error(f"there is no check named {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    try:
        print(f"{options.target}: {driver_for(options.target).device.name}")
    except Error as error:
        parser.exit(2, f"error: {error}\n")
    names, failed = options.checks or CHECKS, 0
    for name in names:
        try:
            outcome = check(name, options.target)
        except Exception as error:
            failed += 1
            detail = error if isinstance(error, Failure | Error) else traceback.format_exc()
            outcome = f"FAILED: {detail}"
        print(f"{name:16}{outcome}", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
