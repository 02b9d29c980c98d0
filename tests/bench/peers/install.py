"""Fetching the other schedulers."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from processes import CACHE, sh

FOLDERS = {"nomad": "nomad", "slurm": "slurm", "hyperqueue": "hq"}


def missing(peers: list[str]) -> list[str]:
    return [
        name
        for name in peers
        if name in FOLDERS and not (CACHE / FOLDERS[name]).exists()
    ]


def install() -> None:
    """Unpack everything under CACHE. No system package, user or service is added."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in FOLDERS.values():
        shutil.rmtree(CACHE / name, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    sh(*pip, "--target", CACHE / "hq", "hyperqueue==0.27.0")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        env = os.environ | {"HOME": scratch, "MAMBA_ROOT_PREFIX": f"{scratch}/mamba"}
        create = ["micromamba", "create", "-y", "-c", "conda-forge", "nomad=1.11.3"]
        sh(*create, "-p", CACHE / "nomad", env=env)
        wanted = [
            "slurmctld",
            "slurmd",
            "slurm-client",
            "slurm-wlm-basic-plugins",
            "munge",
        ]
        plan = sh(
            "apt-get",
            "install",
            "-s",
            "--reinstall",
            "--no-install-recommends",
            *wanted,
        )
        packages = [
            line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")
        ]
        sh("apt-get", "download", *packages, cwd=scratch)
        for deb in Path(scratch).glob("*.deb"):
            sh("dpkg", "--extract", deb, CACHE / "slurm")
    for program in list(
        CACHE.glob("slurm/usr/sbin/*-wlm")
    ):  # Slurm goes by its program's name.
        program.rename(program.with_name(program.name.removesuffix("-wlm")))
