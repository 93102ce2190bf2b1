"""Draws a team whose every effect goes in the ledger. `world.change` is the deploy that it runs under."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import factorial

from pydantic import BaseModel

from greenroom.agents import (
    AssistantAgent,
    BaseChatAgent,
    MessageFilterAgent,
    MessageFilterConfig,
    PerSourceFilter,
    RemoteAgent,
    Response,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from greenroom.agents.memory import ListMemory, MemoryContent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import UserMessage
from greenroom.agents.tools import AgentTool, BaseTool, TeamTool, TextResultContent, ToolResult, Workbench
from greenroom.runtime import AgentId, MessageContext, RoutedAgent, message_handler
from greenroom.state import step
from greenroom.teams import MagenticOneGroupChat, RoundRobinGroupChat, SelectorGroupChat, Swarm
from support.chat import Model, calls, reply
from support.kinds import KINDS, flow, ledger

HARMLESS = ["prompt", "tool added", "no longer gated", "model call put in", "memory put in"]
"""Deploys under which an open turn has to carry on."""
CHANGES = [*HARMLESS, "tool renamed", "tool removed", "step put in", "step taken out", "step at the end"]
ORDER = re.compile(r"<[\w.]+>")
RESULT = re.compile(rb"(<[\w.]+>) is done")


class Scripted(Model):
    """`decide(prompt, tool names, output type)` is its reply, unless the world makes it fail."""

    def __init__(self, world, decide):
        super().__init__()
        self._world, self._decide = world, decide

    async def create(self, messages, *, tools=(), json_output=None, **options):
        await self._world.model_call()
        return self._decide(messages, [tool["name"] for tool in tools], json_output)

    async def create_stream(self, messages, **options):
        result = await self.create(messages, **options)
        yield "..."
        yield result


class Clerk:
    """The mind of an assistant. It has a few orders in each turn, and makes those it sees no result of."""

    def __init__(self, world, name, tools, helpers):
        self._world, self._name, self._tools, self._helpers = world, name, tools, helpers

    def __call__(self, messages, offered, _):
        world, turn = self._world, self._world.chat.turns
        if any(self._name.startswith(prefix) for prefix in world.restarted):
            turn = f"{turn}_{world.ledger.count('task')}"
        if "_" in self._name:  # only the agent that called it is told
            turn = f"{turn}_{world.ledger.count('blind')}"
        rng, fates = world.rng(self._name, turn), _fates(messages)
        orders = [(rng.choice(self._tools), f"<{self._name}.{turn}.{n}>") for n in range(rng.randint(0, 4))]
        wanted = []
        for tool, order in orders:
            world.check_memory(order, fates.get(order), messages)
            if tool == "pay" and "pay_v2" in offered:
                tool = "pay_v2"
            if tool in offered and self._is_due(order, fates.get(order), tool):
                wanted.append((tool, {"order": order}))
        for helper in self._helpers:
            if rng.random() < 0.7 and self._is_due(errand := f"<{helper}.{turn}>", fates.get(errand)):
                wanted.append((helper, {"task": errand}))
        rng = world.rng(len(world.ledger.events))  # asked again, a model would not say the same
        rng.shuffle(wanted)
        if exits := [name for name in offered if name.startswith("transfer")]:
            wanted.append((rng.choice(exits), {}))
        return calls(*wanted[: rng.randint(1, 3)]) if wanted else reply(f"Done {rng.random()}")

    def _is_due(self, order, fate, tool=None):
        if fate is None or fate.startswith("This call never started"):
            return True
        if fate.startswith("This call was cut off"):
            return self._world.may_try_again(order, tool)
        return False


def _fates(messages):
    """What a prompt says became of each order: in results of calls, or in a reminder of them."""
    fates, asked = {}, []

    def learn(arguments, result):
        for order in ORDER.findall(arguments)[:1]:
            if not (order in fates and result.startswith("This call never started")):
                fates[order] = result
        while "these calls: [" in result:
            rest = result.partition("these calls: ")[2]
            listed, end = json.JSONDecoder().raw_decode(rest)
            result = rest[end:]
            for call in listed:
                learn(call["arguments"], call["result"])

    for message in messages:
        if isinstance(message.content, str):
            if "Your last turn was cut short" in message.content:
                learn("", message.content)
        elif message.type == "AssistantMessage":
            asked = message.content
        else:
            for call, result in zip(asked, message.content, strict=True):
                learn(call.arguments, result.content)
    return fates


class Order(BaseModel):
    order: str


class Act(BaseTool):
    def __init__(self, world, name, needs_approval=False, at_most_once=False):
        super().__init__(Order, str, name, "Acts.")
        self._world, self.needs_approval, self.at_most_once = world, needs_approval, at_most_once

    @property
    def schema(self):
        return {"name": self.name}  # to work one out would take a third of the simulation's time

    async def run(self, args, cancellation_token):
        result = await self._world.effect(args.order, self.needs_approval, self.at_most_once)
        if self.name == "bounce":
            raise ValueError(f"{result}, and bounced")
        return result


class Overridden(Act):
    async def run_json(self, args, cancellation_token, call_id=None):
        return await self.run(Order(**args), cancellation_token)


class Till(Workbench):
    """Its state is the orders that it has rung up. With an `owner`, it must have all of that one's."""

    def __init__(self, world, owner):
        self._world, self._owner, self._rung = world, owner, []

    async def list_tools(self):
        return [{"name": "ring"}]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        before = self._rung
        if self._owner:
            self._world.check_state(self._owner, before)
        text = await self._world.effect(arguments["order"])
        self._rung = [*before, arguments["order"]]
        return ToolResult(name=name, result=[TextResultContent(content=text)])

    async def save_state(self):
        return {"rung": self._rung}

    async def load_state(self, state):
        self._rung = state["rung"]

    async def start(self):
        pass

    stop = reset = start


