"""Jobs and agents, as the `tender` command shows them."""

import json
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import pairwise

from guests import head, node, wait_until

SMALL = "--cpus 0.5 --mem 32M"
ANNOUNCE_AND_WAIT = (
    'echo attempt $TENDER_ATTEMPT; until [ -e "$FLAG" ]; do sleep 2; done'
)


def agents():
    return {
        row["name"]: row for row in json.loads(head.ops.run("tender agents --json"))
    }


def wait_for_agents(or_draining=False):
    wanted = ("active", "draining") if or_draining else ("active",)

    def both_are_up():
        rows = json.loads(head.ops.attempt("tender agents --json").stdout or "[]")
        return [row["state"] in wanted for row in rows] == [True, True]

    wait_until("both agents are up", both_are_up)


@contextmanager
def agents_staying_active():
    """Asks the cluster every few seconds, and every answer must show both agents active.

    A busy host can stall a guest for longer than one request waits, so one may go unanswered.
    """
    ask = "tender agents --json | tr -d '\\n'; echo"
    script = f"while {ask}; read -t 3; (($? > 128)); do :; done"
    # Its login is on NFS, which may stall when the cluster does not.
    node.ops.run("cp -rT .tender /tmp/login")
    script = f"cd /; export TENDER_ENV_FILE=/tmp/login/env; {script}"
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            node.ops.ssh(script), stdin=subprocess.PIPE, stdout=output
        ):
            yield
        output.seek(0)
        answers = [json.loads(line.strip() or "[]") for line in output]
    states = [[row["state"] for row in answer] for answer in answers]
    assert {tuple(pair) for pair in states if pair} == {("active", "active")}, states
    assert ([], []) not in pairwise(states), states


class Job:
    """A shell script on one guest. It ends a wait for $FLAG when `release` is called."""

    def __init__(self, owner, guest, script=ANNOUNCE_AND_WAIT, options=SMALL):
        self.owner, self.guest = owner, guest
        script = shlex.quote(f"export FLAG=/run/release-$TENDER_JOB_ID\n{script}")
        where = f"--constraint hostname=={guest.name}.lab.test"
        self.id = owner.run(
            f"tender submit {where} {options} -- sh -c {script}"
        ).strip()

    def tasks(self):
        rows = json.loads(self.owner.run("tender tasks --all --json"))
        return [row for row in rows if row["task"].split(".")[0] == self.id]

    def logs(self):
        return self.owner.attempt(f"tender logs {self.id}").stdout

    def wait_for(self, text):
        def has_printed():
            ended = self.row()["state"] not in ("queued", "running")
            logs = self.logs()
            assert text in logs or not ended, self.owner.run(f"tender why {self.id}")
            return logs if text in logs else None

        return wait_until(f"job {self.id} prints {text!r}", has_printed)

    def row(self):
        rows = json.loads(self.owner.run("tender jobs --json"))
        return next(row for row in rows if str(row["id"]) == self.id)

    def release(self):
        self.guest.root.run(f"touch /run/release-{self.id}")
        return self.wait()

    def wait(self):
        return self.owner.attempt(f"tender wait {self.id}")


@contextmanager
def bob_undisturbed(*guests):
    """Bob has a job on each of these guests throughout, and it finishes at its first attempt."""
    jobs = [Job(head.bob, guest, options=f"{SMALL} --workdir /") for guest in guests]
    for job in jobs:
        job.wait_for("attempt")
    yield
    for job in jobs:
        assert job.release().returncode == 0
        assert job.logs() == "attempt 1\n"
