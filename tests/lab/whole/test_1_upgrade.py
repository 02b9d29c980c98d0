"""Comes first, so that the other scenarios run on the package under test."""

import os
from pathlib import Path

from conftest import as_documented
from guests import head, node
from jobs import bob_undisturbed, wait_for_agents

UNITS = {head: ["tender-nats", "tender-server", "tender-agent"], node: ["tender-agent"]}


def test_upgrade_under_running_jobs():
    head.ops.run("rm tender_*.deb")
    head.ops.write("tender_new.deb", Path(os.environ["WHOLE_LAB_PACKAGE"]).read_bytes())
    with bob_undisturbed(head, node):
        for guest, units in UNITS.items():
            before = guest.pids(*units)
            # Debian's nats-server restarts its own unit when it is upgraded, which must not stop ours.
            guest.ops.run(
                "sudo apt-get install --reinstall ./tender_new.deb nats-server"
            )
            assert guest.pids(*units) == before
            assert "earlier" not in guest.ops.run("dpkg-query --show tender")
            units = "tender-server tender-keeper tender-login tender-agent"
            as_documented(guest.ops, f"sudo systemctl try-restart {units}")
        head.ops.run("sudo systemctl restart tender-nats")
        wait_for_agents(or_draining=True)
    # An agent drains for as long as tasks run under a launcher that is too old for it.
    wait_for_agents()
