"""Finding the cluster, and what a real nats-server says to our credentials."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import tender
from tender import Connection

CONFIGURATION = """
listen: "127.0.0.1:-1"
authorization { users = [
  {user: Mute, password: p, permissions: {publish: {deny: ">"}}}
  {user: deaf, password: p, permissions: {subscribe: {deny: "_INBOX_deaf.>"}}}
  {user: blind, password: p, permissions: {subscribe: "_INBOX_blind.>"}}
]}
"""


@pytest.fixture
def nats_server(tmp_path):
    (tmp_path / "nats.conf").write_text(CONFIGURATION)
    program = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "these tests need nats-server"
    command = [program, "-c", "nats.conf", "--ports_file_dir", "."]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            deadline = time.monotonic() + 90
            while not (ports := "".join(map(Path.read_text, tmp_path.glob("*.ports")))):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield server, json.loads(ports)["nats"][0]
        finally:
            server.terminate()


@pytest.fixture
def url(nats_server):
    return nats_server[1]


@pytest.mark.parametrize("user", ["Mute", "deaf"])
async def test_a_denied_request_or_inbox_is_not_a_timeout(url, user):
    connection = Connection(url=url, user=user, password="p")
    # With no patience, a first try that timed out would raise NoAnswer.
    async with await tender.connect(connection, patience=0) as client:
        for _ in range(2):
            with pytest.raises(tender.NotPermitted, match=f"{user} is not permitted"):
                await client.agents()


async def test_denied_events_stop_a_driver_from_starting(url):
    connection = Connection(url=url, user="blind", password="p")
    async with await tender.connect(connection, patience=0) as client:
        with pytest.raises(tender.NotPermitted, match="tender.v1.event.blind.own"):
            await client.driver("own")
        with pytest.raises(tender.NoAnswer, match="the Tender server is not answering"):
            await client.agents()
        with pytest.raises(tender.Refused, match="not a valid framework name"):
            await client.driver("a.b")


async def test_a_revoked_login_is_not_permitted(nats_server, tmp_path):
    server, url = nats_server
    connection = Connection(url=url, user="blind", password="p")
    async with await tender.connect(connection, patience=60) as client:
        (tmp_path / "nats.conf").write_text(CONFIGURATION.replace("blind", "other"))
        server.send_signal(signal.SIGHUP)
        with pytest.raises(tender.NotPermitted, match="(?i)authorization violation"):
            await client.agents()


async def test_a_failure_to_connect_names_its_remedy(url):
    with pytest.raises(tender.CannotConnect, match="check NATS_USER and NATS_PASSWORD"):
        await tender.connect(Connection(url=url, user="deaf", password="wrong"))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = Connection(url=f"nats://ann:hush@127.0.0.1:{unheard.getsockname()[1]}")
        with pytest.raises(tender.CannotConnect, match="check NATS_URL") as failure:
            await tender.connect(closed)
    assert "hush" not in f"{failure.value} {closed!r}"


def test_the_dev_cluster_is_used_only_when_nothing_is_set(tmp_path):
    home = {"HOME": str(tmp_path)}
    with pytest.raises(tender.CannotConnect, match="`tender dev`"):
        Connection.from_env(home)
    file = tmp_path / ".local/state/tender/dev/env"
    file.parent.mkdir(parents=True)
    file.write_text("NATS_URL=nats://127.0.0.1:1\nNATS_USER=ann\nNATS_PASSWORD=a=b\n")
    dev = Connection(url="nats://127.0.0.1:1", user="ann", password="a=b")
    assert Connection.from_env({**home, "NATS_URL": ""}) == dev
    assert Connection.from_env({"TENDER_ENV_FILE": str(file)}) == dev
    with pytest.raises(tender.CannotConnect, match="NATS_URL"):
        Connection.from_env({**home, "NATS_USER": "bob"})


def test_variables_override_a_context(tmp_path):
    file = tmp_path / ".config/nats/context/lab.json"
    file.parent.mkdir(parents=True)
    file.write_text('{"url": "nats://127.0.0.1:1", "user": "ann", "ca": "~/c"}')
    env = {"HOME": str(tmp_path), "NATS_CONTEXT": "lab", "NATS_USER": "bob"}
    found = Connection.from_env(env)
    assert (found.speaker(), found.ca) == ("bob", f"{tmp_path}/c")
    with pytest.raises(tender.CannotConnect, match="NATS_CA"):
        found.options()
