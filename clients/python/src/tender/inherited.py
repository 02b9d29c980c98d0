"""What a task takes from the process that submits it, as with the `tender` command."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from .messages import SoftLimits

log = logging.getLogger("tender")

# A test keeps these lists the same as the command's.
CREDENTIALS = "NATS_*"
LOCAL = """
    HOST HOSTNAME TEMP TEMPDIR TMP TMPDIR
    GPU_DEVICE_ORDINAL NVIDIA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES
    LOGNAME MAIL SUDO_* USER USERNAME
    SSH_* GPG_AGENT_INFO GPG_TTY STY TMUX TMUX_PANE VSCODE_IPC_*
    DBUS_* DISPLAY SESSION_MANAGER WAYLAND_DISPLAY WINDOWID XAUTHORITY
    XDG_RUNTIME_DIR XDG_SEAT* XDG_SESSION_* XDG_VTNR
    INVOCATION_ID JOURNAL_STREAM LISTEN_FD* LISTEN_PID NOTIFY_SOCKET SYSTEMD_EXEC_PID
    LSB_* OMPI_COMM_WORLD_* PBS_* PMI_* PMIX_NAMESPACE PMIX_RANK PMIX_SERVER_*
    SLURM_* SLURMD_* SRUN_* TORCHELASTIC_*
"""
OF_A_RANK = """
    GLOO_SOCKET_IFNAME GROUP_RANK GROUP_WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE
    MASTER_ADDR MASTER_PORT NNODES NODE_RANK PET_* RANK
    ROLE_NAME ROLE_RANK ROLE_WORLD_SIZE WORLD_SIZE
"""
SET_BY_TENDER = """
    CUDA_DEVICE_ORDER CUDA_VISIBLE_DEVICES TENDER_AGENT TENDER_AGENTS TENDER_ATTEMPT
    TENDER_CPUS TENDER_GPU_UUIDS TENDER_HOSTS TENDER_INTERFACE TENDER_JOB_ID
    TENDER_JOB_SOCKET TENDER_JOB_USER TENDER_PORTS TENDER_SANDBOX
    TENDER_TASK_ID TENDER_TASK_INDEX TENDER_THREADS
"""
GPU_LIMITS = """
    CUPY_GPU_MEMORY_LIMIT TENDER_GPU_MEM_FRACTION XLA_PYTHON_CLIENT_MEM_FRACTION
"""
LEFT_OUT = f"{CREDENTIALS} {LOCAL} {OF_A_RANK} {SET_BY_TENDER}".split()
FOR_AN_IMAGE = ("COLORTERM", "TERM", "TRACEPARENT", "TZ")


def _is_among(patterns: Iterable[str], name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@functools.lru_cache(maxsize=256)
def _warn_once(name: str, why: str) -> None:
    log.warning("tasks do not get the variable %r, which %s", name, why)


def without_credentials(env: Mapping[str, str]) -> dict[str, str]:
    """For `env=dict(os.environ)`, which would store a password and hand it around."""
    kept = dict(env)
    for name in env:
        if fnmatchcase(name, CREDENTIALS):
            _warn_once(name, "may be part of your login to the cluster")
            del kept[name]
    return kept


def environment() -> dict[str, str]:
    import pwd  # Here, since the rest of the library needs no Unix.

    own = os.environ
    env = {name: own[name] for name in own if not _is_among(LEFT_OUT, name)}
    for name, value in list(env.items()):
        if any("\udc80" <= letter <= "\udcff" for letter in name + value):
            _warn_once(name, "is not UTF-8")
            del env[name]
    # Inside a job this is that job's default, which must not hold back a larger one.
    if own.get("OMP_NUM_THREADS") == own.get("TENDER_THREADS", own.get("TENDER_CPUS")):
        env.pop("OMP_NUM_THREADS", None)
    # These hold for that job's part of a GPU.
    if env.pop("TENDER_GPU_MEM_MIB", None):
        for name in GPU_LIMITS.split():
            env.pop(name, None)
    # The agent gives the home of the task's account, unless another was chosen.
    try:
        home = pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        home = None
    if env.get("HOME") == home:
        env.pop("HOME", None)
    # A ticket that is a file here is not one there.
    if any(folder in env.get("KRB5CCNAME", "") for folder in ("/tmp/", "/run/")):
        del env["KRB5CCNAME"]
    return env


def soft_limits() -> SoftLimits:
    import resource

    def soft(kind: int) -> int:
        limit = resource.getrlimit(kind)[0]
        return 2**64 - 1 if limit == resource.RLIM_INFINITY else limit

    return SoftLimits(
        open_files=soft(resource.RLIMIT_NOFILE),
        processes=soft(resource.RLIMIT_NPROC),
        stack_bytes=soft(resource.RLIMIT_STACK),
        core_bytes=soft(resource.RLIMIT_CORE),
    )


def umask() -> int:
    """It can be read only by setting it."""
    own = os.umask(0o077)
    os.umask(own)
    return own
