"""An edit of the past decides the branch and the ending, in a fork and in a rerun."""

import pytest

from greenroom.agents import MessageFilterAgent, MessageFilterConfig, PerSourceFilter
from greenroom.agents.messages import MultiModalMessage, TextMessage
from greenroom.agents.models import Image, UserMessage
from greenroom.agents.tools import AgentTool
from greenroom.runtime import LocalRuntime
from greenroom.state import UnknownConversationError, open_store, step
from greenroom.teams import (
    Conversation,
    DiGraphBuilder,
    GraphFlow,
    ImpossibleEditError,
    RoundRobinGroupChat,
    SelectorGroupChat,
    TeamHost,
    check,
    replay,
    rerun,
)
from greenroom.teams.conditions import FunctionalTermination, MaxMessageTermination, TextMentionTermination
from support.chat import Model, assistant, calls, part

ENDED = "Text 'APPROVE' mentioned"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


def agents(*names, critic=("APPROVE",)):
    return [assistant(name, *(critic if name == "critic" else [f"{name} speaks"] * 5)) for name in names]


def graph(**replies):
    """The critic's word leads to publish or to revise."""
    members = agents("writer", "critic", "publish", "revise", **replies)
    builder = DiGraphBuilder()
    for member in members:
        builder.add_node(member)
    builder.add_edge("writer", "critic")
    builder.add_edge("critic", "publish", condition="APPROVE").add_edge(
        "critic", "revise", condition="REJECT"
    )
    return GraphFlow(members, builder.build())


def pair(condition=None, **replies):
    condition = condition or TextMentionTermination("APPROVE") | MaxMessageTermination(7)
    return RoundRobinGroupChat(agents("writer", "critic", **replies), termination_condition=condition)


def selector(**replies):
    def choose(thread):
        return {"user": "writer", "writer": "critic"}.get(thread[-1].source) or (
            "publish" if "APPROVE" in thread[-1].content else "revise"
        )

    members = agents("writer", "critic", "publish", "revise", **replies)
    return SelectorGroupChat(members, Model(), selector_func=choose, max_turns=3)


async def record(store, team, *tasks):
    """The ids of the messages of a conversation `t`."""
    async with Conversation(team, store, "t", label="desk") as chat:
        for task in tasks or ["Write"]:
            await chat.run(task=task)
    return [shown.message["id"] for shown in (await store.read("t")).transcript]


async def carry_on(store, team, id="f"):
    async with Conversation(team, store, id) as chat:
        result = await chat.run()
    return sources(result), result.stop_reason


def sources(result):
    return [message.source for message in result.messages]


@pytest.fixture(params=["journal", "state"])
def source(request, store):
    async def read():
        recording = await store.read("t")
        return recording if request.param == "journal" else recording.state_at()

    return read


@pytest.mark.parametrize("make", [graph, selector])
async def test_a_fork_takes_the_branch_that_the_new_text_leads_to(store, make):
    ids = await record(store, make())
    await store.fork("t", 2, to="f", edit={ids[2]: "REJECT"})
    assert (await carry_on(store, make()))[0] == ["revise"]
    assert sources(await replay(make(), store, "f"))[-1] == "revise"


@pytest.mark.parametrize("make", [graph, selector])
@pytest.mark.parametrize("from_turn", [3, 4])
async def test_a_rerun_takes_the_branch_that_the_new_text_leads_to(store, source, make, from_turn):
    ids = await record(store, make())
    result = await rerun(make(), await source(), from_turn=from_turn, edit={ids[2]: "REJECT"})
    assert sources(result) == ["user", "writer", "critic", "revise"]
    assert [str(change) for change in result.changes] == ["Turn 3, revise: publish -> revise"]


async def test_a_graph_ends_where_the_new_text_matches_no_edge(store):
    ids = await record(store, graph())
    await store.fork("t", 2, to="f", edit={ids[2]: "Hmm"})
    assert await carry_on(store, graph()) == ([], "Digraph execution is complete")


