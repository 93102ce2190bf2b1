"""What a rerun reports, and how the past is edited."""

import json
from dataclasses import replace

import pytest

from greenroom.agents import AssistantAgent, OpenAIAgent, SocietyOfMindAgent, UserProxyAgent
from greenroom.agents.models import ModelUnavailableError
from greenroom.agents.tools import FunctionTool
from greenroom.state import (
    Approval,
    UnknownConversationError,
    current_context,
    open_store,
    wait_for,
    workflow,
)
from greenroom.teams import (
    AgentError,
    Conversation,
    CostCap,
    CostCapError,
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    replay,
    rerun,
)
from greenroom.teams.conditions import ExternalTermination, TextMentionTermination
from support.chat import Model, Talker, assistant, calls
from support.desk import Desk, RuleModel, clerk_rule, concierge, said
from support.hosted_server import HostedServer
from support.kinds import build, ledger


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "runs.db") as store:
        yield store


async def record(team, store, *tasks, answer="Thanks", **options):
    async with Conversation(team, store, "t", **options) as chat:
        for task in tasks or ["go"]:
            await chat.run(task=task)
            while chat.waiting:
                await chat.answer(chat.waiting[0].id, answer)
                await chat.resume()
    return await store.read("t")


def agent(name, rule=None, **options):
    """By default it repeats all that its model is shown."""
    model = RuleModel(rule or (lambda messages: "|".join(each.content[:5] for each in messages)))
    return AssistantAgent(name, model, system_message=None, **options)


def pair(*members, **options):
    return RoundRobinGroupChat(
        [agent(each) if isinstance(each, str) else each for each in members], **options
    )


def id_of(recording, text, nth=0):
    return [each.message["id"] for each in recording.transcript if each.message["content"] == text][nth]


async def test_models_are_live_from_a_turn_and_all_else_is_from_the_record(store):
    recording = await record(Desk().team(person=True), store, "Refund order 7", "And again")
    for from_turn, asked in enumerate([8, 5, 5, 4, 1, 1], 1):
        desk = Desk()
        result = await rerun(desk.team(person=True, system="Be kind."), store, "t", from_turn=from_turn)
        assert (result.same, result.turns, desk.log) == (True, 7 - from_turn, {"model": asked})
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (7 * asked, 3 * asked)
        assert [m.type for m in result.messages] == [each.message["type"] for each in recording.transcript]
        assert result.recording.turns == 6
        assert [pair.turn for pair in result.pairs] == [0, 1, 2, 3, 3, 4, 5, 6]
    with pytest.raises(UnknownConversationError, match="has 6 turns to rerun, and no turn 7"):
        await rerun(Desk().team(person=True), recording, from_turn=7)
    with pytest.raises(ValueError, match="from 1 up"):
        await rerun(Desk().team(person=True), recording, from_turn=0)


@pytest.mark.parametrize(
    ("last_calls", "cause", "before", "after"),
    [
        (
            [("refund", {"order": 7, "cents": 1})],
            "calls refund with other arguments: cents",
            "1250",
            '"cents": 1}',
        ),
        ([("look_up", {"order": 8})], "calls look_up in place of refund", "refund(", "look_up("),
    ],
)
async def test_a_changed_call_is_named_with_its_cause(store, monkeypatch, last_calls, cause, before, after):
    def rule(messages):
        return last_calls if len(messages) > 2 else clerk_rule(messages)

    await record(Desk().team(), store)
    monkeypatch.setattr("support.desk.clerk_rule", rule)
    result = await rerun(Desk().team(), store, "t")
    [change] = result.changes
    assert (change.turn, change.actor, change.cause) == (1, "clerk", f"clerk {cause}")
    assert before in change.before and after in change.after
    assert result.messages[-1].type == "ToolCallRequestEvent"


