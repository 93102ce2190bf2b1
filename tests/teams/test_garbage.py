"""What a team has finished with is freed at once, so the garbage collector has nothing to find."""

import gc
from collections import Counter
from contextlib import contextmanager

from greenroom.agents import AssistantAgent
from greenroom.runtime import LocalRuntime
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, TeamHost
from support.desk import RuleModel


@contextmanager
def no_cycles():
    """Fails if one of greenroom's objects is left in, or behind, a reference cycle."""
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield
        gc.collect()
        left = Counter(type(each) for each in gc.garbage if type(each).__module__.startswith("greenroom"))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert not left


def pair():
    agents = [AssistantAgent(name, RuleModel(lambda _: "ok")) for name in ("ann", "bob")]
    return RoundRobinGroupChat(agents, max_turns=3)


async def test_a_team_that_is_dropped_leaves_no_cycle():
    with no_cycles():
        assert len((await pair().run(task="Go")).messages) == 4


async def test_a_conversation_leaves_no_cycle(tmp_path):
    async def talk(store):
        async with Conversation(pair(), store, "one") as chat:
            await chat.run(task="Go")
            return chat.turns

    async with open_store(tmp_path / "runs.db") as store:
        with no_cycles():
            assert await talk(store) == 3


async def test_a_hosted_run_leaves_no_cycle(tmp_path):
    async with open_store(tmp_path / "runs.db") as store, LocalRuntime(store=store) as runtime:
        host = await TeamHost.register(runtime, {"pair": pair})
        with no_cycles():
            await host.send("one", "Go", team="pair")
            assert (await host.wait("one")).turns == 3
            await host.close()