async def test_each_of_several_speakers_has_its_own_edges(store):
    def team():
        members = agents("critic", "other", "publish", "revise")
        builder = DiGraphBuilder()
        for member in members:
            builder.add_node(member)
        builder.add_edge("critic", "publish", condition="APPROVE").add_edge(
            "other", "revise", condition="REJECT"
        )
        return GraphFlow(members, builder.build())

    await record(store, team())
    ids = {shown.message["source"]: shown.message["id"] for shown in (await store.read("t")).transcript}
    await store.fork("t", 1, to="f", edit={ids["other"]: "REJECT"})
    assert sorted((await carry_on(store, team()))[0]) == ["publish", "revise"]


@pytest.mark.parametrize(("turn", "place"), [(2, 2), (0, 0)])
async def test_a_fork_ends_where_the_new_text_meets_the_condition(store, turn, place):
    ids = await record(store, pair(critic=["Again", "APPROVE"]))
    await store.fork("t", turn, to="f", edit={ids[place]: "APPROVE"})
    assert await carry_on(store, pair()) == ([], ENDED)
    assert ((fork := await store.read("f")).status, fork.reason, fork.ending) == ("idle", ENDED, "condition")
    assert (await replay(pair(), fork)).turns == turn


async def test_a_host_ends_such_a_fork_too(store):
    ids = await record(store, pair(critic=["Again", "APPROVE"]))
    await store.fork("t", 2, to="f", edit={ids[2]: "APPROVE"})
    async with LocalRuntime(store=store) as runtime:
        host = await TeamHost.register(runtime, {"desk": pair})
        await host.carry_on("f")
        ticket = await host.wait("f")
    assert (ticket.status, ticket.reason, ticket.turns) == ("idle", ENDED, 2)


async def test_a_run_that_no_longer_ends_goes_on_with_its_count(store):
    ids = await record(store, pair())
    await store.fork("t", to="f", edit={ids[2]: "Again"})
    async with Conversation(pair(), store, "f"):
        assert (await store.read("f")).reason is None
    await store.fork("f", to="back", edit={ids[2]: "APPROVE"})
    spoke, reason = await carry_on(store, pair(critic=["Again"] * 5))
    assert (spoke, reason[-8:]) == (["writer", "critic"] * 2, "count: 7")
    assert await carry_on(store, pair(), "back") == ([], ENDED)


async def test_half_of_a_joint_condition_follows_the_new_text(store):
    def team():
        return pair(
            TextMentionTermination("APPROVE") & MaxMessageTermination(5), critic=["Again", "Again", "APPROVE"]
        )

    ids = await record(store, team())
    await store.fork("t", 3, to="f", edit={ids[2]: "APPROVE"})
    assert (await carry_on(store, team()))[0] == ["critic"]


@pytest.mark.parametrize("from_turn", [3, 4])
async def test_a_rerun_ends_where_the_new_text_meets_the_condition(store, source, from_turn):
    ids = await record(store, pair(critic=["Again", "APPROVE"]))
    result = await rerun(pair(), await source(), from_turn=from_turn, edit={ids[2]: "APPROVE"})
    assert sources(result) == ["user", "writer", "critic"]
    assert [(change.kind, change.after) for change in result.changes] == [("ending", f"stops ({ENDED})")]


@pytest.mark.parametrize("tasks", [["Write"], ["Write", "More"]])
async def test_a_rerun_goes_on_where_the_old_text_had_ended_the_run(store, source, tasks):
    ids = await record(store, pair(critic=["APPROVE"] * 2), *tasks)
    result = await rerun(pair(critic=["APPROVE"] * 2), await source(), from_turn=3, edit={ids[2]: "Again"})
    run = ["user", "writer", "critic"]
    assert sources(result) == [*run, "writer", "critic", *run * (len(tasks) - 1)]
    assert [(change.kind, change.after) for change in result.changes] == [("ending", "goes on with writer")]


async def test_an_edit_that_decides_nothing_changes_nothing_else(store):
    ids = await record(store, graph())
    await store.fork("t", 3, to="f", edit={ids[1]: "Another draft"})
    before = await store.state_at("f")
    async with Conversation(graph(), store, "f"):
        assert await store.state_at("f") == before
    with pytest.raises(UnknownConversationError, match="no turn 4"):
        await rerun(graph(), store, "t", from_turn=4, edit={ids[1]: "Another draft"})


