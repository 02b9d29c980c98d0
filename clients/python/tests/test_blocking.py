"""The blocking client, and the manual's examples, inside a running loop as in a notebook."""

import re
from pathlib import Path

import pytest
import tender
from waiting import PATIENCE


async def test_it_has_every_method_of_the_client_and_its_driver(cluster, monkeypatch):
    async def added_later(self, word):
        return word, (await self.whoami()).name

    monkeypatch.setattr(tender.Client, "added_later", added_later, raising=False)
    needs = tender.resources(mem="64M")
    with tender.connect_blocking(cluster) as client:
        assert client.added_later("hi") == ("hi", client.user)
        assert "submit" in dir(client) and "token" in client.submit.__doc__
        with pytest.raises(tender.Refused, match="not_found"):
            next(client.logs("999999"))
        with client.driver("blocking") as driver:
            task = tender.Task(id="t", command=["true"], resources=needs)
            driver.queue(tender.Want(id="w", resources=needs), [task])
            assert isinstance(next(iter(driver)), tender.Update)
            driver.teardown()
    with pytest.raises(tender.CannotConnect, match="closed"):
        client.jobs()


def test_progress_bars_of_several_tasks_show_while_they_run(cluster):
    job = tender.job(r"printf '10%%\r20'; sleep 60", mem="64M", gang=2)
    with tender.connect_blocking(cluster) as client:
        id = client.submit(job)
        outputs = client.logs(id, follow=True)
        shown = [next(outputs).data for _ in range(2)]
        client.cancel(id)
        client.wait(id)
    assert shown == [b"10%\r"] * 2


def test_the_examples_of_the_manual_print_what_it_says(python):
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    cells = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    notebook = python(f"""
        import asyncio

        async def main():
            for cell in {cells!r}:
                exec(cell, globals())

        asyncio.run(main())
    """)
    printed, _ = notebook.communicate(timeout=PATIENCE)
    assert notebook.returncode == 0
    assert printed == "".join(re.findall(r"```text\n(.*?)```", manual, re.DOTALL)) != ""


def test_a_job_is_found_changed_and_cancelled_with_a_reason(cluster):
    job = tender.job("sleep 60", mem="64M", name="to-change", begin_at_ms=2**42)
    with tender.connect_blocking(cluster) as client:
        id = client.submit(job)
        later = client.submit(
            tender.job("true", after=id, signal="USR1@5m", grace="1m")
        )
        spec = client.status(int(later), with_spec=True).spec
        assert (spec.after, spec.warning.before_secs, spec.grace_secs) == (
            [id],
            300,
            60,
        )
        assert client.hold(id, reason="no data yet").held
        row = client.update(id, name="changed", time="2h", mem="128M")
        assert (row.time_limit_secs, row.resources.mem_mib) == (7200, 128)
        assert not client.release(id).held
        with pytest.raises(tender.Refused, match="queued already"):
            client.requeue(id)
        assert [it.id for it in client.jobs(name="changed", states=["queued"])] == [id]
        assert "a mistake" in client.cancel(id, reason="a mistake").message
        history = client.status(id, with_history=True).history
        assert history[1].message == "held: no data yet"
        assert client.usage() and not any(it.jobs for it in client.usage(until_ms=1))
