import time

import anyio
import pytest

from greenroom.agents.messages import HandoffMessage, StopMessage, TextMessage
from greenroom.teams import AgentError, RoundRobinGroupChat
from greenroom.teams import conditions as c
from support.chat import Talker, assistant, calls, failing, reply, said, through_json


def look():
    return "found"


def team(condition):
    a = assistant("a", calls(("look", {}), thought="SECRET"), tools=[look])
    b = assistant("b", reply("bye"))
    d = assistant("d", calls(("transfer_to_user", {})), handoffs=["user"])
    return RoundRobinGroupChat([a, b, d], termination_condition=condition, max_turns=3)


async def says_bye(messages):
    return messages[-1].to_text() == "bye"


TURNS = "Maximum number of turns 3 reached."
MESSAGES = "Maximum number of messages {} reached, current message count: {}"
TOKENS = "Token usage limit reached, total token count: 10, prompt token count: 6, completion token count: 4."


@pytest.mark.parametrize(
    ("condition", "last", "reason"),
    [
        (c.MaxMessageTermination(3), "b", MESSAGES.format(3, 3)),
        (c.MaxMessageTermination(3, include_agent_event=True), "a", MESSAGES.format(3, 5)),
        (c.TextMentionTermination("go"), "user", "Text 'go' mentioned"),
        (c.TextMentionTermination("look"), "a", "Text 'look' mentioned"),
        (c.TextMentionTermination("SECRET"), "d", TURNS),
        (c.TextMentionTermination("go", sources=["b"]), "d", TURNS),
        (c.TokenUsageTermination(max_total_token=6), "b", TOKENS),
        (c.TokenUsageTermination(max_prompt_token=6), "b", TOKENS),
        (c.TokenUsageTermination(max_completion_token=3), "b", TOKENS),
        (c.HandoffTermination("user"), "d", "Handoff to user from d detected."),
        (c.HandoffTermination("other"), "d", TURNS),
        (c.TimeoutTermination(0), "user", "Timeout of 0 seconds reached"),
        (c.SourceMatchTermination(["b"]), "b", "'b' answered"),
        (c.TextMessageTermination("b"), "b", "Text message received from 'b'"),
        (c.FunctionCallTermination("look"), "a", "Function 'look' was executed."),
        (c.FunctionalTermination(says_bye), "b", "Functional termination condition met"),
        (c.FunctionalTermination(bool), "user", "Functional termination condition met"),
        (c.SourceMatchTermination(["b"]) | c.SourceMatchTermination(["a"]), "a", "'a' answered"),
        (
            c.SourceMatchTermination(["b"]) & c.SourceMatchTermination(["a"]),
            "b",
            "'a' answered, 'b' answered",
        ),
    ],
)
async def test_where_and_why_each_condition_stops(condition, last, reason):
    result = await team(condition).run(task="go")
    assert (result.messages[-1].source, result.stop_reason) == (last, reason)
    assert not condition.terminated


async def test_a_condition_that_has_fired_must_be_reset():
    condition, stop = c.StopMessageTermination(), [StopMessage(content="", source="a")]
    assert await condition([HandoffMessage(content="", source="a", target="b")]) is None
    assert (await condition(stop)).content == "Stop message received"
    with pytest.raises(c.TerminatedException):
        await condition(stop)
    assert (await team(condition).run(task="go")).stop_reason == "The group chat has already terminated."


async def test_a_timeout_counts_only_the_time_that_the_team_runs(monkeypatch):
    skipped, clock, fail = 0, time.monotonic, failing(2)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped)

    async def work():
        nonlocal skipped
        await fail()
        skipped += 1000

    chat = RoundRobinGroupChat([Talker("a", work)], termination_condition=c.TimeoutTermination(2500))
    with pytest.raises(AgentError):
        await chat.run(task="go")
    skipped += 9000
    await chat.pause()

    async def resume():
        nonlocal skipped
        await anyio.wait_all_tasks_blocked()
        skipped += 9000
        await chat.resume()

    async with anyio.create_task_group() as group:
        group.start_soon(resume)
        assert len((await chat.run()).messages) == 2


class Fourth(c.TerminationCondition):
    def __init__(self):
        self.count = self.calls = 0

    @property
    def terminated(self):
        return self.count >= 4

    async def __call__(self, messages):
        self.count, self.calls = self.count + len(messages), self.calls + 1
        return StopMessage(content="four", source="test") if self.terminated else None

    async def reset(self):
        self.count = 0


class SavedFourth(Fourth):
    async def save_state(self):
        return {"count": self.count}

    async def load_state(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(("kind", "calls"), [(Fourth, 4), (SavedFourth, 2)])
async def test_a_custom_condition_is_loaded_or_else_fed_again(kind, calls):
    first = RoundRobinGroupChat([Talker("a", failing(2))], termination_condition=kind())
    with pytest.raises(AgentError):
        await first.run(task=TextMessage(content="go", source="user"))
    condition = kind()
    second = RoundRobinGroupChat([Talker("a")], termination_condition=condition)
    await second.load_state(through_json(await first.save_state()))
    assert (said(await second.run()), condition.calls) == (["a1", "a1"], calls)


@pytest.mark.parametrize("was_combined", [False, True])
async def test_a_condition_that_has_changed_keeps_the_progress_of_the_parts_that_remain(was_combined):
    old = c.MaxMessageTermination(4)
    old = (c.StopMessageTermination() & c.TextMentionTermination("x")) | old if was_combined else old
    first = RoundRobinGroupChat([Talker("a", failing(2))], termination_condition=old)
    with pytest.raises(AgentError):
        await first.run(task="go")
    new = c.MaxMessageTermination(4) | c.TimeoutTermination(60)
    second = RoundRobinGroupChat([Talker("a")], termination_condition=new)
    await second.load_state(through_json(await first.save_state()))
    assert len(said(await second.run())) == 2


async def test_a_team_with_no_end_stops_calling_its_model():
    result = await RoundRobinGroupChat([assistant("a", *101 * [reply("More.")])]).run(task="go")
    assert len(said(result)) == 1 + 100 and "termination_condition or max_turns" in result.stop_reason


async def test_a_condition_that_fails_undoes_its_turn():
    fail = failing(2)
    condition = c.FunctionalTermination(lambda messages: fail())
    chat = RoundRobinGroupChat([Talker("a"), Talker("b")], termination_condition=condition, max_turns=2)
    with pytest.raises(AgentError, match="boom"):
        await chat.run(task="go")
    assert said(await chat.run()) == ["a1", "b2"]


async def test_a_condition_may_be_part_of_two_combinations():
    looked = c.FunctionCallTermination("look")
    either = (looked & c.TextMentionTermination("never")) | (looked & c.TextMentionTermination("bye"))
    assert "Text 'bye' mentioned" in (await team(either).run(task="go")).stop_reason


async def test_one_condition_that_fires_twice_does_not_stand_for_two():
    class Always(c.TerminationCondition):
        terminated = False

        async def __call__(self, messages):
            return StopMessage(content="always", source="Always")

        async def reset(self):
            pass

    result = await team(Always() & c.TextMentionTermination("bye")).run(task="go")
    assert said(result)[-1] == "bye" and "Text 'bye' mentioned" in result.stop_reason
