"""Runs actors under a limit of 5: python -m support.limited_worker STORE_URL FOLDER ACTORS LEASE_SECONDS

Each call notes its start and its end in FOLDER/log, and lasts until FOLDER/go exists.
"""

import asyncio
import os
import sys
from pathlib import Path

from greenroom import Actor, Limit, LocalRuntime, handler, open_store, step


def note(folder, event, pid):
    with open(Path(folder, "log"), "a") as log:
        log.write(f"{event} {pid}\n")


async def main(location, folder, actors, lease):
    @step(limit=Limit("crm", concurrent=5))
    async def call(number: int) -> None:
        note(folder, "start", os.getpid())
        await asyncio.sleep(0.01)
        while not Path(folder, "go").exists():
            await asyncio.sleep(0.02)
        note(folder, "end", os.getpid())

    class Caller(Actor):
        @handler
        async def run(self) -> None:
            for number in range(3):
                await call(number)
            note(folder, "done", os.getpid())

    class Runtime(LocalRuntime):
        def _engine_options(self, defaults):
            return defaults._replace(lease=float(lease))

    async with open_store(location, grace_period=0) as store, Runtime(store=store) as runtime:
        await Caller.register(runtime, "caller")
        for number in range(int(actors)):
            await Caller.ref(runtime, f"{os.getpid()}-{number}").run.send()
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
