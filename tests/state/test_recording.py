"""Looking back through a long recording."""

import random

import pytest

from greenroom.agents import AssistantAgent
from greenroom.state import TeamParts, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.desk import RuleModel


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_any_turn_is_found_in_any_order(anyio_backend):
    agents = [AssistantAgent(name, RuleModel(lambda messages: "Yes.")) for name in ("a", "b")]
    async with open_store(":memory:") as store:
        async with Conversation(RoundRobinGroupChat(agents, max_turns=400), store, "t") as chat:
            await chat.run(task="Agree.")
        recording = await store.read("t")
    for turn in random.Random(7).sample(range(401), 401):
        team = TeamParts.split(recording.peek(turn))
        assert len(team.manager["message_thread"]) == turn + 1
        assert recording.speakers(turn + 1) == ([] if turn == 400 else ["ab"[turn % 2]])
    assert recording.peek(400) == recording.peek() == recording.state_at()
