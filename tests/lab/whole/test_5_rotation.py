"""Each service takes new secrets from inside the sandbox that its unit gives it."""

from conftest import as_documented
from guests import head, node
from jobs import Job, bob_undisturbed, wait_for_agents

UNITS = {
    head: [f"tender-{name}" for name in ("nats", "server", "keeper", "login", "agent")],
    node: ["tender-login", "tender-agent"],
}


def pids():
    return [guest.pids(*units) for guest, units in UNITS.items()]


def test_rotation_restarts_nothing_and_outlasts_a_restart():
    before = pids()
    head.ann.run("cp .tender/env stolen")
    with bob_undisturbed(head, node):
        as_documented(head.ops, "sudo tender rotate")
        for name in ("ops", "ann", "bob"):
            login = head.root.run(f"cat /etc/tender/cluster/users/{name}/env")
            getattr(head, name).write(".tender/env", login)
        head.ann.run("TENDER_ENV_FILE=stolen tender jobs")
        as_documented(head.ops, "sudo tender rotate --finish")
    assert pids() == before
    assert not head.ann.succeeds("TENDER_ENV_FILE=stolen tender jobs")

    for guest, units in UNITS.items():
        guest.root.run(f"systemctl restart {' '.join(units)}")
    wait_for_agents()
    assert Job(head.ann, node, "true").wait().returncode == 0
    # With no password file, the login service vouches for her.
    assert "ann" in node.ann.run("HOME=/nonexistent tender whoami")
