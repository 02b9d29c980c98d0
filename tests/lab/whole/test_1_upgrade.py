"""Comes first, so that the other scenarios run on the package under test."""

import os
from pathlib import Path

import pytest
from conftest import as_documented
from guests import head, node, wait_until
from jobs import Job, bob_undisturbed, wait_for_agents

UNITS = {head: ["tender-nats", "tender-server", "tender-agent"], node: ["tender-agent"]}


def test_upgrade_under_running_jobs():
    head.ops.run("rm tender_*.deb")
    head.ops.write("tender_new.deb", Path(os.environ["WHOLE_LAB_PACKAGE"]).read_bytes())
    notes = head.root.run("stat -c '%i tender-server' /var/lib/tender-server/*")
    with bob_undisturbed(head, node):
        for guest, units in UNITS.items():
            before = guest.pids(*units)
            guest.ops.run("sudo apt-get install --reinstall ./tender_new.deb")
            assert guest.pids(*units) == before
            assert "earlier" not in guest.ops.run("dpkg-query --show tender")
            units = "tender-server tender-keeper tender-login tender-agent"
            as_documented(guest.ops, f"sudo systemctl try-restart {units}")
        head.ops.run("sudo systemctl restart tender-nats")
        wait_for_agents(or_draining=True)
    # An agent drains for as long as tasks run under a launcher that is too old for it.
    wait_for_agents()
    # Only the server's own view tells the owner, since systemd may map the folder's ids.
    inside = f"nsenter --mount --target {head.pids('tender-server')[0]}"
    assert head.root.run(f"{inside} stat -c '%i %U' /var/lib/tender-server/*") == notes


def test_debians_nats_server_comes_and_goes():
    with bob_undisturbed(head, node):
        for action in ("install", "reinstall", "remove", "install", "purge"):
            before = head.pids("tender-nats"), head.root.run("id nats")
            head.ops.run(f"sudo apt-get {action} nats-server")
            assert (head.pids("tender-nats"), head.root.run("id nats")) == before
            assert not head.root.succeeds("systemctl is-active nats-server")
            # It still starts, and bob's jobs are in its data.
            head.ops.run("sudo systemctl restart tender-nats")
            wait_for_agents()
            assert Job(head.ann, head, "true").wait().returncode == 0


@pytest.mark.parametrize(
    ("unit", "account", "folder"),
    [
        ("tender-nats", "nats", "nats/head"),
        ("tender-server", "tender-server", "servers/default"),
        ("tender-login", "root", "login-nodes/head"),
    ],
)
def test_a_service_can_rewrite_only_its_own_folder(unit, account, folder):
    folder = f"/etc/tender/cluster/{folder}/"
    # As when root has copied it from another machine.
    head.root.run(f"chown -R root {folder}; systemctl restart {unit}")
    assert set(head.root.run(f"find {folder} -printf '%u '").split()) == {account}
    (pid,) = head.pids(unit)
    wait_until(
        "it is in its sandbox",
        lambda: head.root.succeeds(f"grep -x 'tender\\|nats-server' /proc/{pid}/comm"),
    )
    assert head.root.run(f"stat -c %U /proc/{pid}") == f"{account}\n"
    inside = f"nsenter --mount --target {pid} runuser -u {account} --"
    head.root.run(f"{inside} sh -ec 'cd {folder}; touch draft; mv draft new; rm new'")
    assert not head.root.succeeds(f"{inside} touch /etc/tender/cluster/new")
