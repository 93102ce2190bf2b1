"""Replay, from a journal and from a plain saved state."""

import json

import anyio
import pytest

from greenroom.agents import (
    AssistantAgent,
    CodeExecutorAgent,
    MessageFilterAgent,
    MessageFilterConfig,
    PerSourceFilter,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.executors import LocalCommandLineCodeExecutor
from greenroom.agents.models import AssistantMessage, UserMessage
from greenroom.agents.tools import AgentTool
from greenroom.state import DivergenceError, ReplayError, TeamParts, UnknownConversationError
from greenroom.teams import (
    Conversation,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    replay,
    rerun,
)
from greenroom.teams.conditions import ExternalTermination
from support.chat import Model
from support.desk import Custom, Desk, RuleModel, said
from support.kinds import ledger

TASK = "Refund order 7"


async def record(store, id="t"):
    """Two runs of three turns each, with a person in the middle."""
    async with Conversation(Desk().team(person=True), store, id) as chat:
        for task in (TASK, "And again"):
            await chat.run(task=task)
            await chat.answer(chat.waiting[0].id, f"Thanks for {task!r}")
            await chat.run()
    return await store.read(id)


def agent(name, rule=lambda messages: f"heard {len(messages)}"):
    return AssistantAgent(name, RuleModel(rule), model_context=BufferedChatCompletionContext(3))


def pair(*names, **options):
    return RoundRobinGroupChat([agent(name) for name in names], **options)


async def test_replay_calls_nothing_writes_nothing_and_ends_in_the_recorded_state(store):
    recording, desk = await record(store), Desk()
    team = desk.team(person=True)
    result = await replay(team, store, "t")
    assert not desk.log
    assert [message.dump() for message in result.messages] == [
        shown.message for shown in recording.transcript
    ]
    assert await team.save_state() == recording.state_at()
    assert (await store.read("t")).export() == recording.export()


async def test_until_leaves_the_team_at_any_turn_ready_to_go_on(store):
    recording = await record(store)
    for turn in range(recording.turns + 1):
        team = Desk().team(person=True)
        await replay(team, store, "t", until=turn)
        assert await team.save_state() == await store.state_at("t", turn=turn)
    desk = Desk()
    team = desk.team(person=True)
    await replay(team, recording, until=2)
    assert said((await team.run()).messages) == [("auditor", "All in order. CLOSED")]
    assert desk.log == {"model": 1}
    with pytest.raises(UnknownConversationError, match="turns 0 to 6"):
        await replay(team, recording, until=7)


async def test_one_changed_word_in_a_system_message_is_caught(store):
    await record(store)
    with pytest.raises(DivergenceError) as caught:
        await replay(Desk().team(person=True, system="You handle returns."), store, "t")
    assert (caught.value.turn, caught.value.actor) == (1, "clerk")
    assert "messages[0].content" in str(caught.value)
    assert "-You handle refunds.\n+You handle returns." in str(caught.value)


async def test_a_changed_tool_schema_is_caught(store):
    await record(store)
    with pytest.raises(DivergenceError, match=r"tools\[1\].name"):
        await replay(Desk().team(person=True, name="pay_back"), store, "t")


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda: pair("b", "a", max_turns=4), "Turn 1, b: the speaker differs: in the record it is a"),
        (lambda: pair("a", "b", max_turns=2), "Turn 2, the team: the run stops"),
        (lambda: pair("a", "b", max_turns=5), "Turn 4, the team: the run goes on"),
    ],
)
async def test_a_changed_speaker_or_end_is_caught(store, changed, complaint):
    async with Conversation(pair("a", "b", max_turns=4), store, "t") as chat:
        await chat.run(task="go")
    with pytest.raises(DivergenceError, match=complaint):
        await replay(changed(), store, "t")


async def test_a_stop_from_outside_and_a_reopened_window_replay(store):
    for _ in range(2):
        stop = ExternalTermination()
        async with Conversation(pair("a", "b", termination_condition=stop), store, "t") as chat:
            turns = chat.turns
            async for _ in chat.run_stream(task="go"):
                if chat.turns == turns + 5:
                    stop.set()
    team = RoundRobinGroupChat(
        [agent("a", None), agent("b", None)], termination_condition=ExternalTermination()
    )
    assert (await replay(team, store, "t")).stop_reason == "External termination requested"
    assert await team.save_state() == await store.state_at("t")


