import pytest

from support.setups import SETUPS, open_setup


@pytest.fixture(params=SETUPS, ids="-".join)
def setup_and_backend(request):
    return request.param


@pytest.fixture
def anyio_backend(setup_and_backend):
    return setup_and_backend[1]


@pytest.fixture(scope="session")
def shared_database(postgres):
    return postgres.new_database()


@pytest.fixture
async def setup(setup_and_backend, anyio_backend, request):
    async with open_setup(setup_and_backend[0], request) as setup:
        yield setup
