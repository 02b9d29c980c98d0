import asyncio
import inspect
import os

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