async def test_calls_that_are_no_longer_made_are_changes(store, monkeypatch):
    await record(Desk().team(), store)
    monkeypatch.setattr("support.desk.clerk_rule", lambda _: "No.")
    changes = (await rerun(Desk().team(), store, "t")).changes
    assert [change.cause for change in changes] == [
        f"clerk no longer calls {name}" for name in ("look_up", "refund", "email")
    ]


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ("a b END", []),
        ("x y END", []),
        ("a END", [(2, "goes on with a", "stops (Text 'END' mentioned)")]),
        ("a b c END", [(3, "stops (", "goes on with b")]),
        ("a " * 99, [(3, "stops (", "goes on with b")]),
    ],
)
async def test_a_changed_ending_is_a_change_and_wording_is_not(store, is_plain, replies, expected):
    def team(text):
        words = iter(text.split())
        members = [agent(name, lambda _: next(words)) for name in "ab"]
        return pair(*members, termination_condition=TextMentionTermination("END"))

    recording = await record(team("a b END"), store)
    result = await rerun(team(replies), recording.state_at() if is_plain else recording)
    assert len(result.changes) == len(expected)
    for change, (turn, before, after) in zip(result.changes, expected, strict=True):
        assert (change.kind, change.turn, change.after) == ("ending", turn, after)
        assert change.before.startswith(before)
    assert result.turns <= 8


async def test_another_conditions_stop_is_a_change(store):
    def team(word):
        stop = TextMentionTermination("YES") | TextMentionTermination("NO")
        return pair(agent("a", lambda _: word), termination_condition=stop)

    [change] = (await rerun(team("NO"), await record(team("YES"), store))).changes
    assert ("YES" in change.before, "NO" in change.after) == (True, True)


async def test_only_the_first_changed_speaker_is_a_change_and_a_newcomer_may_join(store):
    def team(order, names="ab"):
        choices = iter(order)
        model = RuleModel(lambda _: next(choices))
        return SelectorGroupChat(list(map(agent, names)), model, max_turns=4, allow_repeated_speaker=True)

    recording = await record(team("abab"), store)
    [change] = (await rerun(team("acba", "abc"), recording)).changes
    assert (change.kind, change.turn, change.before, change.after) == ("speaker", 2, "b", "c")
    assert (await rerun(team("ab", "abc"), recording, from_turn=3)).same


async def test_a_judge_compares_the_wording(store):
    def team(text):
        return pair(agent("a", lambda _: "Hello"), agent("b", lambda _: text), max_turns=2)

    async def judge(before, after):
        asked.append((before, after))
        return before.lower() == after.lower()

    recording, asked = await record(team("Yes"), store), []
    assert (await rerun(team("YES"), recording, judge=judge)).same
    [change] = (await rerun(team("No"), recording, judge=judge)).changes
    assert (change.kind, str(change)) == ("wording", "Turn 2, b: Yes -> No")
    assert asked == [("Yes", "YES"), ("Yes", "No")]
    with pytest.raises(TypeError, match="True if two texts agree"):
        await rerun(team("No"), recording, judge=lambda *_: "no")


async def test_a_stop_from_outside_and_a_reset_follow_the_record(store):
    stop = ExternalTermination()
    async with Conversation(team := pair("a", "b", termination_condition=stop), store, "t") as chat:
        for task in "one", "two":
            async for message in chat.run_stream(task=task):
                if getattr(message, "source", "") == "b":
                    stop.set()
            await team.reset()
    result = await rerun(pair("a", "b", termination_condition=ExternalTermination()), store, "t")
    assert result.same
    assert [each.content for each in result.messages] == [
        each.message["content"] for each in (await store.read("t")).transcript
    ]


async def test_a_team_that_now_fails_is_a_change_and_an_outage_is_an_error(store):
    def failing(error):
        def rule(_):
            raise error

        return pair(agent("a", rule), max_turns=1)

    recording = await record(pair("a", max_turns=1), store)
    [change] = (await rerun(failing(KeyError("x")), recording)).changes
    assert change.after.startswith("fails (KeyError")
    with pytest.raises(AgentError, match="ModelUnavailableError"):
        await rerun(failing(ModelUnavailableError("away")), recording)


async def test_plain_states_of_a_swarm_and_a_graph_rerun_the_same():
    def graph():
        builder = DiGraphBuilder()
        for name in "abcd":
            builder.add_node(agent(name))
        builder.add_edge("a", "b").add_edge("a", "c").add_edge("b", "d").add_edge("c", "d")
        return GraphFlow(builder.get_participants(), builder.build())

    def resumed():
        return pair("a", UserProxyAgent("ann", input_func=lambda _: typed.pop()), max_turns=2)

    typed = ["two", "one"]
    for make, tasks in (concierge, ["go"]), (graph, ["go"]), (resumed, ["go", None]):
        team = make()
        messages = [m for task in tasks for m in (await team.run(task=task)).messages]
        for from_turn in 1, 2:
            result = await rerun(make(), await team.save_state(), from_turn=from_turn)
            assert result.changes == []
            assert said(result.messages)[-1] == said(messages)[-1]


