"""Jobs and resources, from options like those of the command line."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from . import inherited, values
from .messages import JobSpec, Resources, Warning

FilePath = str | os.PathLike[str]
DEFAULT_MIB_PER_CPU = 2048


def resources(
    *, cpus: float = 1, mem: str | None = None, gpus: float = 0, ports: int = 0
) -> Resources:
    """`mem` is a size such as "16G", and 2 GiB for each CPU if left out."""
    mib = math.ceil(cpus * DEFAULT_MIB_PER_CPU) if mem is None else values.mib(mem)
    return Resources(cpus=cpus, mem_mib=mib, gpus=gpus, ports=ports)


def _word(value: FilePath | float) -> str:
    return str(value) if isinstance(value, int | float) else os.fspath(value)


def job(
    command: str | Iterable[FilePath | float],
    *,
    cpus: float = 1,
    mem: str | None = None,
    gpus: float = 0,
    ports: int = 0,
    time: values.Time | None = None,
    signal: str | None = None,
    grace: values.Time | None = None,
    gpu_model: str | None = None,
    gpu_mem: str | None = None,
    after: str | int | Iterable[str | int] = (),
    array: values.Indexes | None = None,
    workdir: FilePath | None = None,
    output: FilePath | None = None,
    env: Mapping[str, FilePath | float] | None = None,
    inherit: bool = True,
    **fields: Any,
) -> JobSpec:
    """A job for `Client.submit`. `fields` are any others of `JobSpec`.

    With `inherit` it has this process's folder, umask and soft limits, and most of its
    environment, on top of which `env` is set. `/bin/sh` reads a command that is a string.
    """
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    if signal is not None:
        name, _, before = signal.partition("@")
        lead = values.seconds(before or "1m")
        fields["warning"] = Warning(signal=name, before_secs=lead)
    spec = JobSpec(
        command=[_word(it) for it in words],
        resources=resources(cpus=cpus, mem=mem, gpus=gpus, ports=ports),
        time_limit_secs=None if time is None else values.seconds(time),
        after=list(map(str, [after] if isinstance(after, str | int) else after)),
        array=None if array is None else values.indexes(array),
        output=None if output is None else os.path.expanduser(output),
        **fields,
    )
    if grace is not None:
        spec.grace_secs = values.seconds(grace)
    if gpu_mem is not None:
        spec.gpu_mem_mib = values.mib(gpu_mem)
    if gpu_model is not None:
        spec.constraints = [*spec.constraints, f"gpu.model=={gpu_model}"]
    if inherit:
        spec.env = inherited.environment()
        if spec.image:
            spec.env = {
                k: v for k, v in spec.env.items() if k in inherited.FOR_AN_IMAGE
            }
        spec.umask = inherited.umask() if spec.umask is None else spec.umask
        spec.soft_limits = spec.soft_limits or inherited.soft_limits()
    # An image's own command expects the image's own folder.
    if workdir is not None or (inherit and spec.command):
        spec.workdir = os.path.abspath(os.path.expanduser(workdir or "."))
        spec.env["PWD"] = spec.workdir
    spec.env.update({name: _word(value) for name, value in (env or {}).items()})
    return spec
