"""A rotation of secrets, by a real nats-server that is reloaded as `tender rotate` does."""

import asyncio
import base64
import contextlib
import dataclasses
import json
import shutil
import signal
import socketserver
import ssl
import subprocess
import threading
from pathlib import Path

import nats
import pytest
import tender
from tender import Connection
from waiting import until

OLD = {"NATS_USER": "ann", "NATS_PASSWORD": "old"}
NEW = {"NATS_USER": "ann+1", "NATS_PASSWORD": "new", "TENDER_USER": "ann"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with two authorities, `old` and `new`, and a server's certificate of each."""
    folder = tmp_path_factory.mktemp("keys")

    def make(name, *options):
        kind = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = f"-subj /CN={name} -out {name}.pem -keyout {name}.key"
        command = " ".join(["openssl req", kind, files, *options])
        subprocess.run(command.split(), cwd=folder, check=True)

    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for it in ("old", "new"):
        make(f"{it}-ca", "-addext keyUsage=keyCertSign")
        make(it, f"-CA {it}-ca.pem -CAkey {it}-ca.key", leaf)
    return folder


class Cluster:
    """NATS with TLS, and a stand-in for Tender that lists no agents."""

    def __init__(self, folder, keys, running):
        self.folder, self.keys, self.running = folder, keys, running
        self.env = folder / "env"
        self.start()
        self.write(OLD, "old")

    def start(self):
        self.configure(OLD, "old")
        program = shutil.which("nats-server") or "/usr/sbin/nats-server"
        command = [program, "-c", "nats.conf", "--ports_file_dir", "."]
        self.server = subprocess.Popen(command, cwd=self.folder)
        self.running.enter_context(self.server)
        self.running.callback(self.server.terminate)
        ports = self.folder / f"nats-server_{self.server.pid}.ports"
        text = until(lambda: ports.exists() and ports.read_text())
        self.url = json.loads(text)["nats"][0]

    def configure(self, login, authority):
        user = {"user": login["NATS_USER"], "password": login["NATS_PASSWORD"]}
        users = [user, {"user": "tender", "password": "p"}]
        files = f"{self.keys}/{authority}"
        settings = {
            "listen": "127.0.0.1:-1",
            "tls": {"cert_file": f"{files}.pem", "key_file": f"{files}.key"},
            "authorization": {"users": users},
        }
        (self.folder / "nats.conf").write_text(json.dumps(settings))

    def reload(self, login=NEW, authority="new"):
        self.configure(login, authority)
        self.server.send_signal(signal.SIGHUP)

    def pems(self, *authorities):
        return [(self.keys / f"{it}-ca.pem").read_text() for it in authorities]

    def inline(self, *authorities):
        ders = map(ssl.PEM_cert_to_DER_cert, self.pems(*authorities))
        return b",".join(map(base64.b64encode, ders)).decode()

    def write(self, login, *authorities):
        lines = {"NATS_URL": self.url, "TENDER_CA": self.inline(*authorities), **login}
        self.env.write_text("".join(f"{key}={it}\n" for key, it in lines.items()))

    @contextlib.asynccontextmanager
    async def serving(self, answer=None):
        async def respond(message):
            if answer is None or answer():
                await message.respond(b'{"items":[],"session":1}')

        tls = ssl.create_default_context(cadata="".join(self.pems("old", "new")))
        login = {"user": "tender", "password": "p"}
        async with await nats.connect(self.url, tls=tls, **login) as bus:
            await bus.subscribe("tender.v1.api.ann.>", cb=respond)
            await bus.subscribe("tender.v1.call.ann.>", cb=respond)
            await bus.flush()
            yield bus


@pytest.fixture
def site(tmp_path, keys):
    with contextlib.ExitStack() as running:
        yield Cluster(tmp_path, keys, running)


@pytest.fixture
def login_service(site, monkeypatch):
    """A connection by a login service that answers with what `site.env` holds."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(site.env.read_bytes())

    monkeypatch.chdir(site.folder)
    monkeypatch.setattr("tender.connection._CLUSTER", site.folder)
    monkeypatch.setattr("tender.connection._LOGIN_SOCKET", "socket")
    Path("login-nodes").mkdir()
    with socketserver.UnixStreamServer("socket", Handler) as service:
        threading.Thread(target=service.serve_forever, args=[0.01]).start()
        try:
            yield Connection.from_env({})
        finally:
            service.shutdown()


@pytest.fixture(params=["file", "login_service"])
def connection(request, site):
    if request.param == "file":
        return Connection.from_env({"TENDER_ENV_FILE": str(site.env)})
    return request.getfixturevalue("login_service")


async def happens(condition):
    # The test's own time limit bounds it.
    while not condition():
        await asyncio.sleep(0.02)


async def reconnects(client, times=1):
    await happens(lambda: client._bus._nats.stats["reconnects"] == times)


async def is_revoked(client):
    # With nobody to answer it, it is repeated until NATS refuses the login.
    with pytest.raises(tender.NotPermitted, match="(?i)authorization violation"):
        await client.agents()


async def test_a_request_under_way_outlives_a_rotation(site, connection):
    def rotate_instead_of_answering():
        if "TENDER_USER" in site.env.read_text():
            return True
        site.write(NEW, "old", "new")
        site.reload()
        return False

    serving = site.serving(rotate_instead_of_answering)
    async with await tender.connect(connection) as client, serving:
        assert await client.agents() == []
    async with await tender.connect(connection) as later:
        assert later.user == "ann"


async def test_a_framework_gets_its_events_after_each_rotation(site, connection):
    # NATS just hangs up on a user who is gone, and sends an error for a changed password.
    logins = NEW, NEW | {"NATS_PASSWORD": "newer"}
    async with (
        await tender.connect(connection) as client,
        site.serving() as bus,
        await client.driver("f") as driver,
    ):
        for seq, login in enumerate(logins, 1):
            site.write(login, "new")
            site.reload(login)
            await reconnects(client, seq)
            await client.agents()
            ids = {"task": f"t{seq}", "launch": f"l{seq}", "version": 1}
            updates = [{**ids, "state": "finished", "final": True}]
            event = {"session": 1, "seq": seq, "event": {"updates": updates}}
            await bus.publish("tender.v1.event.ann.f", json.dumps(event).encode())
            assert (await driver.next()).task == f"t{seq}"


async def test_a_file_of_authorities_is_read_again(site):
    ca = site.folder / "ca.pem"
    ca.write_text("".join(site.pems("old")))
    site.write(OLD | {"NATS_CA": ca})
    async with await tender.connect(Connection.from_env_file(site.env)) as client:
        ca.write_text("".join(site.pems("old", "new")))
        site.write(NEW | {"NATS_CA": ca})
        site.reload()
        await reconnects(client)


async def test_a_new_address_is_followed(site, connection):
    async with await tender.connect(connection) as client:
        first = site.server
        site.start()
        site.write(OLD, "old")
        first.terminate()
        async with site.serving():
            assert await client.agents() == []


async def test_a_refused_login_is_revoked_until_it_is_replaced(site, connection):
    async with await tender.connect(connection, patience=60) as client:
        login = OLD | {"NATS_PASSWORD": "new"}
        site.reload(login, "old")
        await is_revoked(client)
        site.write(login, "old")
        await reconnects(client)
        await happens(lambda: not client._bus._login_denial)
        async with site.serving():
            assert await client.agents() == []


async def test_a_deleted_file_is_no_excuse(site):
    connection = Connection.from_env_file(site.env)
    async with await tender.connect(connection, patience=60) as client:
        site.env.unlink()
        site.reload(authority="old")
        await is_revoked(client)


async def test_a_refusal_by_the_login_service_is_no_excuse(site, login_service, caplog):
    async with await tender.connect(login_service, patience=60) as client:
        site.env.write_text("ann is in none of the groups")
        site.reload(authority="old")
        await is_revoked(client)
    assert caplog.text.count("ann is in none of the groups") == 1


async def test_another_users_login_is_not_taken(site, connection):
    bob = NEW | {"NATS_USER": "bob+1", "TENDER_USER": "bob"}
    async with await tender.connect(connection, patience=60) as client:
        site.write(bob, "old")
        site.reload(bob, "old")
        await is_revoked(client)


async def test_a_source_that_is_out_of_reach_revokes_nothing(site, connection):
    site.env.write_text("")
    async with await tender.connect(connection, patience=60) as client:
        site.reload(authority="old")
        await happens(lambda: "Violation" in str(client._bus._last_error))
        listing = asyncio.create_task(client.agents())
        async with site.serving():
            site.write(NEW, "old")
            assert await listing == []


def test_what_was_overridden_is_not_followed(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    env = {"TENDER_ENV_FILE": "env"}
    plain = Connection.from_env(env)
    login = Connection.from_env(env | {"NATS_PASSWORD": "mine"})
    ca = Connection.from_env(env | {"NATS_CA": "mine"})
    url = dataclasses.replace(plain, url="nats://127.0.0.1:2")
    monkeypatch.chdir(site.keys)
    site.write(NEW | {"NATS_URL": "nats://127.0.0.1:1"}, "new")
    new = Connection.from_env_file(site.env)
    assert plain._renewed() == new
    assert login._renewed() == dataclasses.replace(new, user="ann", password="mine")
    assert ca._renewed() == dataclasses.replace(new, ca="mine", inline_ca=ca.inline_ca)
    assert url._renewed() == dataclasses.replace(new, url=url.url)


def test_each_inline_authority_is_trusted_and_no_other(site):
    def trusted(inline):
        return len(Connection(inline_ca=inline).options()["tls"].get_ca_certs())

    assert trusted(site.inline("old", "new")) == 2
    for damaged in (",", site.inline("old", "new")[:-8], site.inline("old") + ",AAAA"):
        with pytest.raises(tender.CannotConnect, match="TENDER_CA"):
            trusted(damaged)


async def test_it_reconnects_with_no_threads_as_when_python_exits(site, connection):
    async with await tender.connect(connection) as client:
        await asyncio.get_running_loop().shutdown_default_executor()
        site.write(NEW, "new")
        site.reload()
        await reconnects(client)


async def test_a_request_that_was_given_up_is_not_sent_later(site, monkeypatch):
    monkeypatch.setattr(tender.bus, "ANSWER_TIMEOUT", 0.2)
    connection, heard = tender.Connection.from_env_file(site.env), []
    async with await tender.connect(connection, patience=0) as client:
        site.reload()
        await happens(lambda: not client._bus._nats.is_connected)
        with pytest.raises(tender.NoAnswer, match="before a rotation"):
            await client.agents()
        async with site.serving(lambda: heard.append(1) is None):
            monkeypatch.undo()
            site.write(NEW, "new")
            await reconnects(client)
            assert await client.agents() == []
    assert heard == [1]
