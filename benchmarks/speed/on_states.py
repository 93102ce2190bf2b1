"""A durable message that changes one part of a large state, beside packing that state with msgpack alone."""

import random
from tempfile import TemporaryDirectory

import msgpack
from meters import Cpu, expect

from greenroom.runtime import AgentId, BaseAgent, LocalRuntime
from greenroom.state import open_store

ID = AgentId("keeper", "1")


class Rows:
    def __init__(self, size):
        self.state = {
            "rows": {
                f"key {n}": {"name": f"user {n}", "visits": 0, "note": "x" * 60} for n in range(size // 98)
            }
        }

    def change(self, number):
        rows = self.state["rows"]
        rows[f"key {number % len(rows)}"]["visits"] += 1


class Members:
    def __init__(self, size):
        self.state = {"seen": {f"{n * 7_919:032}" for n in range(size // 34)}}

    def change(self, number):
        self.state["seen"].add(f"{number:032}")


class Keeper(BaseAgent):
    durable = True

    def __init__(self, data):
        super().__init__("Keeps a large state")
        self.data = data

    async def on_message_impl(self, message, ctx):
        self.data.change(message)

    async def save_state(self):
        return self.data.state

    async def load_state(self, state):
        self.data.state = state


async def one_change(megabytes, count):
    figures = {}
    for name, kind in ("rows", Rows), ("set", Members):
        figures[name], figures[f"{name}_packed"] = await milliseconds(kind(megabytes * 10**6), count)
    return figures


async def milliseconds(data, count):
    """The two take turns, so that neither finds more of the state in the processor's cache."""
    source, sending, packing = random.Random(1), 0, 0
    with TemporaryDirectory() as folder:
        async with open_store(f"{folder}/states.db") as store, LocalRuntime(store=store) as runtime:
            await Keeper.register(runtime, ID.type, lambda: Keeper(data))
            await runtime.send_message(1, ID)
            for _ in range(count):
                with Cpu() as message:
                    await runtime.send_message(source.randrange(10**9), ID)
                with Cpu() as floor:
                    msgpack.packb(data.state, default=list)
                sending, packing = sending + message.seconds, packing + floor.seconds
            expect((await store.actors.read(ID)).state, data.state)
    return sending / count * 1e3, packing / count * 1e3
