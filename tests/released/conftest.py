import shutil
from pathlib import Path

import pytest

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def location(location):
    """Where a copy of the sample store can be opened, in place of an empty one."""
    if not location.startswith("postgresql://"):
        shutil.copyfile(SAMPLES / "store.sqlite", location)
        return location
    import asyncpg

    connection = await asyncpg.connect(location)
    await connection.execute((SAMPLES / "store.sql").read_text("utf-8"))
    # Records are pruned by their age beside that of the mail, which is new each time that it is restored.
    await connection.execute("UPDATE public.greenroom_cluster_letters SET written = now()")
    await connection.close()
    return location
