import pytest

from support.cluster import Cluster
from support.nats import Nats


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def nats():
    with Nats() as server:
        yield server


@pytest.fixture(scope="session")
def database(postgres):
    return postgres.new_database()


@pytest.fixture
async def cluster(nats, database):
    async with Cluster(nats, database) as cluster:
        yield cluster
