"""What the workloads measure with."""

import asyncio
import gc
import random
import string
import time

import psutil


class Cpu:
    """The CPU time of all this process's threads inside a `with` block. The collector stays on."""

    def __enter__(self):
        gc.collect()
        self._start = time.process_time()
        return self

    def __exit__(self, *_):
        self.seconds = time.process_time() - self._start

    def microseconds_each(self, count):
        return self.seconds / count * 1e6


async def longest_stall(runs):
    """The runs' results, and the most CPU time, in ms, between two turns of a task that only sleeps."""
    longest, tasks = 0, []

    async def watch():
        nonlocal longest
        while True:
            start = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - start)

    watcher = asyncio.create_task(watch())
    for run in runs:
        tasks.append(asyncio.create_task(run))
        await asyncio.sleep(0)  # as requests reach a server: not all in one pass of the loop
    results = await asyncio.gather(*tasks)
    watcher.cancel()
    return results, longest * 1e3


async def messages_a_second(add, actors, each):
    """By the clock, with one caller for each actor. `add(key)` adds 1 to a count, and gives the count."""

    async def caller(key, count):
        for _ in range(each):
            expect(await add(key), count := count + 1)

    keys = [f"{actors}-{n}" for n in range(actors)]
    counts = await asyncio.gather(*map(add, keys))  # which also wakes the actors
    start = time.perf_counter()
    await asyncio.gather(*map(caller, keys, counts))
    return actors * each / (time.perf_counter() - start)


def resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


def megabytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def random_texts(count):
    """Distinct texts of 500 bytes, the same on every side."""
    source = random.Random(1)
    return ["".join(source.choices(string.ascii_letters, k=500)) for _ in range(count)]


def expect(found, wanted):
    if found != wanted:
        raise RuntimeError(f"The workload gave {found!r:.200}, not {wanted!r:.200}")
