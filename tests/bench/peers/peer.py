"""What is asked of every scheduler, and the answers of no scheduler at all."""

import time
from collections.abc import Callable
from pathlib import Path

from processes import sh

SLOTS = 16
PROBE = "date +%s%N; cat /proc/self/cgroup"

# Runs /bin/true so many times, and returns when all have succeeded, or raises.
Burst = Callable[[int], object]
# Runs PROBE, and returns the nanoseconds from just before its submission to its clock reading.
Probe = Callable[[], int]


class Peer:
    """One node with SLOTS one-CPU slots."""

    tasks = 2000
    hierarchies: tuple[str, ...] = ("cpu", "cpuacct", "cpuset", "devices", "freezer")

    def start(self) -> None:
        """Start the daemons and return once they accept work."""

    def stop(self) -> None:
        """Check what must hold at the end. The daemons end with their namespace in any case."""

    def shell(self, script: str) -> str:
        """Run one task to its end and return its output."""
        raise NotImplementedError

    def bursts(self) -> dict[str, Burst]:
        """Each way to run many tasks, by name."""
        raise NotImplementedError

    def probes(self) -> dict[str, Probe]:
        """Each way to submit one task, by name."""
        raise NotImplementedError

    def probe_shell(self) -> int:
        begin = time.time_ns()
        return int(self.shell(PROBE).split()[0]) - begin

    def task_cgroups(self) -> list[str]:
        """The hierarchies in which the next task gets a different cgroup, so one of its own."""
        first, second = (set(self.shell(PROBE).split()[1:]) for _ in range(2))
        return sorted(line.split(":")[1] or "unified" for line in first - second)


class Spawn(Peer):
    """posix_spawn and wait."""

    def start(self) -> None:
        sh("cc", "-O2", Path(__file__).with_name("spawn.c"), "-o", "spawn")

    def shell(self, script: str) -> str:
        return sh("/bin/sh", "-c", script)

    def bursts(self) -> dict[str, Burst]:
        return {"loop": lambda count: sh("./spawn", str(count), str(SLOTS))}

    def probes(self) -> dict[str, Probe]:
        return {"library": self.probe_shell}
