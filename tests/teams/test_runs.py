"""Running, streaming, stopping and pausing a team."""

import anyio
import pytest
from pydantic import BaseModel

from greenroom.agents import AssistantAgent, Response, UserProxyAgent, models
from greenroom.agents.context import ChatCompletionContext
from greenroom.agents.messages import BaseTextChatMessage, StopMessage, TextMessage
from greenroom.runtime import CancellationToken
from greenroom.state import BaseGroupChatManagerState
from greenroom.teams import AgentError, BaseGroupChat, RoundRobinGroupChat, SpeakerPolicy
from greenroom.teams.conditions import ExternalTermination, MaxMessageTermination
from support.chat import (
    Gate,
    Model,
    Talker,
    assistant,
    calls,
    failing,
    kinds,
    part,
    said,
    thread,
    through_json,
    token_error,
)

EXTERNAL = "External termination requested"


def pair(during=None, **options):
    return RoundRobinGroupChat([Talker("a"), Talker("b", during)], **{"max_turns": 3} | options)


async def settle():
    await anyio.wait_all_tasks_blocked()


async def test_runs_carry_on_until_a_reset():
    team = pair()
    result = await team.run(task="go")
    assert (said(result), result.stop_reason) == (
        ["go", "a1", "b2", "a2"],
        "Maximum number of turns 3 reached.",
    )
    assert said(await team.run()) == ["b3", "a3", "b4"]
    await team.reset()
    assert said(await team.run(task="go", output_task_messages=False)) == ["a1", "b2", "a2"]


async def test_others_hear_replies_but_not_events_and_the_stream_has_both():
    def tool():
        return "fact"

    a, b = assistant("a", calls(("tool", {})), tools=[tool]), assistant("b", "ok", model_client_stream=True)
    team = RoundRobinGroupChat([a, b], max_turns=2, emit_team_events=True)
    *items, result = [item async for item in team.run_stream(task="go")]
    assert kinds(items) == [
        "TextMessage",
        "SelectSpeakerEvent",
        "ToolCallRequestEvent",
        "ToolCallExecutionEvent",
        "ToolCallSummaryMessage",
        "SelectSpeakerEvent",
        "ModelClientStreamingChunkEvent",
        "TextMessage",
    ]
    assert result.messages == items[:6] + items[7:]
    assert [message.content for message in await b.model_context.get_messages()] == ["go", "fact", "ok"]


@pytest.mark.parametrize(
    "kind",
    [
        models.ModelAuthenticationError,
        models.ModelRateLimitError,
        models.ContextOverflowError,
        models.ModelRefusalError,
        models.ModelUnavailableError,
        models.ModelRequestError,
    ],
)
@pytest.mark.parametrize("task_again", [None, "go"])
async def test_the_team_goes_on_after_a_model_error(kind, task_again):
    agent = assistant("a", kind("no"), "ok")
    team = RoundRobinGroupChat([agent], termination_condition=MaxMessageTermination(2))
    with pytest.raises(AgentError) as caught:
        await team.run(task="go")
    assert (caught.value.agent, type(caught.value.__cause__)) == ("a", kind)
    assert said(await team.run(task=task_again))[-1] == "ok"
    assert (agent.model.prompts[-1], thread(await team.save_state())) == (["go"], ["go", "ok"])


async def test_a_new_task_after_an_unfinished_run_restarts_the_count():
    team = pair(failing(1), termination_condition=MaxMessageTermination(4))
    with pytest.raises(AgentError):
        await team.run(task="go")
    assert said(await team.run(task="new")) == ["new", "b3", "a3", "b4"]


async def test_a_stalled_reader_holds_the_team_and_other_tasks_are_refused():
    team = pair(max_turns=None)
    stream = team.run_stream(task="go")
    assert [(await anext(stream)).content for _ in range(2)] == ["go", "a1"]
    await settle()
    state = await team.save_state()
    assert thread(state) == ["go", "a1"]

    async def intrude():
        with pytest.raises(ValueError, match="already running"):
            await team.run()
        for call in (team.reset, lambda: team.load_state(state)):
            with pytest.raises(RuntimeError, match="while it is running"):
                await call()

    async with anyio.create_task_group() as group:
        group.start_soon(intrude)
    assert (await anext(stream)).content == "b2"
    await stream.aclose()
    assert thread(await team.save_state()) == ["go", "a1", "b2"]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("keep_stream", [False, True])
