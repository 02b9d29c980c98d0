"""Sets the cluster up, once for each boot of the guests."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from guests import HERE, STATE, head, node, wait_until
from jobs import wait_for_agents

DOCS = "".join(page.read_text() for page in (HERE / "../../../docs").glob("*.md"))

# What a site has before Tender comes: the same accounts everywhere, and homes on root-squashed NFS.
ACCOUNTS = """
number=1000
for user in ops ann bob; do
    useradd --uid $((number += 1)) --shell /bin/bash --password '*' {} $user
done
echo 'ops ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ops
"""
EXPORT = "echo '/home node(rw,root_squash,no_subtree_check)' >/etc/exports; exportfs -r"
MOUNT = """
echo 'head:/home /home nfs nofail 0 0' >>/etc/fstab
systemctl daemon-reload
systemctl start home.mount
"""


def as_documented(login, *commands, name="ann"):
    """Runs commands that the docs give word for word, with another name for their `ann`."""
    for command in commands:
        assert command in DOCS, f"the docs do not say: {command}"
        login.run(command.replace("ann", name))


def earlier_package():
    """The one that was given, or else this build with a lower version."""
    if given := os.environ["WHOLE_LAB_FROM"]:
        return Path(given).read_bytes()
    script = """dpkg-deb --raw-extract "$WHOLE_LAB_PACKAGE" root
        sed -i '/^Version:/s/$/~earlier/' root/DEBIAN/control
        dpkg-deb -Zzstd -z1 --build root earlier.deb"""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
        return Path(folder, "earlier.deb").read_bytes()


def prepare_site():
    head.root.run(ACCOUNTS.format("--create-home") + EXPORT)
    node.root.run(ACCOUNTS.format("--no-create-home") + MOUNT)
    head.ops.run(
        "mkdir .ssh; umask 077; cat >.ssh/id_ed25519", (STATE / "key").read_bytes()
    )
    head.ops.write(".ssh/config", "StrictHostKeyChecking accept-new\n")
    # apt reads a package as an account of its own, and root is nobody on NFS.
    head.ops.run("chmod 755 .")
    for guest in (head, node):
        # As Debian's installer leaves it.
        guest.root.run(f"sed -i '/ {guest.name}$/s/^[0-9.]*/127.0.1.1/' /etc/hosts")
        guest.root.write("/etc/apt/apt.conf.d/yes", 'APT::Get::Assume-Yes "true";\n')


def install_tender():
    head.ops.write("tender_earlier.deb", earlier_package())
    for guest in (head, node):
        as_documented(guest.ops, "sudo apt-get install ./tender_*.deb")
    as_documented(
        head.ops,
        'sudo tender init --admin "$USER" --nats head --agent head,node',
        "sudo chown -R nats /etc/tender/cluster/nats/head",
        "sudo systemctl enable --now tender-nats tender-server tender-agent",
        "sudo tar -C / -c etc/tender/cluster/agents/node | ssh node sudo tar -C / -x",
        "ssh node sudo systemctl enable --now tender-agent",
    )
    hand_over_login("ops")
    wait_for_agents()
    for name in ("ann", "bob"):
        as_documented(head.ops, "sudo tender user add ann >/dev/null", name=name)
        hand_over_login(name)


def hand_over_login(name):
    as_documented(
        head.ops,
        "sudo tar -C /etc/tender/cluster/users/ann -c . | "
        "sudo -iu ann sh -c 'mkdir -p .tender && tar -C .tender -x'",
        name=name,
    )
    # ssh runs our commands in a shell that reads only this file.
    export = "export TENDER_ENV_FILE=~/.tender/env"
    assert export in DOCS
    getattr(head, name).write(".bashrc", export + "\n")


@pytest.fixture(scope="session", autouse=True)
def cluster():
    for guest in (head, node):
        guest.wait_for_boot()
    if not head.root.succeeds("id ops"):
        prepare_site()
    if not head.root.succeeds("test -e /home/bob/.tender"):
        install_tender()
    yield
    for login in head.logins + node.logins:
        login.log_out()


@pytest.fixture(autouse=True)
def idle_cluster(cluster):
    """A scenario that fails does not leave its jobs to the next."""
    wait_for_agents()
    yield
    for guest in (head, node):
        guest.root.run("systemctl start tender-agent")
        guest.root.run("journalctl --boot --lines 25 --unit 'tender*'")
    live = "tender jobs | awk '/ (queued|running) / { print $1 }'"
    head.ops.run(f"{live} | xargs -r tender cancel")
    wait_until("no job is left", lambda: not head.ops.run(live))
