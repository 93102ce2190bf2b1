"""Programs on a `Machine`, whose clock is virtual: their sleeps take no time, and each run is the same."""

from contextlib import asynccontextmanager, suppress

import anyio

from greenroom import LocalRuntime

from .faults import Died, Machine


def run(program, choose_fault=None, **store_options):
    """Again after each crash."""
    with Machine(0, choose_fault) as machine:
        while True:
            with suppress(Died):
                return machine.run(program, **store_options)


@asynccontextmanager
async def running(store, *classes, **options):
    with anyio.fail_after(600):
        async with LocalRuntime(store=store, **options) as runtime:
            for cls in classes:
                await cls.register(runtime, cls.__name__.lower())
            yield runtime
