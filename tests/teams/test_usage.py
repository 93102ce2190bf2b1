"""A limit and a recording count every model call once, whether or not a message reports it."""

import pytest

from greenroom.agents import SocietyOfMindAgent
from greenroom.agents.models import UserMessage
from greenroom.agents.tools import AgentTool
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, SelectorGroupChat, replay
from greenroom.teams.conditions import TokenUsageTermination
from support.chat import Model, assistant, calls, reply

CALL = 5  # tokens


def selector(**options):
    members = [assistant(name, reply("hi")) for name in "ab"]
    return SelectorGroupChat(members, Model(reply("a")), **options)


def society(**options):
    inner = RoundRobinGroupChat([assistant("x", reply("hi"))], max_turns=1)
    return RoundRobinGroupChat([SocietyOfMindAgent("s", inner, Model(reply("so")))], **options)


def agent_tool(**options):
    tools = [AgentTool(assistant("x", reply("hi")))]
    return RoundRobinGroupChat([assistant("a", calls(("x", {"task": "go"})), tools=tools)], **options)


def tool_with_a_model(**options):
    async def sum_up() -> str:
        return (await Model(reply("short")).create([UserMessage(content="long", source="x")])).content

    return RoundRobinGroupChat([assistant("a", calls(("sum_up", {})), tools=[sum_up])], **options)


@pytest.mark.parametrize("make", [selector, society, agent_tool, tool_with_a_model])
async def test_a_turn_of_two_model_calls_counts_both(make):
    def team():
        return make(termination_condition=TokenUsageTermination(CALL + 1), max_turns=1)

    expected = f"total token count: {2 * CALL},"
    assert expected in (await team().run(task="go")).stop_reason
    async with open_store(":memory:") as store:
        async with Conversation(team(), store, "c") as chat:
            assert expected in (await chat.run(task="go")).stop_reason
        usage = (await store.read("c")).usage
        assert usage.prompt_tokens + usage.completion_tokens == 2 * CALL
        assert expected in (await replay(team(), store, "c")).stop_reason
