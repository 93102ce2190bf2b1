import gc

import pytest

from greenroom.state import open_store
from support import programs
from support.postgres import Postgres

# Their tests run whole programs or servers as processes.
SLOW_FILES = ["test_*examples.py", "test_mcp*.py", "cluster/*.py"]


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


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out tests that need a server or a model")


def pytest_configure(config):
    programs.quick = config.getoption("quick")


def pytest_collection_modifyitems(config, items):
    # asyncpg needs asyncio.
    items[:] = [
        item
        for item in items
        if not {"postgres", "trio"} <= set(item.name.strip("]").replace("[", "-").split("-"))
    ]
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks every test and library again


def is_slow(item):
    """A test that loads a model sets its own timeout. One that needs a system program skips in `need`."""
    return item.get_closest_marker("timeout") is not None or any(map(item.path.match, SLOW_FILES))
