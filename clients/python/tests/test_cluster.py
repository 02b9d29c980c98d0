"""Jobs, listings and the driver, on a real cluster."""

import asyncio

import pytest
import tender
from tender import JobSpec, Resources, Task, Want

NEEDS = Resources(cpus=1, mem_mib=64)
WANT = Want(id="w", resources=NEEDS)


def job(script, **more):
    return JobSpec(command=["sh", "-c", script], resources=NEEDS, **more)


def task(name, script, **more):
    return Task(id=name, command=["sh", "-c", script], resources=NEEDS, **more)


async def update(driver, **wanted):
    async for notice in driver:
        if all(getattr(notice, key, None) == value for key, value in wanted.items()):
            return notice


async def test_an_array_is_followed_in_whole_lines_and_its_failure_explained(cluster):
    script = (
        "printf a; sleep 0.1; echo $TENDER_TASK_INDEX; test $TENDER_TASK_INDEX != 3"
    )
    async with await tender.connect(cluster) as client:
        spec = job(script, array="1-3")
        id = await client.submit(spec, token="once")
        assert await client.submit(spec, token="once") == id
        for follow in (True, False):
            lines = [(it.index, it.data) async for it in client.logs(id, follow=follow)]
            assert sorted(lines) == [(1, b"a1\n"), (2, b"a2\n"), (3, b"a3\n")]
        ends = {it.index: it.verdict async for it in client.follow(id)}
        assert ends == {1: "finished", 2: "finished", 3: "failed"}
        assert (await client.wait(id)).job.exit_code == 1
        assert (await client.why(id)).failures[0].indexes == "3"
        assert id in [row.id for row in await client.jobs()]


async def test_one_task_is_read_byte_for_byte_with_its_attempts_in_order(cluster):
    script = "printf $TENDER_ATTEMPT; head -c 600000 /dev/zero; printf e >&2; false"
    async with await tender.connect(cluster) as client:
        id, read = await client.submit(job(script, retries=1)), {}
        async for it in client.logs(id, follow=True):
            read[it.stream] = read.get(it.stream, b"") + it.data
        zeros = bytes(600_000)
        assert read == {"stdout": b"1" + zeros + b"2" + zeros, "stderr": b"ee"}


async def test_a_running_job_is_listed_and_cancelled_and_refusals_are_raised(cluster):
    async with await tender.connect(cluster) as client:
        id = await client.submit(job("echo up; sleep 600"))
        assert (await anext(client.logs(id, follow=True))).data == b"up\n"
        [agent] = await client.agents()
        assert agent.name in [row.agent for row in await client.tasks()]
        assert client.user in [row.name for row in await client.roles()]
        await client.cancel(id)
        assert (await client.wait(id)).job.state == "cancelled"

        huge = JobSpec(command=["true"], resources=Resources(cpus=999, mem_mib=64))
        with pytest.raises(tender.Refused, match="never_fits"):
            await client.submit(huge)
        with pytest.raises(tender.Refused, match="not_found"):
            await anext(client.logs("999999"))


async def test_a_second_process_stops_the_first_and_resumes_its_tasks(
    cluster, tmp_path
):
    script = "echo $TENDER_TASK_ID >> ran; until [ -e go ]; do sleep 0.05; done"
    tasks = [task(name, script, workdir=str(tmp_path)) for name in "ab"]
    async with await tender.connect(cluster) as client:
        first = await client.driver("twice")
        await first.queue(WANT, tasks[:1])
        await update(first, state="running")
        async with await client.driver("twice") as second:
            await second.resume(WANT, tasks)
            with pytest.raises(tender.TakenOver, match="another process"):
                await update(first, final=True)
            with pytest.raises(tender.TakenOver):
                await first.teardown()
            (tmp_path / "go").touch()
            ends = {end.task: end.state async for end in second.ends()}
        assert ends == {"a": "finished", "b": "finished"}
        assert sorted((tmp_path / "ran").read_text().split()) == ["a", "b"]


async def test_classic_offers_and_manual_acks(cluster):
    async with await tender.connect(cluster) as client:
        driver = await client.driver("manual", classic_offers=True, manual_acks=True)
        while not driver.unfinished:
            if isinstance(notice := await driver.next(), tender.Offers):
                await driver.accept([notice.offers[0].id], [task("t", "sleep 600")])
        await driver.suppress()
        await driver.kill(["t"])
        assert (await update(driver, final=True)).state == "killed"
        await driver.close()
        # Until the ack each new process is told of the end, and then nobody knows the task.
        for reason in ("kill_requested", "unknown_task"):
            async with await client.driver("manual", manual_acks=True) as driver:
                driver.reconcile(["t"])
                assert (await update(driver, final=True)).reason == reason
                driver.ack("t")


async def test_a_gang_is_demanded_and_accepted_by_hand(cluster):
    async with await tender.connect(cluster) as client:
        driver = await client.driver("gang")
        await driver.demand([Want(id="pair", resources=NEEDS, count=2, gang=True)])
        [offer] = (await driver.next()).offers
        await driver.accept([offer.id], [task(name, "true") for name in "ab"])
        await driver.demand([])
        assert [end.state async for end in driver.ends()] == ["finished"] * 2
        await driver.teardown()


async def test_bad_work_is_named_and_a_forgotten_framework_subscribes_again(cluster):
    async with await tender.connect(cluster) as client:
        driver = await client.driver("forgotten")
        nothing = Task(id="t", command=["true"], resources=Resources())
        with pytest.raises(tender.Refused, match="bad_request"):
            await driver.queue(Want(id="w", resources=Resources()), [nothing])
        await driver.queue(WANT, [task("t", "true", workdir="here")])
        assert "not an absolute path" in (await update(driver, state="failed")).message

        subject = f"tender.v1.call.{client.user}.forgotten.teardown"
        await client._bus.request(subject, {}, tender.messages.Empty)
        await driver.queue(WANT, [task("t", "true")])
        assert [end.state async for end in driver.ends()] == ["finished"]
        await driver.teardown()


async def test_heartbeats_go_on_while_the_framework_is_busy(cluster):
    async with await tender.connect(cluster) as client:
        subject = f"tender.v1.call.{client.user}.busy.heartbeat"
        heard = asyncio.Queue()
        await client._bus.subscribe(subject, heard.put)
        async with await client.driver("busy"):
            assert (await heard.get()).headers == {"Tender-Session": "1"}


async def test_a_job_is_in_the_trace_of_its_submit_or_else_of_its_client(cluster):
    ours, its_own = (f"00-{digit * 32}-{digit * 16}-01" for digit in "12")
    async with await tender.connect(cluster, traceparent=ours) as client:
        for given, expected in ((None, ours), (its_own, its_own)):
            id = await client.submit(job("echo $TRACEPARENT"), traceparent=given)
            [line] = [it.data async for it in client.logs(id, follow=True)]
            assert line.decode().strip() == expected
        with pytest.raises(tender.Refused, match="no traceparent"):
            await client.submit(job("true"), traceparent=ours + "\n")
