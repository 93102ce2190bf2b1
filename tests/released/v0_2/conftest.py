import json
import shutil
from base64 import b64decode
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest

from greenroom.state import open_store
from support.nats import Nats
from support.released_0_2 import open_runtime

SAMPLES = Path(__file__).with_name("samples")


class Sample:
    """A copy of what release 0.2.0 left on one set-up. `facts` has what the writer saw, by sample."""

    def __init__(self, setup, location, nats_url):
        self.location, self._nats_url = location, nats_url
        self.facts = json.loads((SAMPLES / f"{setup}.json").read_bytes())

    @asynccontextmanager
    async def runtime(self):
        """Each stands for a process. The writer's are long dead, so their locks need no grace."""
        async with (
            open_store(self.location, grace_period=0) as store,
            open_runtime(store, self._nats_url) as runtime,
        ):
            yield runtime

    def check_effects(self, name, world, *, again=(), new=()):
        """Just these calls ran: those that were cut off under their keys, and new ones under new keys."""
        finished, cut_off = (
            {key: call for call, key in self.facts[name][each]} for each in ("finished", "cut_off")
        )
        assert world.calls == sorted([*again, *new])
        assert sorted(call for call, key in world.effects if cut_off.get(key) == call) == sorted(again)
        keys = [key for _, key in world.effects]
        assert len(set(keys)) == len(keys)
        assert not finished.keys() & keys


async def restore_database(location, dump):
    import asyncpg

    connection = await asyncpg.connect(location)
    await connection.execute(dump.read_text("utf-8"))
    await connection.close()


async def restore_streams(server):
    async def request(subject, data):
        assert "error" not in await server.request(subject, data)

    for name, stream in json.loads((SAMPLES / "jetstream.json").read_bytes()).items():
        await request(f"$JS.API.STREAM.CREATE.{name}", json.dumps(stream["config"]).encode())
        for config in stream["consumers"]:
            body = json.dumps({"stream_name": name, "config": config}).encode()
            await request(f"$JS.API.CONSUMER.DURABLE.CREATE.{name}.{config['durable_name']}", body)
        for subject, data in stream["messages"]:
            await request(subject, b64decode(data))


@pytest.fixture(params=["sqlite", "postgres", "nats"])
async def sample(request, tmp_path):
    setup, nats_url = request.param, None
    with ExitStack() as stack:
        if setup == "sqlite":
            location = str(shutil.copyfile(SAMPLES / "store.sqlite", tmp_path / "runs.db"))
        else:
            location = request.getfixturevalue("postgres").new_database()
            await restore_database(location, SAMPLES / f"{setup}.sql")
        if setup == "nats":
            await restore_streams(server := stack.enter_context(Nats("-js")))
            nats_url = server.url
        yield Sample(setup, location, nats_url)
