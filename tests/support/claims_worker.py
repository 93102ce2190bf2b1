"""A worker for the claim example: python -m support.claims_worker SOURCE_FILE STORE_URL REQUESTS_FILE"""

import asyncio
import json
import os
import sys
from pathlib import Path

from greenroom import LocalRuntime, open_store, sleep
from greenroom.testing import scripted
from support.examples import load_example


async def main(file, location, requests):
    async def post(request, key):
        hangs = request.startswith("pay ann") and key not in Path(requests).read_text()
        with open(requests, "a") as log:
            log.write(json.dumps([request, key, os.getpid()]) + "\n")
        if hangs:  # until the test kills this process
            await asyncio.Event().wait()

    claims = load_example(file)
    claims.post, claims.sleep = post, lambda duration: sleep(duration / 100_000)
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        await claims.register(runtime, scripted(*["COVERED"] * 20))
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
