"""A message that can't be recorded is not sent again by anything that only looks at a turn."""

import pytest

from greenroom.agents import UserProxyAgent
from greenroom.runtime import AgentId, BaseAgent, LocalRuntime
from greenroom.state import ReplayError, open_store, step
from greenroom.teams import Conversation, RoundRobinGroupChat, check, replay


async def test_a_replay_a_check_and_abandon_do_not_send_it():
    heard = []

    class Till(BaseAgent):
        async def on_message_impl(self, message, ctx):
            heard.append(message)

    class Clerk(UserProxyAgent):
        async def respond(self, messages, token, emit):
            await step("look", int)
            await runtime.send_message(object(), AgentId("till", "1"))
            return await super().respond(messages, token, emit)

    def team():
        return RoundRobinGroupChat([Clerk("clerk")], max_turns=1)

    async with open_store(":memory:") as store, LocalRuntime() as runtime:
        await Till.register(runtime, "till", Till)
        async with Conversation(team(), store, "c") as chat:
            await chat.run(task="go")
            with pytest.raises(ReplayError, match="went unrecorded"):
                await replay(team(), store, "c")
            assert await check(team(), await store.read("c")) is None
            await chat.abandon()
    assert len(heard) == 1
