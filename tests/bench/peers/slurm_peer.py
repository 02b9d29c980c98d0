"""Slurm."""

import os
import subprocess
import time
from pathlib import Path

from peer import PROBE, SLOTS, Burst, Peer, Probe
from processes import CACHE, daemon, listening, sh, until

SLURM_CONF = """
ClusterName=peers
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=/run/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
PluginDir={lib}/slurm-wlm
StateSaveLocation={run}/state
SlurmdSpoolDir={run}/spool
SlurmctldDebug=error
SlurmdDebug=error
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MaxArraySize=100001
MaxJobCount=200000
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=main Nodes=ALL Default=YES
"""


def steps(count: int) -> None:
    """Steps inside one allocation do not wait for Slurm's once-a-second batch scheduler."""
    xargs = f"salloc -Q -n{SLOTS} xargs -P{SLOTS} -n1 srun -Q -n1 --exact /bin/true"
    sh(*xargs.split(), input="x\n" * count)


def probe_sbatch() -> int:
    output = Path(f"probe-{(begin := time.time_ns())}")
    sh("sbatch", "-o", output, "--wrap", PROBE)
    until(lambda: output.exists() and "\n" in output.read_text(), every=0.05)
    return int(output.read_text().split()[0]) - begin


class Slurm(Peer):
    """munged, slurmctld and slurmd, no accounting."""

    tasks = 320

    def start(self) -> None:
        usr, run = CACHE / "slurm/usr", Path.cwd()
        lib = usr / f"lib/{os.uname().machine}-linux-gnu"
        os.environ["PATH"] = f"{usr}/bin:{usr}/sbin:{os.environ['PATH']}"
        os.environ.update(
            LD_LIBRARY_PATH=f"{lib}:{lib}/slurm-wlm", SLURM_CONF=f"{run}/slurm.conf"
        )
        Path("slurm.conf").write_text(SLURM_CONF.format(run=run, lib=lib, slots=SLOTS))
        Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
        Path("spool").mkdir()
        sh("mungekey", "--create", "--keyfile=/run/munge.key")
        files = [
            "--key-file=/run/munge.key",
            "--pid-file=/run/munge.pid",
            "--seed-file=/run/seed",
        ]
        daemon(
            "munged",
            "--foreground",
            "--num-threads=10",
            "--socket=/run/munge.sock",
            *files,
        )
        until(Path("/run/munge.sock").exists)
        # Wait for each port to open: Slurm's own connection retries sleep for a second.
        daemon("slurmctld", "-D")
        until(lambda: listening(6817))
        daemon("slurmd", "-D", "-d", usr / "sbin/slurmstepd")
        until(lambda: sh("sinfo", "-h", "-o%T").strip() == "idle")

    def array(self, count: int) -> None:
        array = f"--array=1-{count}"
        job = sh(
            "sbatch", "--parsable", "-o/dev/null", array, input="#!/bin/true\n"
        ).strip()
        until(lambda: not sh("squeue", "-h", "-o%i"), every=0.1, limit=600)
        completed = len(
            sh("squeue", "-h", "-r", "-tCOMPLETED", "-o%i", "-j", job).split()
        )
        if completed != count:
            raise RuntimeError(f"{completed} of {count} tasks completed")

    def shell(self, script: str) -> str:
        return sh("srun", "--quiet", "/bin/sh", "-c", script, stdin=subprocess.DEVNULL)

    def bursts(self) -> dict[str, Burst]:
        return {"array": self.array, "steps": steps}

    def probes(self) -> dict[str, Probe]:
        return {"srun": self.probe_shell, "sbatch": probe_sbatch}
