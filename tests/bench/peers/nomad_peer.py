"""Nomad."""

import json
import time
import urllib.request
from pathlib import Path
from typing import Any

from peer import SLOTS, Burst, Peer, Probe
from processes import CACHE, daemon, listening, until

NOMAD_HCL = """
bind_addr = "127.0.0.1", log_level = "WARN"
disable_update_check = true, disable_anonymous_signature = true
advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
consul {{ # Nomad polls Consul even with all of this off, so name a socket that does not exist.
  address = "unix:///run/no-consul.sock"
  auto_advertise = false, server_auto_join = false, client_auto_join = false
}}
vault {{ enabled = false }}
ports {{ http = {port} }}
client {{
  servers = ["127.0.0.1:4647"], network_interface = "lo", cpu_total_compute = {slots}000
  gc_max_allocs = 100000, gc_disk_usage_threshold = 99, gc_inode_usage_threshold = 99
  options {{
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "raw_exec,exec"
  }}
}}
plugin "raw_exec" {{ config {{ enabled = true }} }}
"""


class Nomad(Peer):
    """A server and a client agent, not -dev. HTTP API, raw_exec, log collection off."""

    tasks = 150

    def api(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            f"http://127.0.0.1:4646/v1/{path}", data, 120
        ) as reply:
            return json.load(reply)

    def agent(self, role: str, port: int, *flags: str) -> None:
        Path(f"{role}.hcl").write_text(NOMAD_HCL.format(port=port, slots=SLOTS))
        paths = [f"-config={role}.hcl", f"-data-dir={Path.cwd()}/{role}"]
        daemon(CACHE / "nomad/bin/nomad", "agent", f"-{role}", *paths, *flags)

    def start(self) -> None:
        self.agent("server", 4646, "-bootstrap-expect=1")
        # A client that registers before the server has its keyring backs off for 15 to 30 s.
        until(lambda: listening(4646) and self.api("operator/keyring/keys"))
        self.agent("client", 4656)
        until(lambda: any(node["Status"] == "ready" for node in self.api("nodes")))

    def job(self, count: int, command: str, *args: str) -> None:
        name = f"job-{time.monotonic_ns()}"
        task = {
            "Name": "t",
            "Driver": "raw_exec",
            "Config": {"command": command, "args": args},
        }
        limits = {
            "Resources": {"CPU": 1000, "MemoryMB": 32},
            "LogConfig": {"Disabled": True},
        }
        group = {"Name": "g", "Count": count, "Tasks": [task | limits]}
        self.api("jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [group]}})
        index = 0
        while True:  # Blocking query: answers as soon as the summary changes.
            reply = self.api(f"job/{name}/summary?index={index}&wait=60s")
            counts = reply["Summary"]["g"]
            if counts["Complete"] == count:
                return
            if counts["Failed"] or reply["ModifyIndex"] == index:
                raise RuntimeError(f"job failed or stalled: {counts}")
            index = reply["ModifyIndex"]

    def shell(self, script: str) -> str:
        self.job(1, "/bin/sh", "-c", f"exec >'{Path.cwd()}/out'; {script}")
        return Path("out").read_text()

    def bursts(self) -> dict[str, Burst]:
        return {"group": lambda count: self.job(count, "/bin/true")}

    def probes(self) -> dict[str, Probe]:
        return {"api": self.probe_shell}