@dataclass
class Transfer:
    order: str


class Bank(RoutedAgent):
    """An actor outside the team."""

    def __init__(self, world):
        super().__init__("A bank")
        self._world = world

    @message_handler
    async def transfer(self, message: Transfer, ctx: MessageContext) -> str:
        self._world.note("start", message.order, ctx.message_id, False, False)
        return "sent"


class Coded(BaseChatAgent):
    """An agent of the user's own, with steps, tasks, a model and a message to the bank."""

    produced_message_types = (TextMessage,)

    def __init__(self, world, name):
        super().__init__(name, "Runs code.")
        self._world, self._heard = world, 0
        self._model = Scripted(world, lambda *_: reply(str(len(world.ledger.events))))

    async def on_messages(self, messages, cancellation_token):
        world, change = self._world, self._world.change
        for text in (message.to_text() for message in messages if message.source != "tool"):
            # Jobs 1 and 2 must not add up to job 3, which it may hear after their turn was given up.
            self._heard += 1 + 100 * sum(factorial(int(job)) for job in re.findall(r"Job (\d+)", text))
        self._heard += 1
        first, *others, wire, early, late = (f"<{self.name}.{self._heard}.{n}>" for n in range(6))
        rng = world.rng(first)

        async def insert(order):
            world.note("inserted", order, first)
            return await world.effect(order)

        async def errand(order):
            await world.pause()
            await step("pay", world.effect, order)

        if change == "model call put in":
            await self._model.create([UserMessage(content="Is this spam?", source="filter")])
        if change == "step put in":
            await step("audit", insert, early)
        if change != "step taken out":
            await step("pay", world.effect, first)
        said = await self._model.create([UserMessage(content=f"Write to {first} about it", source="user")])
        if rng.random() < 0.5:
            async with asyncio.TaskGroup() as group:
                for order in others:
                    group.create_task(errand(order))
        with suppress(ConnectionError):
            await self._model.create([UserMessage(content="Any remarks?", source="user")])
        if rng.random() < 0.5:
            await world.runtime.send_message(Transfer(wire), AgentId("bank", "main"))
            world.note("end", wire)
            world.note("stored", wire)  # or the request would not have returned
        if change == "step at the end":
            await step("audit", world.effect, late)
        return Response(chat_message=TextMessage(content=said.content, source=self.name))

    async def on_reset(self, cancellation_token):
        """Its count goes on, so that no order is made twice."""

    async def save_state(self):
        return {"heard": self._heard}

    async def load_state(self, state):
        self._heard = state["heard"]


