"""On a cluster whose server and agent are processes of their own."""

import contextlib
import getpass
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tender
from waiting import PATIENCE, until


@pytest.fixture
def start(cluster, tmp_path):
    """Starts a program with a login of the new cluster, and waits until it says a word."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("NATS_", "OTEL_"))}

    def stop(process):
        process.terminate()
        process.wait(PATIENCE)

    def run(name, login, word, *command):
        log, own = (
            tmp_path / f"{name}.log",
            {"TENDER_ENV_FILE": f"{tmp_path}/{login}/env"},
        )
        with log.open("w") as file:
            process = subprocess.Popen(command, env=env | own, stderr=file)
        running.callback(stop, process)
        until(lambda: word in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    with contextlib.ExitStack() as running:
        yield run


@pytest.fixture
def parts(start, tmp_path, monkeypatch):
    """Starts NATS, and gives the functions that start a server and the agent."""
    monkeypatch.chdir(tmp_path)
    program = os.environ["TENDER_TEST_BINARY"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    init = ["--dir", tmp_path / "c", "--store-dir", tmp_path / "store", "--agent", "a"]
    subprocess.run([program, "init", *init, "--nats", f"127.0.0.1:{port}"], check=True)
    [conf] = Path("c/nats").glob("*/nats.conf")
    nats = [os.environ.get("TENDER_NATS_SERVER", "nats-server"), "-c", conf.absolute()]
    start("nats", "c/servers/default", "Server is ready", *nats, "-a", "127.0.0.1")

    def server(name):
        options = ["--dir", tmp_path / name, "--http", "127.0.0.1:0"]
        return start(name, "c/servers/default", "ready", program, "server", *options)

    def agent():
        options = ["--name", "a", "--dir", tmp_path / "a", "--allow-unisolated"]
        options += ["--resources", "cpus=2,mem=2G,gpus=0"]
        options += ["--run-as", getpass.getuser()]
        return start("agent", "c/agents/a", "registered", program, "agent", *options)

    return server, agent


def test_a_client_in_a_job_outlasts_a_restart_of_its_agent(parts):
    server, agent = parts
    server("server")
    first = agent()
    script = """if True:
        import pathlib, tender
        with tender.connect_blocking() as client:
            gate = client.submit(tender.job("true", mem="64M", begin_at_ms=2**42))
            pathlib.Path("waiting").touch()
            print(client.wait(gate).job.state)
    """
    env = {"PYTHONPATH": str(Path(tender.__file__).parents[1])}
    job = tender.job([sys.executable, "-c", script], mem="256M", env=env)
    login = tender.Connection.from_env_file("c/users/admin/env")
    with tender.connect_blocking(login) as client:
        id = client.submit(job)
        until(Path("waiting").exists)
        first.kill()
        first.wait(PATIENCE)
        agent()
        client.cancel(client.jobs()[-1].id)
        assert client.wait(id).job.exit_code == 0
        said = b"".join(it.data for it in client.logs(id))
        assert b"the socket of this job's agent" in said and b"cancelled\n" in said
        until(lambda: not client.tasks())


def test_calls_go_on_and_workers_are_added_when_the_server_is_killed(parts):
    server, agent = parts
    first = server("first")
    agent()

    def hold():
        with open("starts", "a") as starts:
            starts.write("x")
        until(Path("go").exists)
        return "held"

    login = tender.Connection.from_env_file("c/users/admin/env")
    with tender.connect_blocking(login) as client:
        with tender.Executor(connection=login, mem="256M", max_workers=2) as pool:
            held = pool.submit(hold)
            until(Path("starts").exists)
            first.kill()
            # The one worker is busy, so these need a launch by the next server.
            results = pool.map(abs, range(-100, 0), timeout=PATIENCE)
            server("second")
            assert list(results) == [*range(100, 0, -1)]
            Path("go").touch()
            assert held.result(PATIENCE) == "held"
        assert Path("starts").read_text() == "x"
        # An agent that is stopped with tasks would leave its launcher behind.
        until(lambda: not client.tasks())
