"""Handlers that wait, on a cluster."""

import pytest

from greenroom import sleep
from support.cluster import A, B, action


@pytest.mark.anyio
@pytest.mark.parametrize(("timeout", "outcome"), [(None, "rested"), (60, "timed out")])
async def test_only_its_own_timeout_ends_a_handlers_wait_for_a_callee_that_waits(cluster, timeout, outcome):
    @action
    async def rest(self, ctx):
        await sleep(3600)
        return "rested"

    @action
    async def ask(self, ctx):
        try:
            self.entries.append(await self.runtime.send_message(rest(), B, timeout=timeout))
        except TimeoutError:
            self.entries.append("timed out")

    @action
    async def read(self, ctx):
        return self.entries

    runtime = await cluster.join("ab")
    await runtime.schedule("ask", ask(), A, after=1)
    await runtime.advance_clock(7200)
    assert await runtime.send_message(read(), A) == [outcome]
