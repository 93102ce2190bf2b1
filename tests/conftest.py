import pytest


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Async tests run on both backends, unless their module overrides this fixture."""
    return request.param
