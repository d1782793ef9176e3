"""Antares's REST protocol, through real curl."""

import json
import re
import subprocess

import pytest

from tests.service.clients import endless
from tests.tune.machines import until

QUEUED = "[Async Task Has Been Put in Background ..]"
RELU = '- einstein_v2("output0[N] = input0[N].call(`max`, [0.0])", {"input0": "float32[99]"})'


def product(size):
    spec = '{"dtype": "float32", "shape": [S, S]}'
    inputs = f'{{"input0": {spec}, "input1": {spec}}}'
    program = "output0[N, M] +=! input0[N, K] * input1[K, M]"
    return f'- S = {size}; einstein_v2(input_dict={inputs}, exprss="{program}")'


def status(response):
    """The time, the best step and the planned steps, cut out at the places that NNFusion uses."""
    words = re.split(r"\s+", response[response.index("\n// Saved Perf =") :])
    return float(words[5]), int(words[12].rstrip(";")), int(words[16].rstrip(";"))


def test_nnfusion_goes_from_submission_to_the_completed_line(service, tmp_path):
    compute = product(40)
    untuned = service.curl(compute, 0)
    assert untuned.startswith("// GLOBALS: input0:float32[40, 40], input1:float32[40, 40] -> ")
    assert "Planned Steps" not in untuned and service.curl(compute) == untuned

    blocker = service.submit(endless(54))
    assert [service.curl(compute, steps) for steps in (3, 3, 2)] == [QUEUED] * 3
    assert service.curl(step="@").count(f"Steps: 3; Exprs: {compute}\n") == 1
    waiting = service.curl(compute, 0)
    service.cancel(blocker)
    assert status(waiting) == (-1, 0, 3) and "Completed" not in waiting

    done = until(lambda: "Completed" in (answer := service.curl(compute, 0)) and answer)
    assert done.endswith("\n// Antares Tuning Completed in 3 steps.")
    seconds, step, planned = status(done)
    job = next(job for job in service.get("/jobs")["jobs"] if job["program"] == compute)
    assert seconds == pytest.approx(job["best_seconds"], rel=1e-5) and planned == 3
    config = re.search("^// CONFIG: (.*)", done, re.MULTILINE)[1]
    assert json.loads(config) == json.loads(
        service.get(f"/jobs/{job['id']}/trials")[step - 1]["config"]
    )
    assert service.curl(compute.replace("S = 40", "S = 8 * 5"), 0) == done
    assert service.curl(compute, 3) == QUEUED and service.curl(compute, 0) == done

    (tmp_path / "kernel.c").write_text(done)
    subprocess.run(["cc", "-march=native", "-fsyntax-only", "kernel.c"], cwd=tmp_path, check=True)

    assert service.curl(compute, 4) == QUEUED
    assert status(service.curl(compute, 0))[2] == 4
    until(lambda: "Completed in 4 steps" in service.curl(compute, 0))


@pytest.mark.parametrize(
    ("compute", "step", "complaint"),
    [
        ("- import os; os.mkdir('MARKER')", 5, "(?i)import"),
        ("- __import__('os').mkdir('MARKER'); " + RELU[2:], 0, "(?i)call|attribute|__import__"),
        ("- S = 9 ** 9 ** 9 ** 9; " + RELU[2:], 5, "(?i)large|limit"),
        ("- S = 'x' * 10 ** 12; " + RELU[2:], 0, "(?i)large|long|limit"),
        (product(10**9), 5, "(?i)large|limit|more than"),
        (product(50_000), 5, "limit is 4,294,967,296"),
        (RELU.replace("input0[N]", "input0[N"), 0, r"\]"),
        (RELU + " " * 10 + "#" * 100_000, 0, "limit is 100,000"),
        (RELU, 10**6, "limit is 10,000 trials"),
        (RELU, "-1", "STEP must be"),
        (RELU, "9" * 5000, "STEP must be"),
        (None, 5, "COMPUTE_V1 is missing"),
    ],
    ids=range(12),
)
def test_a_bad_header_gets_an_error_and_the_service_goes_on(
    service, tmp_path, compute, step, complaint
):
    before = service.curl(step="@")
    answer = service.curl(compute and compute.replace("MARKER", str(tmp_path / "ran")), step)
    assert answer.startswith("[ERROR] ") and re.search(complaint, answer), answer
    assert "took over" not in answer and not (tmp_path / "ran").exists()
    assert service.curl(step="@") == before
    assert "// LOCAL: template_op_kernel0" in service.curl(RELU)