async def test_an_exported_file_replays_with_no_store(store, tmp_path):
    path = tmp_path / "ticket.journal"
    path.write_bytes((await record(store)).export())
    assert (await replay(Desk().team(person=True), path)).stop_reason == "Text 'CLOSED' mentioned"


async def saved_desk(keys="id"):
    team, messages = Desk().team(), []
    for task in (TASK, "And again"):
        messages += (await team.run(task=task)).messages
    return json.loads(json.dumps(await team.save_state(keys=keys))), messages


@pytest.mark.parametrize("keys", ["id", "name"])
async def test_a_plain_state_replays_with_no_call(keys):
    (state, messages), desk = await saved_desk(keys), Desk()
    team = desk.team()
    assert (await replay(team, state)).messages == messages
    assert await team.save_state(keys=keys) == state
    assert not desk.log


async def test_a_plain_state_replays_to_a_turn_and_goes_on_live():
    (state, _), desk = await saved_desk(), Desk()
    team = desk.team()
    assert (await replay(team, state, until=3)).messages[-1].source == "clerk"
    assert said((await team.run()).messages) == [("auditor", "All in order. CLOSED")]
    assert desk.log == {"model": 1}
    with pytest.raises(ReplayError, match="turns 0 to 4"):
        await replay(desk.team(), state, until=5)


async def test_a_plain_state_supplies_a_selectors_choices_and_a_persons_words():
    def team(choices, typed):
        members = [UserProxyAgent("user", input_func=lambda _: typed.pop(0)), agent("a"), agent("b")]
        return SelectorGroupChat(members, RuleModel(lambda _: choices.pop(0)), max_turns=2)

    original = team(["b", "user", "a", "user"], ["yes", "no"])
    messages = [m for task in ("one", "two") for m in (await original.run(task=task)).messages]
    replayed = await replay(team([], []), await original.save_state())
    assert said(replayed.messages) == said(messages)


async def test_a_plain_state_checks_speakers_and_contexts():
    team = pair("a", "b", max_turns=2)
    await team.run(task="go")
    state = await team.save_state(keys="name")
    with pytest.raises(DivergenceError, match="Turn 1, b: the speaker differs"):
        await replay(pair("b", "a", max_turns=2), state)
    state["agent_states"]["b"]["agent_state"]["llm_context"]["messages"][0]["content"] = "stop"
    with pytest.raises(DivergenceError, match=r"(?s)Turn 2, b: the context.*-stop\n\+go"):
        await replay(pair("a", "b", max_turns=2), state)


async def test_a_plain_state_may_begin_with_no_task():
    team = pair("a", "b", max_turns=3)
    messages = (await team.run()).messages
    assert (await replay(pair("a", "b", max_turns=3), await team.save_state())).messages == messages


async def test_a_contexts_initial_messages_are_not_taken_for_replies():
    def team():
        example = [UserMessage(content="2 + 2", source="user"), AssistantMessage(content="4", source="a")]
        context = BufferedChatCompletionContext(9, initial_messages=example)
        member = AssistantAgent("a", RuleModel(lambda _: "6"), model_context=context)
        return RoundRobinGroupChat([member], max_turns=1)

    original = team()
    messages = (await original.run(task="3 + 3")).messages
    assert (await replay(team(), await original.save_state())).messages == messages


async def test_a_plain_state_replays_an_agent_wrapped_under_another_name():
    def team():
        only_user = MessageFilterConfig(per_source=[PerSourceFilter(source="user")])
        wrapped = MessageFilterAgent("outer", agent("inner", lambda _: "Yes"), only_user)
        return RoundRobinGroupChat([wrapped], max_turns=2)

    original = team()
    messages = (await original.run(task="go")).messages
    assert (await replay(team(), await original.save_state())).messages == messages


async def test_a_team_that_has_run_replays_its_own_state():
    team = pair("a", "b", max_turns=3)
    messages = (await team.run(task="go")).messages
    assert (await replay(team, await team.save_state())).messages == messages


@pytest.mark.parametrize("code", [0, 3])
async def test_a_plain_state_supplies_the_output_of_code(tmp_path, code):
    def team():
        script = f"```sh\necho ran | tee -a log; exit {code}\n```"
        runner = CodeExecutorAgent("runner", LocalCommandLineCodeExecutor(work_dir=tmp_path))
        return RoundRobinGroupChat([agent("coder", lambda _: script), runner], max_turns=3)

    original = team()
    messages = (await original.run(task="go")).messages
    assert (await replay(team(), await original.save_state())).messages == messages
    assert (tmp_path / "log").read_text() == "ran\n"


