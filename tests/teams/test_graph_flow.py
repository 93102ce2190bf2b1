import anyio
import pytest

from greenroom.agents import UserProxyAgent
from greenroom.state import StateError, open_store
from greenroom.teams import (
    AgentError,
    Conversation,
    DiGraph,
    DiGraphEdge,
    DiGraphNode,
    GraphFlow,
    RoundRobinGroupChat,
    replay,
)
from greenroom.teams.conditions import MaxMessageTermination
from support.chat import Gate, Talker, assistant, failing, part, said, through_json
from support.kinds import flow

DIAMOND = ["ab", "ac", "bd", "cd"]
UNEVEN = ["ab", "ac", "be"]


def talkers(edges):
    return [Talker(name) for name in sorted({name for edge in edges for name in edge[:2]})]


def order(result):
    return "".join(m.source for m in result.messages if m.source != "user" and m.type == "TextMessage")


@pytest.mark.parametrize(
    ("edges", "options", "turns"),
    [
        (DIAMOND, {}, "a bc d"),
        (["ac", "bc"], {}, "ab c"),
        ([*UNEVEN, "cd", "ed"], {}, "a bc e d"),
        ([*UNEVEN, "cd", "ed"], {"eager": "d"}, "a bc ed d"),
        (["ab", "ac", ("b", "d", None, "g", "any"), ("c", "d", None, "g", "any")], {}, "a bc d"),
        (["ab", "ac", ("b", "d", None, "x"), ("c", "d", None, "y")], {}, "a bc d d"),
        ([("a", "b", "a1"), ("a", "c", "other")], {}, "a b"),
        ([("a", "b", lambda m: False), ("a", "c", lambda m: m.source == "a")], {}, "a c"),
        ([("a", "b", "a1"), ("a", "c", "other"), "bd", "cd"], {}, "a b"),
        (["ab", ("b", "a", "b2"), ("b", "c", "b3")], {"entry": "a"}, "a b a b c"),
        (["ab", "bc", ("c", "b", "c3", "again"), ("c", "d", "c4")], {}, "a b c b c d"),
    ],
)
async def test_who_speaks_in_each_turn_even_if_each_is_taken_by_a_fresh_team(edges, options, turns):
    state, taken, reason = None, [], ""
    while reason != "Digraph execution is complete":
        team = flow(talkers(edges), edges, max_turns=1, **options)
        if state:
            await team.load_state(state)
        result = await team.run(task=None if state else "go")
        state, reason = through_json(await team.save_state()), result.stop_reason
        taken.append(order(result))
    assert taken == turns.split()
    assert order(await team.run()) == taken[0]


async def test_branches_run_at_once_and_keep_their_order():
    gate = Gate()

    async def release():
        await gate.reached.wait()
        gate.open()

    members = [Talker("a"), Talker("b", gate), Talker("c", release), Talker("d")]
    team = flow(members, DIAMOND, termination_condition=MaxMessageTermination(4))
    assert said(await team.run(task="go")) == ["go", "a1", "b2", "c2"]
    await team.run()
    assert members[3].heard == ["go", "a1", "b2", "c2"]


async def test_a_failing_branch_undoes_its_whole_turn():
    members = [Talker("a"), Talker("b"), Talker("c", failing(1)), Talker("d")]
    team = flow(members, DIAMOND)
    with pytest.raises(AgentError, match="boom"):
        await team.run(task="go")
    assert said(await team.run()) == ["b2", "c2", "d4"]


async def test_a_team_is_a_node():
    inner = RoundRobinGroupChat([Talker("x", anyio.lowlevel.checkpoint), Talker("y")], name="a", max_turns=2)
    team = flow([inner, Talker("b"), Talker("c")], [("a", "b", "x"), ("a", "c", "y")])
    assert order(await team.run(task="go")) == "xyc"


async def test_people_on_parallel_branches_are_asked_together_and_nothing_is_paid_twice():
    def team(*replies):
        members = [
            assistant("a", *replies),
            assistant("b", *replies),
            *map(UserProxyAgent, "cd"),
            Talker("e"),
        ]
        return flow(members, ["ab", "ac", "ad", "be", "ce", "de"])

    async with open_store(":memory:") as store:
        async with Conversation(team("draft"), store, "c") as chat:
            await chat.run(task="go")
        async with Conversation(team(), store, "c") as chat:
            for ask in chat.waiting:
                await chat.answer(ask.id, f"{ask.actor} agrees")
            assert said(await chat.run()) == ["draft", "c agrees", "d agrees", "e5"]
        for source in (await store.read("c"), await store.state_at("c", turn=3)):
            assert said(await replay(team(), source))[2:] == ["draft", "c agrees", "d agrees", "e5"]


@pytest.mark.parametrize(
    ("edges", "problem"),
    [
        ([], "no nodes"),
        (["ab", "bc", "cb", "cd"], "without exit condition: b -> c -> b"),
        (["ab", ("b", "a", "x"), ("b", "c", "y")], "start node"),
        (["ab", ("b", "b", "x")], "leaf node"),
        (["ab", ("a", "c", "x")], "mix of conditional"),
        ([("a", "c", None, "g", "any"), ("b", "c", None, "g")], "Conflicting"),
    ],
)
def test_a_bad_graph_is_refused(edges, problem):
    with pytest.raises(ValueError, match=problem):
        flow(talkers(edges), edges)


async def test_a_graph_must_fit_its_team_and_its_state():
    graph = DiGraph(nodes={"a": DiGraphNode(name="a", edges=[DiGraphEdge(target="b")])})
    with pytest.raises(ValueError, match=r"does not have: \['b'\]"):
        GraphFlow([Talker("a")], graph)
    graph.nodes["b"] = DiGraphNode(name="b")
    with pytest.raises(ValueError, match=r"not participants: \['b'\]"):
        GraphFlow([Talker("a")], graph)
    with pytest.raises(ValueError, match="Target node 'b'"):
        flow([Talker("a")], ["ab"])
    loop = ["ab", ("b", "a", "x"), ("b", "c", "y")]
    team = flow(talkers(loop), loop, entry="a")
    with pytest.raises(ValueError, match="termination condition or max_turns"):
        await team.run(task="go")
    state = await team.save_state()
    part(state, "group_chat_manager")["ready"] = ["z"]
    with pytest.raises(StateError, match="ready: the graph has no node 'z'"):
        await team.load_state(state)


def test_an_async_condition_is_refused_since_it_would_always_hold():
    async def never(message):
        return False

    with pytest.raises(ValueError, match="cannot be async"):
        flow(talkers(["ab"]), [("a", "b", never)])


def test_a_dumped_edge_never_loads_without_its_condition():
    by_text, by_function = (DiGraphEdge(target="b", condition=each) for each in ("yes", bool))
    assert DiGraphEdge.model_validate_json(by_text.model_dump_json()) == by_text
    with pytest.raises(ValueError, match="a function can't be dumped"):
        DiGraphEdge.model_validate_json(by_function.model_dump_json())
