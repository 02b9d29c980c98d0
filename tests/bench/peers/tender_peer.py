"""Tender: `tender dev` with its default isolation, journal and durable queue."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import image
from namespace import CGROUPS, UNIFIED
from peer import PROBE, SLOTS, Burst, Peer, Probe
from processes import DAEMON_LOG, daemon, memory_mib, sh, until
from slurm_peer import probe_sbatch, steps

# A job asks for 2 GiB a CPU unless it says otherwise.
RESOURCES = f"cpus={SLOTS},mem={2 * SLOTS}G"
LIMITS = {
    "cpu": ("cpu.cfs_quota_us", "100000"),
    "memory": ("memory.limit_in_bytes", str(2 << 30)),
    "pids": ("pids.max", "4096"),
}
WEIGHING_PERIOD = 0.1
# 8 KiB in all.
LARGE_ENVIRONMENT = {f"VARIABLE_{n:02}": f"{n:090}" for n in range(80)}


def probe_sync() -> int:
    """What the job log and the journal each do before a task starts."""
    with open("synced", "ab", buffering=0) as file:
        begin = time.time_ns()
        file.write(bytes(1024))
        os.fdatasync(file.fileno())
        return time.time_ns() - begin


class Tender(Peer):
    hierarchies = ("cpu", "cpuacct", "cpuset", "devices", "memory", "pids", UNIFIED)

    def __init__(self, tender: str, bench: str) -> None:
        self.tender, self.bench = tender, bench
        self.library: subprocess.Popen[str] | None = None

    def start(self) -> None:
        env = Path("dev/env").absolute()
        self.dev = daemon(
            self.tender, "dev", "--dir", env.parent, "--resources", RESOURCES
        )
        until(lambda: env.exists() or self.dev.poll() is not None)
        os.environ["TENDER_ENV_FILE"] = str(env)
        sh(self.tender, "slurm", "link", "bin")
        os.environ["PATH"] = f"{Path('bin').absolute()}:{os.environ['PATH']}"
        self.check_isolation()

    def check_isolation(self) -> None:
        """`tender dev` goes on where it cannot isolate, and that must not pass for a result."""
        for hierarchy, (file, limit) in LIMITS.items():
            own = f"$(grep :{hierarchy}: /proc/self/cgroup | cut -d: -f3)"
            if (
                shown := self.shell(f"cat {CGROUPS}/{hierarchy}{own}/{file}").strip()
            ) != limit:
                raise RuntimeError(f"a task's {file} is {shown}, and not {limit}")
        # The node lies in a private /run, and is never opened.
        if "not permitted" not in self.shell("mknod /run/denied c 195 0 2>&1 || true"):
            raise RuntimeError("a task's devices are not filtered")

    def stop(self) -> None:
        self.dev.send_signal(signal.SIGINT)
        if self.dev.wait(60):
            raise RuntimeError(
                f"tender dev ended with {self.dev.returncode}: see {DAEMON_LOG}"
            )
        if left := [path for path in CGROUPS.glob("*/*") if path.is_dir()]:
            raise RuntimeError(f"cgroups were left behind: {left}")

    def shell(self, script: str) -> str:
        return sh(
            self.tender, "run", "--", "/bin/sh", "-c", script, stdin=subprocess.DEVNULL
        )

    def array_command(self, count: int, *options: str) -> list[str]:
        array = ["--array", f"1-{count}"]
        return [self.tender, "run", *array, *options, "--", "/bin/true"]

    def bursts(self) -> dict[str, Burst]:
        def array(*options: str, env: dict[str, str] | None = None) -> Burst:
            return lambda count: sh(
                *self.array_command(count, *options),
                stdin=subprocess.DEVNULL,
                env=os.environ | (env or {}),
            )

        in_image = array("--image", image.of_program("/bin/true"))
        in_image(1)  # This puts it into the cache.
        return {
            "array": array(),
            "laden": array("--output", "out/%a", env=LARGE_ENVIRONMENT),
            "image": in_image,
            "steps": steps,
        }

    def probes(self) -> dict[str, Probe]:
        return {
            "library": self.probe_library,
            "sync": probe_sync,
            "run": self.probe_shell,
            "sbatch": probe_sbatch,
        }

    def probe_library(self) -> int:
        """As with HyperQueue's library, the client is connected before the clock starts."""
        pipe = subprocess.PIPE
        self.library = self.library or subprocess.Popen(
            [self.bench, "node"], stdin=pipe, stdout=pipe, text=True
        )
        assert self.library.stdin and self.library.stdout
        print(PROBE, file=self.library.stdin, flush=True)
        answer = json.loads(self.library.stdout.readline())
        return int(answer["stdout"].split()[0]) - int(answer["submitted_ns"])

    def weigh_array(self, count: int) -> dict[str, float]:
        """The seconds that an array takes, and the peak RSS of each process that outlasts a task."""
        children = Path(f"/proc/{self.dev.pid}/task").glob("*/children")
        pids = {"dev": self.dev.pid}
        for pid in (int(pid) for file in children for pid in file.read_text().split()):
            is_launcher = b"launcher" in Path(f"/proc/{pid}/cmdline").read_bytes()
            pids["launcher" if is_launcher else "nats"] = pid
        begin = time.monotonic()
        client, client_mib = (
            subprocess.Popen(self.array_command(count), stdin=subprocess.DEVNULL),
            0.0,
        )
        while client.poll() is None:
            client_mib = max(client_mib, memory_mib(client.pid, "status", "VmHWM"))
            time.sleep(WEIGHING_PERIOD)
        elapsed = time.monotonic() - begin
        if client.returncode:
            raise RuntimeError(f"the array ended with {client.returncode}")
        peaks = {name: memory_mib(pid, "status", "VmHWM") for name, pid in pids.items()}
        peaks["run"] = client_mib
        if len(peaks) != 4 or not all(peaks.values()):
            raise RuntimeError(f"a process was not weighed: {peaks}")
        parts = {f"peak_mib.{name}": mib for name, mib in peaks.items()}
        return {"seconds": elapsed, "peak_mib": sum(peaks.values()), **parts}
