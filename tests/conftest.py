import gc
import sqlite3
from functools import partial

import pytest

from greenroom.state import open_store
from support import programs
from support.postgres import Postgres
from support.selection import Quick, without_trio_repeats

LONGEST = {"test_simulation.py", "test_money.py"}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Async tests run on both backends, unless their module overrides this fixture."""
    return request.param


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new, empty store can be opened."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def store(location):
    async with open_store(location) as store:
        yield store


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Without this, each full collection walks all that earlier files have imported, for half a second."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def impatient(monkeypatch):
    """For code that drops a recorded step, which its other steps would wait five seconds for."""
    for module in "_order", "_rehearsal":
        monkeypatch.setattr(f"greenroom.state.steps.{module}.PATIENCE", 0.3)


class Unsynced(sqlite3.Connection):
    def execute(self, statement, *values):
        is_sync = statement.startswith("PRAGMA synchronous =")
        return super().execute("PRAGMA synchronous = OFF" if is_sync else statement, *values)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow kinds of test")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes over half a second, so --quick leaves it out")
    # Only a power cut could tell that SQLite does not sync, and a sync takes longer than most tests.
    sqlite3.connect = partial(sqlite3.connect, factory=Unsynced)
    if config.getoption("quick"):
        programs.quick = True
        config.pluginmanager.register(Quick())


def pytest_collection_modifyitems(items):
    # The longest go first, or one would end the run with the other workers idle.
    items[:] = sorted(without_trio_repeats(items), key=lambda item: item.path.name not in LONGEST)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported lives for the whole run, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