async def test_the_context_an_edited_approval_and_a_signal_come_from_the_record(store):
    @workflow
    async def refund(cents: int) -> str:
        paid.append(cents)
        return f"{cents} by {await wait_for('bank')}"

    def rule(messages):
        if len(messages) == 1:
            return [("refund", {"cents": 9})]
        return f"{current_context()['shop']}: {messages[-1].content[0].content}"

    def team():
        tool = FunctionTool(refund, "Pay.", needs_approval=True)
        return pair(agent("a", rule, tools=[tool], max_tool_iterations=2), max_turns=1)

    paid = []
    async with Conversation(team(), store, "t", owner="ann", context={"shop": "Teas"}) as chat:
        await chat.signal("bank", "card")
        await chat.run(task="go")
        await chat.answer(chat.waiting[0].id, Approval(True, arguments={"cents": 5}))
        last = (await chat.resume()).messages[-1].content
    result = await rerun(team(), store, "t")
    assert (result.same, result.messages[-1].content, paid) == (True, last, [5])
    assert last.startswith("Teas: 5 by card\nA person changed")
    await store.add(result.recording)
    assert await store.delete_owned("ann") == ["t", "t-rerun"]


async def test_a_cost_cap_is_shared_and_needs_prices(store):
    class Priced(RuleModel):
        async def create(self, messages, **options):
            result = await super().create(messages, **options)
            return result.model_copy(update={"usage": replace(result.usage, cost_usd=1.0)})

    model, cap = Priced(lambda _: "Yes"), CostCap(4)
    recording = await record(pair("a", max_turns=3), store)
    result = await rerun(pair(AssistantAgent("a", model), max_turns=3), recording, cap=cap)
    assert result.usage.cost_usd == 3
    with pytest.raises(CostCapError, match=r"cap of \$4 is reached"):
        await rerun(pair(AssistantAgent("a", model), max_turns=3), recording, cap=cap)
    assert model.log["model"] == 4
    with pytest.raises(CostCapError, match="no known price"):
        await rerun(pair("a", max_turns=3), recording, cap=CostCap(4))


async def test_a_model_whose_server_would_call_mcp_tools_is_not_called(store):
    def team():
        tools = [{"type": "mcp", "server_label": "bank", "server_url": "http://127.0.0.1:1"}]
        return pair(OpenAIAgent("a", "Pays.", client, "some-model", "Pay.", tools=tools), max_turns=1)

    recording = await record(pair("a", max_turns=1), store)
    with HostedServer() as server:
        async with server.client() as client:
            server.replies.append("Paid.")
            assert (await rerun(team(), recording)).changes[0].cause == "a makes a new call of mcp"
            assert len(server.replies) == 1


# Edits


def trio_with_a_person(typed="yes"):
    inner = pair("b", name="inner", max_turns=1)
    return pair(UserProxyAgent("ann", input_func=lambda _: typed), "a", inner, Talker("c"), max_turns=9)


@pytest.mark.parametrize("nth", [0, 1, 2])
async def test_a_fork_edits_one_of_several_equal_messages_in_every_actor(store, nth):
    def texts(state):
        """What each model context and custom state holds of Ann's words."""
        found = []

        def visit(node):
            if node.get("type") == "UserMessage" and node["source"] == "ann":
                found.append(node["content"])
            found.extend(each for each in node.get("heard", ()) if each in ("yes", "NO"))
            return node

        json.loads(json.dumps(state), object_hook=visit)
        return found

    recording = await record(trio_with_a_person(), store)
    await store.fork("t", to="fork", edit={id_of(recording, "yes", nth): "NO"})
    fork, words = await store.read("fork"), ["NO" if n == nth else "yes" for n in range(3)]
    assert [s.message["content"] for s in fork.transcript if s.message["type"] == "TextMessage"][
        1::4
    ] == words
    assert texts(fork.state_at()) == words[:2] * 3  # the third is still in their buffers
    assert texts((await store.read("t")).state_at()) == ["yes"] * 6
    async with Conversation(trio_with_a_person("later"), store, "fork") as chat:
        heard = (await chat.run()).messages[0].content.split("|")
    assert [word for word in heard if word in ("yes", "NO")] == words
    assert (await replay(trio_with_a_person(), store, "fork")).turns == 18


