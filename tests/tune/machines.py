"""Schedulers, workers and services as real processes, each listening on 127.0.0.1 alone."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

from einsmith import settings

PATIENCE = 300
"""Seconds after which a test gives up waiting. Nothing is expected to take so long."""

_SCHEDULER = """
import asyncio, dask, json, sys
from distributed import Scheduler, Security

async def main(protocol, tls):
    async with Scheduler(
        host="127.0.0.1", port=0, protocol=protocol, security=Security(**json.loads(tls)),
        dashboard=False, dashboard_address="127.0.0.1:0",
    ) as scheduler:
        print("scheduling at", scheduler.address, flush=True)
        await scheduler.finished()

dask.config.set({"distributed.worker.profile.enabled": False})
asyncio.run(main(*sys.argv[1:]))
"""


def until(condition, slowest=0.25):
    deadline, pause = time.monotonic() + PATIENCE, 0.02
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause := min(1.3 * pause, slowest))
    return found


class Machines:
    """The processes share one store, which is not the test's own, and end with this."""

    def __init__(self, folder):
        self.folder = folder
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in reversed(self._processes):
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()

    def start(self, arguments, ready, **variables):
        """Returns once the process prints `ready`, whose group becomes its `address`."""
        log = self.folder / f"log-{len(self._processes)}"
        own = {"EINSMITH_CACHE_DIR": str(self.folder / "store"), "TMPDIR": str(self.folder)}
        own["EINSMITH_TOKEN"] = ""
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=settings.child_environment() | own | variables,
            )
        self._processes.append(process)
        until(lambda: re.search(ready, log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        process.address, process.log = re.search(ready, log.read_text())[1], log
        return process

    def scheduler(self, protocol="tcp", tls="{}"):
        return self.start(["-c", _SCHEDULER, protocol, tls], r"scheduling at (\S+)\n")

    def worker(self, scheduler, name, *options, device="cpu"):
        command = ["-m", "einsmith", "worker", scheduler.address, "--host", "127.0.0.1"]
        options = ["--name", name, "--device", device, "--builders", 1, *options]
        return self.start([*command, *options], r"has joined (\S+) ")

    def service(self, *options, port=0, **variables):
        command = ["-m", "einsmith", "serve", "--host", "127.0.0.1", "--port", port, *options]
        if not {"--cluster", "--device"} & set(options):
            command += ["--device", "cpu"]
        return self.start(command, r"serving \S+ at (\S+) on", **variables)
