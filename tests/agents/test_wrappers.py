"""Agents that are built around a team or another agent."""

import pytest

from greenroom.agents import (
    MessageFilterAgent,
    MessageFilterConfig,
    PerSourceFilter,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from greenroom.agents.messages import TextMessage
from greenroom.runtime import CancellationToken
from greenroom.state import BaseState, StateError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, Swarm, replay
from greenroom.teams.conditions import MaxMessageTermination, TextMentionTermination
from support.chat import Model, Talker, assistant, said, through_json


def society(member, *replies):
    team = RoundRobinGroupChat([member], max_turns=1)
    return SocietyOfMindAgent("mind", team, Model(*replies), instruction="Read.", response_prompt="Sum up.")


async def test_a_society_streams_its_talk_but_only_its_reply_counts():
    model, after = Model("Summary."), Talker("after")
    inner = RoundRobinGroupChat([assistant("deep", "STOP")], max_turns=1)
    mind = SocietyOfMindAgent("mind", inner, model, instruction="Read.", response_prompt="Sum up.")
    team = RoundRobinGroupChat(
        [mind, after], termination_condition=TextMentionTermination("STOP"), max_turns=2
    )
    assert said(await team.run(task="go")) == ["go", "STOP", "Summary.", "after2"]
    assert (model.prompts, after.heard) == ([["Read.", "STOP", "Sum up."]], ["go", "Summary."])


async def test_a_society_remembers_what_it_heard_across_a_save_until_a_reset():
    first = society(assistant("deep", "x"), "One.")
    await first.run(task="one")
    deep = assistant("deep", "y", "z", handoffs=["user"])
    mind = SocietyOfMindAgent("mind", Swarm([deep], max_turns=1), Model("Two.", "Three."))
    state = await mind.save_state() | {"llm_context": through_json(await first.save_state())["llm_context"]}
    await mind.load_state(state)
    await mind.run(task="two")
    await mind.on_reset(CancellationToken())
    await mind.run(task="three")
    assert deep.model.prompts == [["one", "relevant previous messages", "two"], ["three"]]


async def test_a_society_is_unchanged_by_a_failed_turn_or_load():
    mind = society(Talker("deep"), OSError("boom"), "Summary.")
    before = await mind.save_state()
    with pytest.raises(OSError, match="boom"):
        await mind.run(task="go")
    other = RoundRobinGroupChat([Talker("deep")], max_turns=1)
    await other.run(task="other")
    with pytest.raises(StateError, match=r"llm_context\.messages"):
        await mind.load_state({"inner_team_state": await other.save_state(), "llm_context": {"messages": 1}})
    assert await mind.save_state() == before


async def test_a_society_whose_team_says_nothing_asks_no_model():
    team = RoundRobinGroupChat([Talker("deep")], termination_condition=MaxMessageTermination(1))
    assert said(await SocietyOfMindAgent("mind", team, Model()).run(task="go")) == ["go", "No response."]


async def test_a_person_inside_a_society_is_asked_by_the_conversation():
    def team(*replies):
        return RoundRobinGroupChat([society(UserProxyAgent("person"), *replies)], max_turns=1)

    async with open_store(":memory:") as store:
        async with Conversation(team(), store, "c") as chat:
            await chat.run(task="go")
        async with Conversation(team("Agreed."), store, "c") as chat:
            await chat.answer(chat.waiting[0].id, "Yes.")
            await chat.run()
        assert said(await replay(team(), store, "c")) == ["go", "Yes.", "Agreed."]


def filtered(agent, *rules):
    return MessageFilterAgent(agent.name, agent, MessageFilterConfig(per_source=list(rules)))


@pytest.mark.parametrize(
    ("rules", "heard"),
    [
        ([], ""),
        ([("u", None, None)], "013"),
        ([("u", "first", 2)], "01"),
        ([("u", "last", 0)], ""),
        ([("u", "last", 1), ("v", "first", 9)], "23"),
        ([("u", "last", 2), ("u", "first", 2)], "013"),
    ],
)
async def test_a_filter_passes_each_message_once_and_in_order(rules, heard):
    inner = Talker("inner")
    agent = filtered(inner, *(PerSourceFilter(source=s, position=p, count=n) for s, p, n in rules))
    await agent.run(task=[TextMessage(source=source, content=str(n)) for n, source in enumerate("uuvu")])
    assert "".join(inner.heard) == heard


async def test_a_filter_stands_in_for_its_agent():
    inner = Talker("inner")
    agent = filtered(inner, PerSourceFilter(source="user"))
    async with RoundRobinGroupChat([agent], max_turns=1) as team:
        await team.run(task="go")
        await team.pause()
        await team.resume()
    assert (await agent.save_state(), inner.notices) == ({"heard": ["go"]}, ["pause", "resume", "close"])
    await agent.load_state(BaseState().model_dump())  # all that AutoGen saves of it
    assert inner.heard == []