@pytest.mark.parametrize("then", ["run", "reset", "load"])
async def test_the_reader_may_break_out_and_move_on(then, keep_stream):
    team = pair()
    empty, stream = await team.save_state(), team.run_stream(task="go")
    async for item in stream:
        if item.source == "a":
            break
    if not keep_stream:
        del stream
    if then == "run":
        assert said(await team.run()) == ["b2", "a2"]
    else:
        await (team.reset() if then == "reset" else team.load_state(empty))
        assert said(await team.run(task="new")) == ["new", "a1", "b2", "a2"]
    if keep_stream:
        with pytest.raises(RuntimeError, match="moved on"):
            await anext(stream)


@pytest.mark.parametrize("how", ["token", "scope", "close"])
async def test_stopping_mid_turn_unwinds_the_agent_and_keeps_the_last_boundary(how):
    gate, token, scope = Gate(), CancellationToken(), anyio.CancelScope()
    team, saved = pair(gate), []

    async def stop():
        await gate.reached.wait()
        saved.append(await team.save_state())
        await team.close() if how == "close" else (token if how == "token" else scope).cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(stop)
        with pytest.raises(RuntimeError if how == "close" else token_error()) if how != "scope" else scope:
            await team.run(task="go", cancellation_token=token)
    assert gate.unwound
    assert saved == [await team.save_state()]
    assert (thread(saved[0]), part(saved[0], "b")["agent_state"]) == (["go", "a1"], {"heard": []})


async def test_a_tool_may_save_its_own_team():
    async def save():
        return thread(await team.save_state())

    agent = assistant("b", calls(("save", {})), tools=[save])
    team = RoundRobinGroupChat([Talker("a"), agent], max_turns=2)
    assert said(await team.run(task="go"))[-1] == "['go', 'a1']"


async def test_an_agent_may_close_its_own_team():
    async def close():
        await team.close()
        await anyio.sleep_forever()

    team = pair(close)
    with pytest.raises(RuntimeError, match="stopped"):
        await team.run(task="go")
    assert thread(await team.save_state()) == ["go", "a1"]


async def test_pause_tells_the_agents_now_and_holds_the_next_turn():
    gate = Gate()
    a = Talker("a", gate)
    team = RoundRobinGroupChat([a, Talker("b")], max_turns=2)
    with pytest.raises(RuntimeError, match="must be run"):
        await team.pause()
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: team.run(task="go"))
        await gate.reached.wait()
        await team.pause()
        assert a.notices == ["pause"]
        gate.open()
        await settle()
        assert thread(await team.save_state()) == ["go", "a1"]
        await team.resume()
    assert (a.notices, thread(await team.save_state())) == (["pause", "resume"], ["go", "a1", "b2"])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("wait", ["person", "pause"])
async def test_external_termination_ends_a_wait(wait, nested):
    stop, waiting = ExternalTermination(), True

    async def person(prompt):
        return await anyio.sleep_forever() if waiting else "yes"

    async def pause():
        if wait == "pause" and waiting:
            await team.pause()

    async def end():
        await settle()
        stop.set()

    members = [Talker("a", pause), UserProxyAgent("me", input_func=person)]
    members = [RoundRobinGroupChat(members, max_turns=2)] if nested else members
    team = RoundRobinGroupChat(members, termination_condition=stop, max_turns=2)
    async with anyio.create_task_group() as group:
        group.start_soon(end)
        with anyio.fail_after(20):
            assert (await team.run(task="go")).stop_reason == EXTERNAL
    waiting = False
    await team.resume()
    assert "yes" in said(await team.run())


@pytest.mark.parametrize("failed_before", [False, True])
async def test_external_termination_set_before_a_run_ends_it_after_the_task(failed_before):
    stop = ExternalTermination()
    team = pair(failing(1), termination_condition=stop)
    if failed_before:
        with pytest.raises(AgentError):
            await team.run(task="old")
    stop.set()
    result = await team.run(task="go")
    assert (said(result), result.stop_reason) == (["go"], EXTERNAL)