@pytest.mark.parametrize(
    ("make", "text", "problem"),
    [
        (graph, "REJECT", "publish would not take turn 3"),
        (selector, "REJECT", "publish would not take turn 3"),
        (lambda: pair(critic=["Again", "APPROVE"]), "APPROVE", "the run would end after turn 2"),
    ],
)
async def test_a_fork_whose_later_turns_could_not_follow_is_refused(store, make, text, problem):
    ids = await record(store, make())
    await store.fork("t", 3, to="f", edit={ids[2]: text})
    assert problem in await check(make(), await store.read("f"))
    with pytest.raises(ImpossibleEditError, match=f"{problem}.* Fork at turn 2"):
        await carry_on(store, make())


async def test_deciding_again_makes_no_call(store):
    done, judge = [], Model(*["No"] * 9)

    async def is_over(messages):
        await step("note", done.append, 1)
        await judge.create([UserMessage(content="Done?", source="user")])
        return len(done) == 4

    ids = await record(store, pair(FunctionalTermination(is_over), critic=["Again"]))
    await store.fork("t", 2, to="f", edit={ids[2]: "Fine"})
    async with Conversation(pair(FunctionalTermination(is_over)), store, "f"):
        assert (len(done), len(judge.prompts)) == (4, 4)


async def test_an_edit_of_a_task_with_an_image_keeps_the_image_and_is_judged(store):
    task = MultiModalMessage(source="user", content=[Image.from_base64(PIXEL), "Describe", "this"])
    ids = await record(store, pair(), task)
    result = await rerun(pair(), store, "t", edit={ids[0]: "Paint"})
    assert result.pairs[0].after[0]["content"] == [{"data": PIXEL}, "Paint"]
    await store.fork("t", 1, to="g", edit={ids[0]: "Paint"})
    fork = await store.read("g")
    assert fork.transcript[0].message["content"] == [{"data": PIXEL}, "Paint"]
    assert "Describe" not in str(fork.state_at())
    await store.fork("t", 0, to="f", edit={ids[0]: "APPROVE"})
    assert await carry_on(store, pair()) == ([], ENDED)


async def test_an_edit_tells_a_task_from_the_copy_that_a_model_passed_to_an_agent(store):
    def team(*replies):
        expert = assistant("expert", "Glue it")
        return RoundRobinGroupChat([assistant("clerk", *replies, tools=[AgentTool(expert)])], max_turns=1)

    async with Conversation(team(calls(("expert", {"task": "A teapot"}))), store, "c") as chat:
        task = (await chat.run(task="A teapot")).messages[0]
    await store.fork("c", 1, to="fork", edit={task.id: "A kettle"})
    clerk = part(await store.state_at("fork"), "clerk")["agent_state"]
    assert clerk["llm_context"]["messages"][0]["content"] == "A kettle"
    assert "A teapot" in str(clerk["workbenches"]) and "A kettle" not in str(clerk["workbenches"])


@pytest.mark.parametrize("edited", range(4))
@pytest.mark.parametrize("position", ["first", "last"])
async def test_an_edit_of_equal_texts_changes_only_the_one_that_a_filter_let_through(store, position, edited):
    def team(inner):
        rule = PerSourceFilter(source="user", position=position, count=1)
        picky = MessageFilterAgent("picky", inner, MessageFilterConfig(per_source=[rule]))
        return RoundRobinGroupChat([picky], max_turns=1)

    said = [TextMessage(content="Go", source="user") for _ in range(4)]
    for task in said[:2], said[2:]:
        async with Conversation(team(assistant("inner", "Done")), store, "c") as chat:
            await chat.run(task=task)
    await store.fork("c", to="fork", edit={said[edited].id: "Stop"})
    async with Conversation(team(inner := assistant("inner")), store, "fork"):
        heard = [each.content for each in await inner.model_context.get_messages()][::2]
    assert heard == ["Stop" if at == edited else "Go" for at in range(position == "last", 4, 2)]