def assistant(world, name, depth, handoffs=(), keeps_state=True):
    rng, change = world.rng("assistant", name), world.change
    tool = partial(rng.choice([Act, Act, Overridden]), world)
    tools = [tool("bounce"), tool("wire", at_most_once=True)]
    tools.append(tool("refund", needs_approval=change != "no longer gated"))
    if change != "tool removed":
        tools.append(tool("pay_v2" if change == "tool renamed" else "pay"))
    if change == "tool added":
        tools.insert(0, tool("spare"))
    helpers = []
    if depth and rng.random() < 0.3:
        helpers.append(AgentTool(assistant(world, f"{name}_aide", depth - 1), True))
    if depth and rng.random() < 0.2:
        crew = RoundRobinGroupChat([assistant(world, f"{name}_hand", depth - 1)], max_turns=1)
        helpers.append(TeamTool(crew, f"{name}_crew", "A crew.", True))
    if len(helpers) > 1 and depth < 2:  # their messages reach the outer thread in the order of their timing
        world.can_replay = False
    has_till, remembers, streams = (rng.random() < 0.25 for _ in range(3))
    names = ["ring"] if has_till else ["pay", "pay", "refund", "refund", "wire", "bounce"]
    memory = ListMemory(memory_contents=[MemoryContent(content=f"Life {world.life}", mime_type="text/plain")])
    return AssistantAgent(
        name,
        Scripted(world, Clerk(world, name, names, [] if has_till else [each.name for each in helpers])),
        **({"workbench": Till(world, keeps_state and name)} if has_till else {"tools": tools + helpers}),
        handoffs=list(handoffs),
        system_message="Be brief." if change == "prompt" else "Be kind.",
        memory=[memory] if remembers or change == "memory put in" else [],
        model_client_stream=streams,
        max_tool_iterations=4,
    )


async def member(world, name, depth, may_be_team):
    kinds = ["assistant"] * 3 + ["coded"] * 2 + ["remote", "person"]
    if depth == 2:
        kinds += ["society", *["team"] * 2 * may_be_team]
    match world.rng("member", name).choice(kinds):
        case "assistant":
            return assistant(world, name, depth)
        case "coded":
            return Coded(world, name)
        case "person":
            # It would refuse a nested swarm's handoff to someone else.
            only_tasks = MessageFilterConfig(per_source=[PerSourceFilter(source="user")])
            return MessageFilterAgent(name, UserProxyAgent(name), only_tasks)
        case "remote":
            await RemoteAgent.host(world.runtime, name, lambda: assistant(world, name, 0, keeps_state=False))
            return RemoteAgent(name, world.runtime)
        case "society":
            inner = RoundRobinGroupChat([assistant(world, f"{name}_mind", 0, keeps_state=False)], max_turns=1)
            return SocietyOfMindAgent(name, inner, Scripted(world, lambda *_: reply("In sum, done.")))
    return await team(world, name, depth - 1, max_turns=2)


async def team(world, name="t", depth=2, **options):
    kind, names = world.rng("team", name).choice(KINDS), [f"{name}{n}" for n in range(3)]
    if kind == "swarm" and name not in ("t", "t0"):  # it would refuse another swarm's handoff
        kind = "round robin"
    options["name"] = name

    def lead(messages, tools, output):
        speaker = world.rng(len(world.ledger.events)).choice(names)
        return reply(ledger(speaker) if output and "speaker" not in output.model_fields else speaker)

    if kind == "swarm":
        return Swarm([assistant(world, a, depth, [b for b in names if b != a]) for a in names], **options)
    members = [await member(world, each, depth, kind != "magentic") for each in names]
    match kind:
        case "round robin":
            return RoundRobinGroupChat(members, **options)
        case "selector":
            return SelectorGroupChat(members, Scripted(world, lead), allow_repeated_speaker=True, **options)
        case "magentic":
            # A new task clears its members. Only they are reminded, and only of turns that were given up.
            world.restarted |= {f"{each}_" for each in names} if depth == 2 else {name}
            return MagenticOneGroupChat(members, Scripted(world, lead), **options)
    return flow(members, [(names[0], names[2]), (names[1], names[2])], **options)
