"""The executor, on a real cluster."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import tender
from waiting import PATIENCE, until


@pytest.fixture
def executor(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []

    def make(**options):
        usual = {"mem": "512M", "max_workers": 2, "connection": cluster}
        made.append(tender.Executor(**usual | options))
        return made[-1]

    yield make
    for pool in made:
        # As on Ctrl-C, so that a test that fails does not wait for its calls.
        pool.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)


@pytest.fixture
def tasks_of(cluster):
    with tender.connect_blocking(cluster) as client:
        yield lambda name: [it for it in client.tasks() if it.framework == name]


def hold(name):
    """Leaves the worker's process id in a file, and waits for the file `go`."""
    Path(f"{name}.new").write_text(str(os.getpid()))
    os.rename(f"{name}.new", f"{name}.pid")
    until(Path("go").exists)
    return name


def holder_of(name):
    until(Path(f"{name}.pid").exists)
    return int(Path(f"{name}.pid").read_text())


def test_calls_run_in_the_callers_surroundings_and_may_print(
    executor, tmp_path, monkeypatch, capsys, tasks_of
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.setenv("NATS_PASSWORD", "secret")

    def look(*names, shout):
        print(shout)
        subprocess.run("cat; head -c 300000 /dev/zero", shell=True, check=True)
        return os.getcwd(), sys.prefix, [os.environ.get(name) for name in names]

    with executor() as pool:
        seen = pool.submit(
            look, "COLOUR", "NATS_PASSWORD", "OMP_NUM_THREADS", shout="é"
        )
        assert seen.result(PATIENCE) == (str(tmp_path), sys.prefix, ["red", None, "1"])
        assert capsys.readouterr().err.startswith("é\n\0")
    until(lambda: not tasks_of(pool.name))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_what_goes_wrong_in_a_call_reaches_its_future_alone(executor):
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(one)

    def fail(kind, *args):
        raise kind(*args)

    def told(*call):
        error = pool.submit(*call).exception(PATIENCE)
        return type(error), "".join(traceback.format_exception(error))

    pool = executor(max_workers=1)
    worker = pool.submit(os.getpid).result(PATIENCE)
    for call, kind, text in [
        ((fail, KeyError, "k"), KeyError, "in fail"),
        ((sys.exit, 3), SystemExit, "SystemExit: 3"),
        ((fail, Awkward, "odd", 2), tender.BadMessage, "Awkward: odd"),
        ((lambda: fail(OSError, threading.Lock()),), RuntimeError, "cannot be pickled"),
        ((lambda: threading.Lock(),), TypeError, "pickled the result"),
        ((lambda: Awkward(1, 2),), TypeError, "result was unpickled"),
        ((id, Awkward(1, 2)), TypeError, "unpickled the call"),
    ]:
        got, whole = told(*call)
        assert got is kind and text in whole, whole
    with pytest.raises(TypeError, match="cannot pickle"):
        pool.submit(id, threading.Lock())
    assert pool.submit(os.getpid).result(PATIENCE) == worker


@pytest.mark.parametrize("victim", ["process", "task"])
def test_ten_thousand_calls_get_their_results_though_a_worker_is_killed(
    executor, victim
):
    def square(n):
        if n == 5000:
            Path("sandbox").write_text(os.environ["TENDER_SANDBOX"])
            hold("middle")
        return n * n

    results = executor().map(square, range(10_000), timeout=PATIENCE)
    worker = holder_of("middle")
    os.remove("middle.pid")
    os.kill(worker if victim == "process" else first_process_of_task(), signal.SIGKILL)
    assert holder_of("middle") != worker
    Path("go").touch()
    assert list(results) == [n * n for n in range(10_000)]


def first_process_of_task():
    mark = f"TENDER_SANDBOX={Path('sandbox').read_text()}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        # It may have ended, or be another user's.
        with contextlib.suppress(OSError):
            is_holder = b"signal.pause" in (process / "cmdline").read_bytes()
            if is_holder and mark in (process / "environ").read_bytes():
                return int(process.name)
    raise AssertionError("the task has no first process")


def test_a_call_that_kills_every_worker_fails_alone(executor):
    def risky(n):
        if n == 150:
            with open("tries", "a") as tries:
                tries.write("x")
            print("last words")
            os._exit(7)
        return n

    pool = executor(retries=1)
    futures = [pool.submit(risky, n) for n in range(300)]
    with pytest.raises(tender.WorkerLost, match=r"(?s)2 time.*code 7.*last words"):
        futures.pop(150).result(PATIENCE)
    assert [it.result(PATIENCE) for it in futures] == [*range(150), *range(151, 300)]
    # The first may have been in a batch, which does not count.
    assert Path("tries").read_text() in ("xx", "xxx")


def test_long_calls_among_short_ones_run_side_by_side(executor):
    work = [None] * 2000 + ["a", "b", "c"] + [None] * 2000
    pool = executor(max_workers=3)
    results = pool.map(lambda it: it and hold(it), work, timeout=PATIENCE)
    assert len({holder_of(name) for name in "abc"}) == 3
    Path("go").touch()
    assert list(results) == work


def test_a_large_argument_and_result_arrive_whole_and_are_not_logged(executor):
    data, pool = os.urandom(20 << 20), executor()
    is_whole = pool.submit(lambda it: it[::-1], data).result(PATIENCE) == data[::-1]
    assert is_whole
    sandbox = pool.submit(os.getenv, "TENDER_SANDBOX").result(PATIENCE)
    files = [it for it in Path(sandbox).parent.rglob("*") if it.is_file()]
    assert files and sum(it.stat().st_size for it in files) < 1 << 20


def test_idle_workers_are_given_back_and_come_again(executor, tasks_of):
    pool = executor(idle="0.2s")
    first = pool.submit(os.getpid).result(PATIENCE)
    until(lambda: not tasks_of(pool.name))
    assert pool.submit(os.getpid).result(PATIENCE) != first


def test_waiting_calls_can_be_cancelled_while_a_running_one_finishes(executor):
    pool = executor(max_workers=1)
    running, *waiting = [pool.submit(hold, name) for name in "abc"]
    holder_of("a")
    assert waiting[0].cancel() and not running.cancel()
    pool.shutdown(wait=False, cancel_futures=True)
    Path("go").touch()
    assert not concurrent.futures.wait([running, *waiting], PATIENCE).not_done
    assert running.result() == "a" and all(it.cancelled() for it in waiting)


def test_workers_that_cannot_be_had_raise(executor):
    with pytest.raises(tender.Refused, match=r"never_fits.*GPU"):
        executor(gpus=1)
    with pytest.raises(ValueError, match="max_workers"):
        executor(max_workers=0)
    no_folder = executor(workdir="missing").submit(int)
    Path("broken").mkdir()
    Path("broken/sitecustomize.py").write_text(
        "print('bad hook'); import os; os._exit(9)"
    )
    no_python = executor(env={"PYTHONPATH": "broken"}, max_workers=1).submit(int)
    for future, cause in ((no_folder, "missing"), (no_python, "bad hook")):
        with pytest.raises(
            tender.WorkerLost, match=f"(?s)no worker can start.*{cause}"
        ):
            future.result(PATIENCE)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_caller_that_is_ended_leaves_no_worker(python, tasks_of, how):
    script = python("""
        import signal, tender
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tender.executor.pool.FAILOVER_SECS = 7
        with tender.Executor(mem="128M") as pool:
            pool.submit(int).result()
            forever = pool.submit(signal.pause)
            print(pool.name, flush=True)
            forever.result()
    """)
    name = script.stdout.readline().strip()
    assert tasks_of(name)
    script.send_signal(how)
    assert script.wait(PATIENCE) == -how
    until(lambda: not tasks_of(name))


def test_a_script_that_ends_without_a_shutdown_waits_for_its_calls(python, tmp_path):
    script = python("""
        import pathlib, tender
        tender.Executor(mem="128M").submit(pathlib.Path("made").touch)
    """)
    assert script.wait(PATIENCE) == 0 and (tmp_path / "made").exists()
