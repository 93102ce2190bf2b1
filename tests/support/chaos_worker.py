"""A worker process for the chaos test: python -m support.chaos_worker NAME NATS_URL STORE_URL LEASE"""

import asyncio
import sys
import time
from dataclasses import dataclass

from greenroom.runtime import AgentId, RoutedAgent, TopicId, message_handler
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import open_store


@dataclass
class Numbered:
    number: int


class Log(RoutedAgent):
    """Keeps every number that it commits. A `front` passes some on, by publish and by request."""

    def __init__(self, worker):
        super().__init__()
        self.worker, self.numbers = worker, []

    @message_handler
    async def on_numbered(self, message: Numbered, ctx) -> tuple:
        self.numbers.append(message.number)
        if self.id.type == "front":
            await asyncio.sleep(0.02)  # so that faults find handlers halfway
            if message.number % 5 == 0:
                await self.publish_message(message, TopicId("told:", self.id.key))
            if message.number % 5 == 1:
                await self.send_message(message, AgentId("asked", self.id.key))
        return len(self.numbers) - 1, self.worker, time.time()

    async def save_state(self):
        return {"numbers": self.numbers}

    async def load_state(self, state):
        self.numbers = state["numbers"]


async def main(name, nats, location, lease):
    async with open_store(location) as store, NatsRuntime(nats, store=store, lease=float(lease)) as runtime:
        for type in "front", "told", "asked":
            await Log.register(runtime, type, lambda: Log(name))
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
