"""The client inside a job, which speaks through its agent's socket."""

import asyncio
import json
import sys
import textwrap
from pathlib import Path

import pytest
import tender

IN_A_JOB = """
    import asyncio, os, pytest, tender

    async def main():
        async with await tender.connect() as client:
            me = await client.whoami()
            assert (me.name, me.admin) == (os.environ["TENDER_JOB_USER"], False)
            id = await client.submit(tender.job("head -c 600000 /dev/zero", mem="64M"))
            output = [it.data async for it in client.logs(id, follow=True)]
            assert b"".join(output) == bytes(600000)
            assert (await client.wait(id)).job.exit_code == 0

            held = await client.submit(tender.job("true", begin_at_ms=2**42))
            waits = asyncio.gather(*(client.wait(held) for _ in range(100)))
            assert held in [it.id for it in await client.jobs()]
            await client.cancel(held)
            assert {it.job.state for it in await waits} == {"cancelled"}

            with pytest.raises(tender.Refused, match="not_found"):
                await client.status(999999)
            with pytest.raises(tender.Refused, match="too_large"):
                await client.cancel(id, reason="x" * 2**20)
            with pytest.raises(tender.Refused, match="needs credentials of its own"):
                await client.driver("inner")
        with pytest.raises(tender.CannotConnect, match="closed"):
            await client.jobs()

        os.environ["TENDER_TASK_ID"] = "another"
        async with await tender.connect() as client:
            with pytest.raises(tender.NotPermitted, match="no part of a running task"):
                await client.jobs()

    asyncio.run(main())
    with pytest.raises(tender.Refused, match="needs credentials of its own"):
        tender.Executor()
    os.environ["TENDER_ENV_FILE"] = os.environ["TENDER_TEST_ENV_FILE"]
    with tender.Executor(mem="256M") as pool:
        assert pool.submit(abs, -1).result() == 1
"""


@pytest.fixture
def job_socket(tmp_path, monkeypatch):
    """Sets a job's variables, and gives the path of its socket."""
    monkeypatch.setenv("TENDER_JOB_SOCKET", str(tmp_path / "socket"))
    monkeypatch.setenv("TENDER_JOB_USER", "ann")
    monkeypatch.setenv("TENDER_TASK_ID", "1.0")
    monkeypatch.setenv("TENDER_ENV_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("NATS_URL", "")
    monkeypatch.setenv("NATS_CONTEXT", "")
    monkeypatch.chdir(tmp_path)
    return "socket"


async def test_a_job_acts_as_its_owner_with_no_credentials(cluster, tmp_path):
    env = {
        "PYTHONPATH": str(Path(tender.__file__).parents[1]),
        "TENDER_ENV_FILE": str(tmp_path / "absent"),
    }
    command = [sys.executable, "-c", textwrap.dedent(IN_A_JOB)]
    async with await tender.connect(cluster) as client:
        id = await client.submit(tender.job(command, mem="256M", env=env))
        output = b"".join([it.data async for it in client.logs(id, follow=True)])
        assert (await client.wait(id)).job.exit_code == 0, output.decode()


@pytest.mark.parametrize(
    "name, value",
    [
        ("NATS_URL", "nats://127.0.0.1:1"),
        ("NATS_CONTEXT", "lab"),
        ("TENDER_JOB_SOCKET", ""),
        ("TENDER_JOB_USER", "no name"),
        ("TENDER_TASK_ID", ""),
    ],
)
async def test_variables_choose_credentials_over_the_socket(
    job_socket, monkeypatch, name, value
):
    async with await tender.connect(patience=0) as client:
        with pytest.raises(tender.NoAnswer, match="the socket of this job's agent"):
            await client.jobs()
    with pytest.raises(tender.CannotConnect, match="TENDER_USER"):
        await tender.connect(tender.Connection(url="nats://127.0.0.1:1"))
    monkeypatch.setenv(name, value)
    with pytest.raises(tender.CannotConnect, match="cannot read the file .*absent"):
        await tender.connect()


async def test_a_broken_answer_costs_only_its_connection(job_socket):
    broken = [b"", b"not JSON\n", b"{}\n", b'{"id":', b"x" * 2**22]

    async def agent(reader, writer):
        call = json.loads(await reader.readline())
        answer = {"id": call["id"], "body": {"items": []}}
        writer.write(broken.pop() if broken else json.dumps(answer).encode() + b"\n")
        writer.close()

    server = await asyncio.start_unix_server(agent, job_socket)
    async with server, await tender.connect() as client:
        assert await client.agents() == [] == broken
