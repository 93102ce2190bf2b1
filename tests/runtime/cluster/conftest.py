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


@pytest.fixture
async def cluster(nats, postgres):
    async with Cluster(nats, postgres.new_database()) as cluster:
        yield cluster
