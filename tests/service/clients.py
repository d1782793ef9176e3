"""The service's clients: one for the JSON API, and curl as NNFusion runs it."""

import json
import os
import subprocess
from pathlib import Path

import httpx

from einsmith import settings
from tests.needs import require
from tests.tune.machines import PATIENCE, until

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
CENTRED = "r[I] +=! x[I, J]; c[J] >=! x[I, J] - r[I]; y[I] +=! abs(x[I, J] - c[J])"


def tensor(*shape, dtype="float32", **more):
    return {"dtype": dtype, "shape": list(shape), **more}


def product(m=48, **options):
    return {"program": PRODUCT, "inputs": {"a": tensor(m, 40), "b": tensor(40, 56)}, **options}


def endless(rows, **options):
    """Three kernels, with hundreds of configs between them: a test will have cancelled it first."""
    return {"program": CENTRED, "inputs": {"x": tensor(rows, 300)}, "trials": 5000, **options}


class Hooks:
    """Holds a service's jobs before their last check, `audit`, or once a run has had N trials."""

    def __init__(self, folder):
        self._folder = folder
        paths = str(Path(__file__).with_name("hooks")), settings.child_environment()["PYTHONPATH"]
        self.variables = {"TEST_HOOKS": str(folder), "PYTHONPATH": os.pathsep.join(paths)}

    def hold(self, place):
        (self._folder / f"hold {place}").touch()

    def release(self, place):
        (self._folder / f"hold {place}").unlink()

    def reached(self, place):
        """The id of the process that is held there."""
        mark = self._folder / f"at {place}"
        mark.unlink(missing_ok=True)
        return int(until(lambda: mark.exists() and mark.read_text()))

    def condemn(self, config):
        """It will fail its last check."""
        (self._folder / "wrong").write_text(config)

    @property
    def audited(self):
        return (self._folder / "audited").read_text()


class Service:
    def __init__(self, process, **options):
        self.process = process
        self.url = process.address
        self.port = int(self.url.rpartition(":")[2])
        base = f"{self.url}/api/v1"
        self.http = httpx.Client(base_url=base, timeout=PATIENCE, trust_env=False, **options)

    def get(self, path, **parameters):
        return self.http.get(path, params=parameters).raise_for_status().json()

    def post(self, request):
        """Python's own JSON, which can spell NaN and half a surrogate pair."""
        headers = {"Content-Type": "application/json"}
        return self.http.post("/jobs", content=json.dumps(request), headers=headers)

    def submit(self, request):
        response = self.post(request)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def cancel(self, id):
        return self.http.post(f"/jobs/{id}/cancel").raise_for_status().json()

    def job_when(self, id, condition):
        def look():
            job = self.get(f"/jobs/{id}")
            assert condition(job) or not job["finished"], job
            return condition(job) and job

        return until(look)

    def ended(self, id):
        return self.job_when(id, lambda job: job["finished"])

    def curl(self, compute=None, step=None, credentials=""):
        """`-d -w` sends the stray body. What follows the last header is taken as the answer."""
        require("curl")
        pairs = (("COMPUTE_V1", compute), ("STEP", step))
        headers = [
            part
            for name, value in pairs
            if value is not None
            for part in ("-H", f"{name}: {value}")
        ]
        address = f"{credentials}127.0.0.1:{self.port}"
        command = ["curl", "--noproxy", "*", "-X", "GET", *headers, "-i", "-d", "-w", address]
        response = subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout.decode()
        assert response[:12] == "HTTP/1.1 200", response
        _, marker, rest = response.partition("Transfer-Encoding: chunked")
        assert marker and rest.startswith("\r\n\r\n"), response
        return rest[4:]
