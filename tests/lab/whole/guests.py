"""The two guests, reached only as people reach them: over ssh."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
STATE = Path("/run/tender-whole-lab")
# Seconds. An emulated machine on a busy host is very slow.
PATIENCE = 600


def wait_until(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(2)
    return result


@dataclass(frozen=True)
class Login:
    """One person on one guest. Their commands share a session, until they log out."""

    user: str
    guest: str

    def ssh(self, *args):
        shared = [
            f"-oControlPath={STATE}/{self.user}@{self.guest}",
            "-oControlMaster=auto",
        ]
        return [
            HERE / "ssh",
            self.user,
            self.guest,
            *shared,
            "-oControlPersist=5m",
            *args,
        ]

    def attempt(self, script, stdin=b""):
        done = subprocess.run(
            self.ssh(f"set -e -o pipefail\n{script}"),
            input=stdin,
            capture_output=True,
            timeout=PATIENCE,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        print(
            f"{self.user}@{self.guest}$ {script}\n{done.stdout[:3000]}{done.stderr[:3000]}"
        )
        return done

    def run(self, script, stdin=b""):
        done = self.attempt(script, stdin)
        assert done.returncode == 0, (
            f"{script}\nexited with {done.returncode}: {done.stderr}"
        )
        return done.stdout

    def succeeds(self, script):
        return self.attempt(script).returncode == 0

    def write(self, path, content):
        content = content.encode() if isinstance(content, str) else content
        self.run(f"cat >{path}", content)

    def log_out(self):
        subprocess.run(self.ssh("-Oexit"), capture_output=True, check=False)


class Guest:
    def __init__(self, name):
        self.name = name
        self.logins = [Login(user, name) for user in ("root", "ops", "ann", "bob")]
        self.root, self.ops, self.ann, self.bob = self.logins

    def wait_for_boot(self):
        wait_until(f"{self.name} answers", lambda: self.root.succeeds("true"))
        self.root.attempt("systemctl is-system-running --wait")

    def reboot(self):
        """Returns once it is up again, with the journal of its last boot."""
        self.restart_by("systemctl reboot", after=2)
        self.wait_for_boot()
        return self.root.run("journalctl --boot -1 --output cat _PID=1")

    def cut_power(self, after):
        """The kernel starts again at once, and whatever was not synced is gone."""
        self.restart_by("sh -c 'echo b >/proc/sysrq-trigger'", after + 1)

    def restart_by(self, command, after):
        def ask(script):
            """On a connection of its own, which may never end if the guest goes down under it."""
            try:
                ssh = [HERE / "ssh", "root", self.name, script]
                return subprocess.check_output(ssh, timeout=45, text=True)
            except subprocess.SubprocessError as error:
                print(error)
                return ""

        read_boot_id = "cat /proc/sys/kernel/random/boot_id"
        before = self.root.run(read_boot_id)
        for login in self.logins:
            login.log_out()
        timer = f"--on-active={after:.2f}s --timer-property=AccuracySec=1ms"
        ask(f"systemd-run {timer} {command}")
        wait_until(
            f"{self.name} has rebooted", lambda: ask(read_boot_id) not in ("", before)
        )

    def pids(self, *units):
        return self.root.run(
            f"systemctl show --value --property MainPID {' '.join(units)}"
        ).split()


head, node = Guest("head"), Guest("node")
