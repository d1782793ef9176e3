"""Writes down the source that the Einsmith on the path generates. `replay.py` runs it.

It uses public names alone, so that it runs against any commit.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import einsmith as es


def _argument(value):
    return es.Spec(*value) if isinstance(value, list) else value


def op_source(request):
    op = es.op(request["text"], **request["options"])
    arguments, out = ({n: _argument(v) for n, v in request[k].items()} for k in ("in", "out"))
    return op.source(arguments, out=out or None)


def job_source(request):
    import torch

    from benchmarks.jobs import JOBS

    torch.manual_seed(0)
    torch.compiler.reset()
    step = JOBS[request["job"]].build(False)
    with tempfile.TemporaryDirectory() as folder, torch.set_grad_enabled(bool(step.trained)):
        os.environ["EINSMITH_DEBUG"] = folder
        try:
            result = torch.compile(step.forward, backend="einsmith", dynamic=False)(*step.args)
            if step.trained:
                torch.autograd.grad(result.sum(), step.trained, allow_unused=True)
        finally:
            del os.environ["EINSMITH_DEBUG"]
        sources = sorted(path.read_text("utf-8") for path in Path(folder).glob("*/*_source_*"))
    return "\n".join(sources)


def main(requests, results):
    found = {}
    for name, request in json.loads(Path(requests).read_text("utf-8")).items():
        try:
            found[name] = (job_source if "job" in request else op_source)(request)
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}\n"
    Path(results).write_text(json.dumps(found), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
