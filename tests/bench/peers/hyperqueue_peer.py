"""HyperQueue."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from peer import SLOTS, Burst, Peer, Probe
from processes import CACHE, daemon, until


class HyperQueue(Peer):
    """The wheel has no `hq` binary: LocalCluster runs server and worker in one Python process."""

    def __init__(self) -> None:
        os.environ["PYTHONPATH"] = str(CACHE / "hq")
        sys.path.insert(0, str(CACHE / "hq"))
        self.hq = __import__("hyperqueue")

    def start(self) -> None:
        Path("hq").mkdir()
        code = f"""import signal; from hyperqueue.cluster import LocalCluster, WorkerConfig
cluster = LocalCluster({str(Path.cwd() / "hq")!r}, WorkerConfig(cores={SLOTS}))
open("ready", "w").close(); signal.pause()"""
        daemon(sys.executable, "-c", code)
        until(Path("ready").exists)
        self.client = self.hq.Client("hq")

    def status(self, job_id: int) -> dict[str, int]:
        """wait_for_jobs polls once a second, so take its first report and break out of it."""
        report: dict[int, dict[str, int]] = {}

        def interrupt(jobs: dict[int, dict[str, int]]) -> None:
            report.update(jobs)
            raise InterruptedError

        with suppress(InterruptedError):
            self.client.connection.wait_for_jobs([job_id], interrupt)
        return report[job_id]

    def job(self, count: int, argv: list[str], stdout: str | None) -> None:
        job = self.hq.Job()
        for _ in range(count):
            job.program(argv, stdout=stdout, stderr=None)
        job_id = self.client.submit(job).id
        until(lambda: self.status(job_id)["completed"], limit=600)
        if self.status(job_id)["finished"] != count:
            raise RuntimeError(f"job failed: {self.status(job_id)}")

    def shell(self, script: str) -> str:
        self.job(1, ["/bin/sh", "-c", script], f"{Path.cwd()}/out")
        return Path("out").read_text()

    def bursts(self) -> dict[str, Burst]:
        return {"job": lambda count: self.job(count, ["/bin/true"], None)}

    def probes(self) -> dict[str, Probe]:
        return {"library": self.probe_shell}