async def test_saved_messages_stand_in_for_calls_that_a_plain_state_lacks():
    def team():
        helper = AgentTool(AssistantAgent("helper", RuleModel(lambda _: "42")))
        boss = AssistantAgent("boss", RuleModel(lambda _: [("helper", {"task": "sum"})]), tools=[helper])
        return RoundRobinGroupChat([boss], max_turns=1)

    original = team()
    messages, state = (await original.run(task="go")).messages, await original.save_state()
    result = await replay(replayed := team(), state)
    assert (result.messages, result.unchecked) == (messages, ["boss"])
    assert await replayed.save_state() == state
    with pytest.raises(ReplayError, match="does not hold the calls of boss"):
        await replay(team(), state, until=1)


def with_a_society(model):
    return RoundRobinGroupChat(
        [SocietyOfMindAgent("b", pair("c", max_turns=1), model), agent("a")], max_turns=3
    )


def with_a_custom_agent(model):
    custom = Custom(lambda _: model.create([UserMessage(content="Hi", source="user")]))
    return RoundRobinGroupChat([agent("a"), custom], max_turns=4)


def with_an_orchestrator(model):
    return MagenticOneGroupChat([agent("a"), agent("b")], model)


@pytest.mark.parametrize(
    ("make", "unchecked"),
    [
        (with_a_society, "b"),
        (with_a_custom_agent, "custom"),
        (with_an_orchestrator, "MagenticOneOrchestrator"),
    ],
)
async def test_a_state_with_a_stand_in_replays_and_reruns_and_any_changed_speaker_fails(make, unchecked):
    replies = "Facts.", "Plan.", ledger("b"), ledger("a"), ledger(None, done=True), "Answer."
    original = make(Model(*replies))
    await original.run(task="go")
    state = await original.save_state(keys="name")
    assert (await replay(make(Model()), state)).unchecked == [unchecked]
    assert (await rerun(make(Model(*replies)), state)).changes == []
    thread = TeamParts.split(state).manager["message_thread"]
    names = {message["source"] for message in thread}
    for message in thread:
        source = message["source"]
        for message["source"] in names - {source}:
            with pytest.raises(DivergenceError):
                await replay(make(Model()), state)
        message["source"] = source


async def test_another_model_or_setting_is_reported_and_does_not_fail(store):
    def team(name, **settings):
        model = RuleModel(lambda _: "Yes")
        model.describe_model = lambda: {"model": name, "settings": settings}
        return RoundRobinGroupChat([AssistantAgent("a", model)], max_turns=3)

    async with Conversation(team("small", temperature=0, seed=1), store, "t") as chat:
        await chat.run(task="go")
    assert (await replay(team("small", temperature=0, seed=1), store, "t")).model_changes == []
    result = await replay(team("large", temperature=1, seed=1), store, "t")
    assert result.turns == 3
    assert list(map(str, result.model_changes)) == [
        "Turn 1, a: model='small', temperature=0 -> model='large', temperature=1"
    ]


async def test_a_stop_that_ended_a_wait_for_a_chosen_person_replays(store):
    def team(choices, typed):
        stop = ExternalTermination()

        async def type_in(prompt, token):
            if not (text := typed.pop(0)):
                stop.set()
                await anyio.sleep_forever()
            return text

        members = [UserProxyAgent("ann", input_func=type_in), agent("a")]
        model = RuleModel(lambda _: choices.pop(0))
        return SelectorGroupChat(members, model, termination_condition=stop, max_turns=1)

    async with Conversation(team(["ann"], ["", "hello"]), store, "t") as chat:
        assert (await chat.run(task="go")).stop_reason == "External termination requested"
        await chat.run()
    assert said((await replay(team([], []), store, "t")).messages)[-1] == ("ann", "hello")


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [("source", "clark", "clark: the thread has this speaker"), ("content", [], r"differs at content\[0\]")],
)
async def test_an_edited_event_in_a_plain_state_is_named(field, value, complaint):
    state, _ = await saved_desk("name")
    state["agent_states"]["RoundRobinGroupChatManager"]["message_thread"][1][field] = value
    with pytest.raises(DivergenceError, match=complaint):
        await replay(Desk().team(), state)
