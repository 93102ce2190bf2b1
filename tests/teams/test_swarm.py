import pytest

from greenroom.agents import UserProxyAgent
from greenroom.agents.messages import HandoffMessage
from greenroom.agents.tools import TeamTool
from greenroom.state import StateError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, SpeakerError, Swarm, replay
from greenroom.teams.conditions import HandoffTermination, TextMentionTermination
from support.chat import Talker, assistant, calls, part, through_json


def to(target):
    return calls((f"transfer_to_{target}", {}))


def speakers(result):
    return [message.source for message in result.messages if not message.type.endswith("Event")]


def desk(*replies, **options):
    front = assistant("front", "One moment.", to("refunds"), handoffs=["refunds"])
    return Swarm([front, assistant("refunds", *replies, handoffs=["user"])], **options)


def until_done():
    return {"termination_condition": HandoffTermination("user") | TextMentionTermination("Done")}


def answer(target="refunds"):
    return HandoffMessage(source="user", target=target, content="Order 7")


async def test_a_speaker_goes_on_until_it_hands_off_and_a_person_hands_back():
    team = desk(to("user"), "Done", **until_done())
    assert speakers(await team.run(task="Refund me")) == ["user", "front", "front", "refunds"]
    state = through_json(await team.save_state())
    for task in (None, "Order 7", answer("nobody")):
        with pytest.raises(ValueError, match="not one of the participants"):
            await team.run(task=task)
    assert await team.save_state() == state

    restored = desk("Done", **until_done())
    await restored.load_state(state)
    for each in (team, restored):
        assert speakers(await each.run(task=answer())) == ["user", "refunds"]
    state, played = await team.save_state(), desk(**until_done())
    assert speakers(await replay(played, state)) == ["user", "front", "front", "refunds", "user", "refunds"]
    assert await played.save_state() == state


async def test_a_handoff_to_an_outsider_that_nothing_stops_on_says_what_to_do():
    team = desk(to("user"), "Done", max_turns=4)
    with pytest.raises(SpeakerError, match=r"HandoffTermination\('user'\)"):
        await team.run(task="Refund me")
    await team.reset()
    assert part(await team.save_state(), "group_chat_manager")["current_speaker"] == "front"


async def test_a_conversation_waits_for_the_person_who_is_handed_the_turn():
    def team(*replies):
        members = [assistant("clerk", *replies, handoffs=["person"]), UserProxyAgent("person")]
        return Swarm(members, termination_condition=TextMentionTermination("Done"))

    async with open_store(":memory:") as store:
        async with Conversation(team(to("person")), store, "c") as chat:
            await chat.run(task="Refund me")
        async with Conversation(team("Done"), store, "c") as chat:
            await chat.answer(chat.waiting[0].id, "Order 7")
            assert speakers(await chat.run()) == ["person", "clerk"]
        for source in (await store.read("c"), await store.state_at("c", turn=3)):
            assert speakers(await replay(team(), source)) == ["user", "clerk", "person", "clerk"]


async def test_a_refused_task_leaves_a_conversation_free_for_the_next():
    async with open_store(":memory:") as store:
        async with Conversation(desk(to("user"), "Done", **until_done()), store, "c") as chat:
            await chat.run(task="Refund me")
            with pytest.raises(ValueError, match="HandoffMessage"):
                await chat.run(task="Order 7")
            await chat.run(task=answer())
        assert (await replay(desk(**until_done()), store, "c")).messages[-1].content == "Done"


async def test_the_handoffs_of_a_team_used_as_a_tool_stay_inside_it():
    def team():
        tool = TeamTool(desk("Done", **until_done()), "desk", "The desk.")
        boss = assistant("boss", calls(("desk", {"task": "Go"})), "Next", tools=[tool], handoffs=["user"])
        return Swarm([boss], max_turns=1)

    first, restored = team(), team()
    await first.run(task="Go")
    await restored.load_state(await first.save_state())
    for each in (first, restored):
        assert speakers(await each.run())[-1] == "boss"


async def test_what_cannot_be_a_swarm_is_refused():
    with pytest.raises(ValueError, match="first participant"):
        Swarm([Talker("a")])
    with pytest.raises(TypeError, match="ChatAgent"):
        Swarm([assistant("a", handoffs=["b"]), RoundRobinGroupChat([Talker("c")], name="b")])
    state = await desk().save_state()
    part(state, "group_chat_manager")["current_speaker"] = "nobody"
    with pytest.raises(StateError, match="current_speaker"):
        await desk().load_state(state)


async def test_a_load_takes_no_handoff_of_a_tools_team_whose_target_has_a_namesake_here():
    def team():
        tool = TeamTool(desk("Done", **until_done()), "desk", "The desk.")
        boss = assistant("boss", calls(("desk", {"task": "Go"})), tools=[tool], handoffs=["refunds"])
        return Swarm([boss, assistant("refunds")], max_turns=1)

    first, restored = team(), team()
    await first.run(task="Go")
    await restored.load_state(state := await first.save_state())
    assert part(state, "group_chat_manager")["current_speaker"] == "boss"
    assert await restored.save_state() == state
