"""Seeded teams of every kind, whose every word depends on all that came before."""

import json
import random
import zlib

import anyio

from greenroom.agents import (
    AssistantAgent,
    MessageFilterAgent,
    MessageFilterConfig,
    PerSourceFilter,
    SocietyOfMindAgent,
)
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.tools import AgentTool
from greenroom.teams import (
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from greenroom.teams.conditions import MaxMessageTermination, SourceMatchTermination, TextMentionTermination
from support.chat import Model, Talker, calls, reply

KINDS = ["round robin", "selector", "swarm", "graph", "magentic"]


def ledger(speaker, *, done=False, stuck=False, instruction="Go on."):
    answers = {
        "is_request_satisfied": done,
        "is_in_loop": False,
        "is_progress_being_made": not stuck,
        "next_speaker": speaker,
        "instruction_or_question": instruction,
    }
    return json.dumps({key: {"reason": "because", "answer": answer} for key, answer in answers.items()})


def flow(members, edges, *, entry=None, eager=(), **options):
    """A `GraphFlow`. Each edge is the arguments of `add_edge`, so "ab" leads from a to b."""
    builder = DiGraphBuilder()
    for each in members:
        builder.add_node(each, "any" if each.name in eager else "all")
    for edge in edges:
        builder.add_edge(*edge)
    if entry:
        builder.set_entry_point(entry)
    return GraphFlow(builder.get_participants(), builder.build(), **options)


def digest(value):
    return zlib.crc32(repr(value).encode())


class Oracle(Model):
    """Its reply depends on all that it is sent, and on nothing else. With `names`, it leads a team."""

    def __init__(self, tick, names=None):
        super().__init__()
        self._tick, self._names = tick, names

    async def create(self, messages, *, tools=(), tool_choice="auto", json_output=None, **options):
        await self._tick()
        n, offered = digest(messages), [tool["name"] for tool in tools if tool_choice == "auto"]
        if self._names and json_output:
            name = self._names[n % len(self._names)]
            if "speaker" in json_output.model_fields:
                return reply(name)
            return reply(ledger(name, done=n % 13 == 0, stuck=n % 3 == 0, instruction=str(n)))
        wanted = [("echo", {"n": n}), ("helper", {"task": str(n)})] if "echo" in offered and n % 3 else []
        if (exits := [name for name in offered if name.startswith("transfer")]) and n % 5:
            wanted.append((exits[n % len(exits)], {}))
        return calls(*wanted) if wanted else reply(str(n))


class Unsaved(MaxMessageTermination):
    async def __call__(self, messages):
        return await super().__call__(messages)


def build(kind, seed, tick=anyio.lowlevel.checkpoint, runtime=None, tools=True):
    """`tick` is awaited in each model call and in each talker's turn."""
    rng = random.Random(seed)
    members = _members(kind, rng, tick, tools)
    names = [each.name for each in members]
    limit = rng.choice([MaxMessageTermination, Unsaved])(rng.randint(6, 14))
    condition = rng.choice(
        [limit, limit | TextMentionTermination("never"), limit & SourceMatchTermination(["user"])]
    )
    options = {"termination_condition": condition, "max_turns": rng.randint(4, 8), "runtime": runtime}
    match kind:
        case "round robin":
            return RoundRobinGroupChat(members, **options)
        case "selector":
            return SelectorGroupChat(members, Oracle(tick, names), **options)
        case "swarm":
            return Swarm(members, **options)
        case "magentic":
            return MagenticOneGroupChat(members, Oracle(tick, names), max_stalls=2, **options)
    a, b, c, d, e, f = names
    join = rng.choice(["all", "any"])
    edges = [(a, b), (a, c), (b, d), (c, e, None, "join", join), (d, e, None, "join", join)]
    edges += [
        (e, a, lambda said: digest(said.content) % 4),
        (e, f, lambda said: not digest(said.content) % 4),
    ]
    return flow(members, edges, entry=a, **options)


def _members(kind, rng, tick, tools):
    async def echo(n: int):
        await anyio.lowlevel.checkpoint()
        return n

    def assistant(name, **options):
        exits = [other for other in ("short", "handy", "picky") if other != name and kind == "swarm"]
        return AssistantAgent(name, Oracle(tick), handoffs=exits, **options)

    rules = [PerSourceFilter(source="user"), PerSourceFilter(source="handy", position="last", count=1)]
    members = [
        assistant("short", model_context=BufferedChatCompletionContext(2)),
        assistant(
            "handy", tools=[echo, AgentTool(Talker("helper"))] * tools, reflect_on_tool_use=rng.random() < 0.5
        ),
        MessageFilterAgent("picky", assistant("picky"), MessageFilterConfig(per_source=rules)),
    ]
    if kind != "swarm":
        minds = flow([assistant("left"), assistant("right")], [])
        members += [Talker("talker", tick), SocietyOfMindAgent("mind", minds, Oracle(tick))]
    if kind not in ("swarm", "magentic"):
        members += [RoundRobinGroupChat([Talker("x", tick), Talker("y", tick)], name="inner", max_turns=3)]
    rng.shuffle(members)
    return members


def gist(value):
    """A state without its ids and times."""
    if isinstance(value, dict):
        return {
            k.split("/")[0]: gist(v) for k, v in value.items() if k not in ("id", "created_at", "team_id")
        }
    return [gist(each) for each in value] if isinstance(value, list) else value
