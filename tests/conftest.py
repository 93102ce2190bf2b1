import pytest

from greenroom.state import open_store
from support.postgres import Postgres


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


def pytest_collection_modifyitems(items):
    # asyncpg needs asyncio.
    items[:] = [
        item
        for item in items
        if not {"postgres", "trio"} <= set(item.name.strip("]").replace("[", "-").split("-"))
    ]