async def test_a_rerun_edits_a_task_an_answer_or_an_earlier_reply(store):
    def team():
        return pair(agent("a", lambda _: "hello"), UserProxyAgent("ann"), "b", max_turns=3)

    recording = await record(team(), store, answer="yes")
    task, reply, answer = (id_of(recording, text) for text in ("go", "hello", "yes"))
    for source in recording, recording.state_at():
        for from_turn, edit, last in [
            (1, {task: "stop", answer: "no"}, "stop|hello|no"),
            (2, {task: "stop", reply: "bye"}, "stop|bye|yes"),
            (3, {answer: "no"}, "go|hello|no"),
        ]:
            result = await rerun(team(), source, from_turn=from_turn, edit=edit)
            assert result.messages[-1].content == last
            assert [m.content for m in result.messages if m.type == "TextMessage"][:3] == last.split("|")
    assert (await rerun(team(), recording)).messages[-1].content == "go|hello|yes"
    with pytest.raises(ValueError, match="afresh"):
        await rerun(team(), recording, edit={reply: "bye"})
    with pytest.raises(UnknownConversationError, match="no message 'nope'"):
        await rerun(team(), recording, edit={"nope": "bye"})


async def test_a_bad_edit_makes_no_fork(store):
    recording = await record(Desk().team(), store)
    task, request, *_, last = (shown.message["id"] for shown in recording.transcript)
    for edit, error in ({request: "x"}, ValueError), ({task: 5}, TypeError), ({last: "x"}, LookupError):
        with pytest.raises(error):
            await store.fork("t", 1, to="fork", edit=edit)
    assert len(await store.conversations()) == 1


@pytest.mark.parametrize(("seed", "tasks"), [(2, 1), (3, 1), (4, 2), (5, 2)])
async def test_a_plain_state_of_magentic_one_reruns_the_same_however_it_planned_and_ended(seed, tasks):
    team = build("magentic", seed)
    for number in range(tasks):
        await team.run(task=f"go{number}")
    assert (await rerun(build("magentic", seed), await team.save_state())).changes == []


async def test_a_plain_state_that_was_planned_again_is_rerun_from_its_last_plan():
    def team(*replies):
        return MagenticOneGroupChat([Talker("a"), Talker("b")], Model(*replies), max_stalls=1, max_turns=2)

    first = "Facts.", "Plan.", ledger("a"), ledger("a", stuck=True), "New facts.", "New plan."
    await (original := team(*first, ledger("b"), "Answer.")).run(task="Go")
    state = await original.save_state()
    assert (await rerun(team(ledger("b"), "Answer."), state)).same
    assert [each.kind for each in (await rerun(team(ledger("a"), "Answer."), state)).changes] == ["speaker"]


async def test_a_societys_saved_reply_stands_in_for_calls_that_a_plain_state_lacks():
    paid = []

    def pay(cents: int) -> str:
        paid.append(cents)
        return "Paid"

    def team(cents):
        payer = assistant("payer", *[calls(("pay", {"cents": 1}))] * 2, tools=[pay])
        mind = SocietyOfMindAgent("mind", RoundRobinGroupChat([payer], max_turns=1), Model("One", "Two"))
        clerk = assistant("clerk", "Hi", calls(("pay", {"cents": cents})), tools=[pay])
        return RoundRobinGroupChat([mind, clerk], max_turns=4)

    await (original := team(2)).run(task="Go")
    result = await rerun(team(2), state := await original.save_state())
    assert result.changes == []
    assert (result.unchecked, result.turns, result.messages[-1].to_text()) == (["mind"], 4, "Paid")
    assert [(each.turn, each.actor) for each in (await rerun(team(3), state)).changes] == [(4, "clerk")]
    assert paid == [1, 1, 2]
