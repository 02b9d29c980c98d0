"""An image that holds one of this machine's programs."""

import hashlib
import io
import json
import platform
import re
import tarfile
from pathlib import Path

from processes import sh


def of_program(program: str) -> str:
    """Write it as `docker save` would, and return its name for --image."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as files:
        for path in [program, *re.findall(r"(/\S+) \(", sh("ldd", program))]:
            files.add(path)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"],
        },
    }
    described = json.dumps(config).encode()
    name = f"{hashlib.sha256(described).hexdigest()}.json"
    manifest = json.dumps([{"Config": name, "Layers": ["layer.tar"]}]).encode()
    parts = {"layer.tar": layer.getvalue(), name: described, "manifest.json": manifest}
    with tarfile.open("image.tar", "w") as archive:
        for path, content in parts.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return f"docker-archive:{Path('image.tar').absolute()}"
