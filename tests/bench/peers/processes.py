"""Running, awaiting and weighing processes."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("PEERS_CACHE", "~/.cache/peers")).expanduser().resolve()
DAEMON_LOG = "daemons.log"


def sh(*argv: str | Path, **options: Any) -> str:
    return str(subprocess.check_output(argv, text=True, **options))


def daemon(*argv: str | Path) -> subprocess.Popen[bytes]:
    """Start a daemon. It ends when the PID namespace does."""
    with open(DAEMON_LOG, "a") as log:
        return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def until(done: Callable[[], object], every: float = 0.01, limit: float = 60) -> None:
    deadline = time.monotonic() + limit
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {limit} s")
        time.sleep(every)


def listening(port: int) -> bool:
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def seconds(action: Callable[[], object]) -> float:
    begin = time.monotonic()
    action()
    return time.monotonic() - begin


def memory_mib(pid: int, file: str, field: str) -> float:
    """A figure of /proc/PID/FILE, or 0 for a process that has ended."""
    try:
        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (
        sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
        / 1024
    )


def daemons_mib(field: str) -> float:
    """Sum a memory figure over this PID namespace, less its init and this script."""
    pids = {int(path.name) for path in Path("/proc").glob("[0-9]*")} - {1, os.getpid()}
    return sum(memory_mib(pid, "smaps_rollup", field) for pid in pids)
