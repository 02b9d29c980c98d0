import asyncio
import inspect
import os
import sys
import textwrap
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import tender

PATIENCE = 90


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test that is a coroutine."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    names = inspect.signature(test).parameters
    running = test(**{name: pyfuncitem.funcargs[name] for name in names})
    asyncio.run(asyncio.wait_for(running, PATIENCE))
    return True


@pytest.fixture
def cluster():
    """A `tender dev` that was started for these tests, and never the user's own."""
    if file := os.environ.get("TENDER_TEST_ENV_FILE"):
        return tender.Connection.from_env_file(file)
    why = "it needs a cluster: run `tests/run libraries::python`"
    return pytest.fail(why) if os.environ.get("CI") == "true" else pytest.skip(why)


@pytest.fixture
def python(cluster, tmp_path):
    """Starts a script as a user would, with the cluster named in its environment."""
    env = {name: it for name, it in os.environ.items() if not name.startswith("NATS_")}
    env["TENDER_ENV_FILE"] = os.environ["TENDER_TEST_ENV_FILE"]
    env["PYTHONPATH"] = str(Path(tender.__file__).parents[1])
    started = []

    def start(script):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        command = [sys.executable, "script.py"]
        started.append(Popen(command, cwd=tmp_path, env=env, stdout=PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
