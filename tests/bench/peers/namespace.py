"""Each trial runs in new network (loopback only), PID, mount and cgroup namespaces."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from processes import CACHE, DAEMON_LOG, sh, until

# A trial has no network by which `tender dev` could fetch one.
NATS = Path(__file__).resolve().parents[3] / "target/test-tools/nats/2.10/nats-server"
CGROUPS = Path("/sys/fs/cgroup")
UNIFIED = "unified"
# A trial's cgroups lie beneath the caller's, so the caller's limits hold for all of it.
HIERARCHIES = (
    "cpu",
    "cpuacct",
    "cpuset",
    "devices",
    "freezer",
    "memory",
    "pids",
    UNIFIED,
)
NEEDS = (
    f"needs root and hybrid cgroups, with {', '.join(HIERARCHIES)} each in {CGROUPS}"
)


def own_cgroups() -> dict[str, Path]:
    lines = (
        line.split(":", 2)
        for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    paths = {name or UNIFIED: path.lstrip("/") for _, name, path in lines}
    return {
        name: CGROUPS / name / path
        for name, path in paths.items()
        if name in HIERARCHIES
    }


def is_possible() -> bool:
    usable = [path for path in own_cgroups().values() if os.access(path, os.W_OK)]
    return os.geteuid() == 0 and len(usable) == len(HIERARCHIES)


def furnish(hierarchies: Iterable[str]) -> None:
    """Loopback only, no DNS, none of the host's sockets in /run, only this trial's cgroups."""
    if os.getppid() != 1 or sh("ip", "link", "show", "up"):
        sys.exit("not in fresh namespaces")
    sh("ip", "link", "set", "lo", "up")
    # Slurm's AI_ADDRCONFIG needs a second address.
    sh("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    sh("hostname", "localhost")
    for path in ("/run", CGROUPS):
        sh("mount", "-n", "-t", "tmpfs", "-o", "mode=755", "tmpfs", path)
    Path("/run/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    sh("mount", "-n", "--bind", "/run/nsswitch.conf", "/etc/nsswitch.conf")
    for name in hierarchies:
        kind = ["-t", "cgroup2"] if name == UNIFIED else ["-t", "cgroup", "-o", name]
        sh("mount", "-n", "--mkdir", *kind, "cgroup", CGROUPS / name)


def is_removed(group: Path) -> bool:
    """Not while a process in it is still dying."""
    remove = ["find", str(group), "-depth", "-type", "d", "-delete"]
    return subprocess.run(remove, capture_output=True, check=False).returncode == 0


def confined(argv: list[str], scratch: Path) -> str:
    """The output of a command, run in new namespaces, cgroups and a new folder under `scratch`."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ExitStack() as cleanup:
        run = Path(tempfile.mkdtemp(prefix="trial-", dir=scratch))
        groups = [own / f"{scratch.name}-{run.name}" for own in own_cgroups().values()]
        for group in groups:
            group.mkdir()
            cleanup.callback(until, partial(is_removed, group))
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())
        join = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done; shift'
        enter = ["sh", "-c", f'{join}; exec "$@"', "enter", *map(str, groups), "--"]
        spaces = ["--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid"]
        unshare = ["unshare", *spaces, "--kill-child", "--mount-proc"]
        init = ["sh", "-c", '"$@"; exit $?', "init"]  # A shell as PID 1 reaps orphans.
        path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        env = {
            "PATH": path,
            "HOME": str(run),
            "TMPDIR": "/run",
            "PEERS_CACHE": str(CACHE),
            "TENDER_NATS_SERVER": os.environ.get("TENDER_NATS_SERVER", str(NATS)),
        }
        child = subprocess.Popen(
            enter + unshare + init + argv,
            cwd=run,
            env=env,
            stdout=subprocess.PIPE,
            text=True,
        )
        cleanup.callback(child.kill)
        output, _ = child.communicate()
        if child.returncode:
            log = run / DAEMON_LOG
            sys.exit(
                f"the trial failed\n{log.read_text()[-3000:] if log.exists() else ''}"
            )
        return output