async def test_a_nested_team_is_one_turn_and_fails_as_one():
    inner = RoundRobinGroupChat([Talker("x"), Talker("y", failing(1))], name="inner team", max_turns=2)
    team = RoundRobinGroupChat([inner, Talker("a")], max_turns=2)
    with pytest.raises(AgentError, match=r"boom \(in y\)"):
        await team.run(task="go")
    assert said(await team.run()) == ["x1", "y2", "a3"]


class Note(BaseTextChatMessage):
    pass


class Noter(Talker):
    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=Note(content="note", source=self.name))


async def test_a_custom_message_type_must_be_declared():
    with pytest.raises(AgentError, match="custom_message_types"):
        await RoundRobinGroupChat([Noter("a")], max_turns=1).run()
    team = RoundRobinGroupChat([Noter("a")], max_turns=1, custom_message_types=[Note])
    await team.run()
    await team.load_state(through_json(await team.save_state()))
    assert thread(await team.save_state()) == ["note"]


async def test_structured_output_needs_no_registration():
    class Order(BaseModel):
        item: str

    agent = assistant("a", '{"item": "tea"}', output_content_type=Order)
    team = RoundRobinGroupChat([RoundRobinGroupChat([agent], max_turns=1)], max_turns=1)
    await team.run(task="go")
    await team.load_state(through_json(await team.save_state()))
    assert thread(await team.save_state()) == ["go", {"item": "tea"}]


class LastOnly(ChatCompletionContext):
    async def get_messages(self):
        del self._messages[:-1]
        return list(self._messages)


class Counting(AssistantAgent):
    turns = 0

    async def on_messages_stream(self, messages, cancellation_token):
        self.turns += 1
        async for item in super().on_messages_stream(messages, cancellation_token):
            yield item

    async def save_state(self):
        return {**await super().save_state(), "turns": self.turns}

    async def load_state(self, state):
        await super().load_state(state)
        self.turns = state["turns"]


async def test_subclasses_of_the_assistant_and_of_contexts_are_rolled_back():
    agent = Counting("a", Model("one", OSError()), model_context=LastOnly())
    team = RoundRobinGroupChat([agent, Talker("b")])
    with pytest.raises(AgentError):
        await team.run(task="go")
    state = await agent.save_state()
    assert (state["turns"], [m["content"] for m in state["llm_context"]["messages"]]) == (1, ["go", "one"])


class Rounds(BaseGroupChatManagerState):
    type: str = "RoundsState"
    replies: int = 0


class AllAtOnce(SpeakerPolicy):
    async def select(self, floor):
        if self.state.replies == 4:
            return StopMessage(content="enough", source="chair")
        if self.state.replies == 2 and floor.thread[-1].source != "chair":
            floor.restart()
            floor.say(TextMessage(content="again", source="chair"))
        return ["a", "b"]

    def observe(self, speaker, messages):
        self.state.replies += speaker is not None


async def test_a_new_kind_of_team_needs_only_a_policy():
    def build(during=None):
        return BaseGroupChat([Talker("a"), Talker("b", during)], AllAtOnce(Rounds()))

    team, fresh = build(failing(2)), build()
    with pytest.raises(AgentError):
        await team.run(task="go")
    await fresh.load_state(through_json(await team.save_state()))
    result = await fresh.run()
    assert (said(result), result.stop_reason) == (["a1", "b1"], "enough")
    assert thread(await fresh.save_state()) == ["again", "a1", "b1"]


async def test_misuse_is_refused():
    for names, text in (("", "At least one"), ("aa", "unique"), (["group_chat_manager"], "may not be named")):
        with pytest.raises(ValueError, match=text):
            RoundRobinGroupChat([Talker(name) for name in names])
    with pytest.raises(ValueError, match="empty"):
        await pair().run(task=[])
    with pytest.raises(ValueError, match="greater than 0"):
        await pair(max_turns=0).run(task="go")
    agent = Talker("a")
    async with RoundRobinGroupChat([agent]) as team:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        await team.run()
    assert agent.notices == ["close"]
