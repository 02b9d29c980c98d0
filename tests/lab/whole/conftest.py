"""Sets the cluster up, once for each boot of the guests."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from guests import HERE, head, node, wait_until
from jobs import wait_for_agents

DOCS = "".join(page.read_text() for page in (HERE / "../../../docs").glob("*.md"))

# What a site has before Tender comes: the same accounts everywhere, and homes on root-squashed NFS.
ACCOUNTS = """
number=1000
for user in ops ann bob; do
    useradd --uid $((number += 1)) --shell /bin/bash --password '*' --groups users {} $user
done
echo 'ops ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ops
"""
EXPORT = "echo '/home node(rw,root_squash,no_subtree_check)' >/etc/exports; exportfs -r"
MOUNT = """
echo 'head:/home /home nfs nofail 0 0' >>/etc/fstab
systemctl daemon-reload
systemctl start home.mount
"""


def as_documented(login, *commands, **words):
    """Runs commands that the docs give word for word, and returns what the last printed."""
    for command in commands:
        assert command in DOCS, f"the docs do not say: {command}"
        for word, ours in words.items():
            command = command.replace(word, ours)
        printed = login.run(command)
    return printed.strip()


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
    # apt reads a package as an account of its own, and root is nobody on NFS.
    head.ops.run("chmod 755 .")
    for guest in (head, node):
        # As Debian's installer leaves it.
        guest.root.run(f"sed -i '/ {guest.name}$/s/^[0-9.]*/127.0.1.1/' /etc/hosts")
        guest.root.write("/etc/apt/apt.conf.d/yes", 'APT::Get::Assume-Yes "true";\n')


def install_tender():
    head.ops.write("tender_earlier.deb", earlier_package())
    install = "sudo apt-get install ./tender_*.deb"
    as_documented(head.ops, install, 'sudo tender init --admin "$USER" --group users')
    token = as_documented(head.ops, "sudo tender invite")
    as_documented(node.ops, install, "sudo tender join TOKEN", TOKEN=token)
    first_job = "tender run --mem 1G -- hostname"
    assert as_documented(head.ann, first_job) == "node.lab.test"

    as_documented(head.ops, "sudo tender init --agent head --start")
    token = as_documented(head.ops, "sudo tender invite --login")
    as_documented(node.ops, "sudo tender join TOKEN", TOKEN=token)
    wait_for_agents()
    # For the scenarios that go on asking while the head node is down.
    for name in ("ops", "ann", "bob"):
        getattr(node, name).run("tender whoami")
        command = "sudo tender user set ann --new-password > ann.env"
        as_documented(head.ops, command, ann=name)
        login = head.ops.run(f"cat {name}.env")
        getattr(head, name).run("mkdir .tender; cat >.tender/env", login.encode())
        getattr(head, name).run("chmod 700 .tender")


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
