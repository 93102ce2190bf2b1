"""The program that wrote `tests/released/samples`, and that the tests use to carry them on.

The samples record its prompts, tools, steps and class names, so those must stay as they are.
"""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import anyio

from greenroom.agents import AssistantAgent, BaseChatAgent, Response, UserProxyAgent
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.memory import ListMemory, MemoryContent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import (
    AssistantMessage,
    CreateResult,
    FunctionCall,
    ModelInfo,
    ReplayChatCompletionClient,
    RequestUsage,
    UserMessage,
)
from greenroom.agents.tools import (
    AgentTool,
    FunctionTool,
    StaticWorkbench,
    TextResultContent,
    ToolResult,
    Workbench,
)
from greenroom.runtime import AgentId, RoutedAgent, TopicId, message_handler, type_subscription
from greenroom.state import idempotency_key, step
from greenroom.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat, SelectorGroupChat
from greenroom.teams.conditions import (
    ExternalTermination,
    MaxMessageTermination,
    SourceMatchTermination,
    TimeoutTermination,
)

INFO = ModelInfo(
    vision=False, function_calling=True, json_output=False, structured_output=False, family="unknown"
)
EXPORTED = ["finished", "approval", "steps", "killed-in-parallel"]
# A journal's rows are the same in both kinds of store, so the dump holds only some.
IN_POSTGRES = [*EXPORTED, "forked", "failed", "input", "outcome", "killed-after-tool", "killed: 50% é/1"]
TIMEOUT = 3600
NEXT_TASK = "Find order 9"
ANSWERS = {"approval": True, "input": "Yes, please.", "outcome": False}

# For the verb of each task, the tools that each of the model's replies calls. Then it answers in text.
PLANS = {
    "Find": [["look_up"]],
    "Review": [["look_up", "notify"], ["expert"]],
    "Weigh": [["look_up"], ["weigh"]],
    "Ship": [["look_up"], ["ship"]],
    "Refund": [["look_up"], ["notify", "refund"]],
    "Charge": [["look_up"], ["charge"]],
    "Rush": [["ship", "look_up", "notify", "notify"]],
    "Delegate": [["notify"], ["deputy"]],
    "Buy": [["add"], ["add"], ["refund"], ["count"]],
}


class World:
    """Notes each call that really runs. The sample writer overrides `begin` and `end` to make faults."""

    def __init__(self):
        self.effects, self.model_calls = [], []
        self.stop = ExternalTermination()

    async def begin(self, call):
        pass

    def end(self, call, key):
        pass

    async def effect(self, name, number):
        call, key = f"{name}({number})", idempotency_key()
        self.effects.append((call, key))
        await self.begin(call)
        self.end(call, key)
        return f"Did {call}."

    @property
    def calls(self):
        return sorted(call for call, _ in self.effects)

    def tool(self, name, **options):
        async def run(order: int) -> str:
            return await self.effect(name, order)

        return FunctionTool(run, f"Does {name}.", name=name, **options)

    def speaker(self, name):
        return AssistantAgent(name, Model(self, name), description=name, system_message=f"You are {name}.")

    def worker(self, name, tools=None, **options):
        model, prompt = Model(self, name, PLANS), f"You are {name}."
        return AssistantAgent(
            name,
            model,
            tools=tools,
            description=name,
            system_message=prompt,
            max_tool_iterations=9,
            **options,
        )

    def clerk(self, **options):
        look_up, refund = self.tool("look_up"), self.tool("refund", needs_approval=True)
        tools = [look_up, refund, self.tool("notify"), self.tool("ship")]
        tools.append(self.tool("charge", at_most_once=True))
        tools.append(AgentTool(self.worker("expert", [look_up, self.tool("weigh")])))
        tools.append(AgentTool(self.worker("deputy", [look_up, self.tool("notify"), refund])))
        return self.worker("clerk", tools, **options)

    def team(self, kind):
        """The greeter goes first, so that each sample has a finished turn to replay."""
        greeter, closer = self.speaker("greeter"), self.speaker("closer")
        done = SourceMatchTermination(["closer"])
        match kind:
            case "desk":
                middle, done = [self.clerk()], done | TimeoutTermination(TIMEOUT) | self.stop
            case "streaming":
                middle = [self.clerk(model_client_stream=True)]
            case "person":
                middle = [self.clerk(), UserProxyAgent("person")]
            case "steps":
                middle = [Packer(self)]
            case "workbench":
                benches = [Basket(self), StaticWorkbench([self.tool("refund", needs_approval=True)])]
                memory = ListMemory(
                    memory_contents=[MemoryContent(content="Likes tea.", mime_type="text/plain")]
                )
                middle = [self.worker("clerk", workbench=benches, memory=[memory])]
            case "nested":
                members = [self.worker("scout", [self.tool("look_up"), self.tool("notify")]), self.clerk()]
                middle = [RoundRobinGroupChat(members, name="office", max_turns=2)]
            case "selector":
                members = [closer, self.clerk(), greeter]
                return SelectorGroupChat(members, Chooser(self, "selector"), termination_condition=done)
            case "graph":
                graph = DiGraphBuilder()
                for node in greeter, self.clerk(), self.speaker("critic"), closer:
                    graph.add_node(node)
                for branch in "clerk", "critic":
                    graph.add_edge("greeter", branch).add_edge(branch, "closer")
                return GraphFlow(graph.get_participants(), graph.build())
        return RoundRobinGroupChat([greeter, *middle, closer], termination_condition=done)


class Model(ReplayChatCompletionClient):
    """Its reply follows from the prompt alone, so it is the same in any process."""

    def __init__(self, world, name, plans=None):
        super().__init__([], INFO)
        self._world, self._name, self._plans = world, name, plans

    async def create(self, messages, **_):
        return await self._reply(messages)

    async def create_stream(self, messages, **_):
        result = await self._reply(messages)
        if isinstance(result.content, str):
            yield result.content
        yield result

    async def _reply(self, messages):
        self._world.model_calls.append(self._name)
        await self._world.begin(self._name)
        content = self._content(messages)
        reason = "stop" if isinstance(content, str) else "function_calls"
        return CreateResult(finish_reason=reason, content=content, usage=RequestUsage(3, 2), cached=False)

    def _content(self, messages):
        if self._plans is None:
            return f"The {self._name} has spoken."
        for message in messages:
            if isinstance(message, UserMessage) and (
                task := re.fullmatch(r"(\w+) order (\d+)", message.content)
            ):
                verb, order, replies = task[1], int(task[2]), 0
            elif isinstance(message, AssistantMessage):
                replies += 1
        plan = self._plans["Find" if self._name == "scout" else verb]
        if replies >= len(plan):
            return f"The {self._name} is done with order {order}."
        tasks = {"expert": {"task": f"Weigh order {order}"}, "deputy": {"task": f"Refund order {order}"}}
        return [
            FunctionCall(
                id=f"{order}-{replies}-{index}",
                name=name,
                arguments=json.dumps(tasks.get(name, {"order": order})),
            )
            for index, name in enumerate(plan[replies])
        ]


class Chooser(Model):
    def _content(self, messages):
        prompt = " ".join(message.content for message in messages)
        return "closer" if "clerk is done" in prompt else "clerk" if "has spoken" in prompt else "greeter"


class OutOfStock(Exception):
    pass


@dataclass
class Parcel:
    weight: Decimal
    labels: list[str]


class Packer(BaseChatAgent):
    """Its reply quotes every step, so one that is read back wrongly shows."""

    produced_message_types = (TextMessage,)

    def __init__(self, world):
        super().__init__("packer", "Packs orders.")
        self._world, self._packed = world, 0

    async def on_messages(self, messages, cancellation_token):
        world = self._world
        seen = [await step("roll", self._roll, 6), await step("roll", self._roll, 6)]
        try:
            await step("reserve", self._reserve, 7)
        except OutOfStock as error:
            seen += [repr(error), await step("reserve", self._reserve, 8)]
        sides = {}

        async def tape(side):
            sides[side] = [await step("tape", world.effect, "tape", side + n) for n in (0, 1)]

        async with anyio.create_task_group() as group:
            for side in 10, 20:
                group.start_soon(tape, side)
        seen += [sorted(sides.items()), await step("wrap", self._wrap, 8)]
        # No model asked for this call.
        seen.append(
            await world.tool("refund", needs_approval=True).run_json({"order": 7}, cancellation_token)
        )
        seen.append(await step("roll", self._roll, 6))
        self._packed += 1
        return Response(chat_message=TextMessage(content=f"{self._packed}: {seen}", source=self.name))

    async def _roll(self, sides):
        await self._world.effect("roll", sides)
        return self._world.calls.count(f"roll({sides})")

    async def _reserve(self, order):
        done = await self._world.effect("reserve", order)
        if order == 7:
            raise OutOfStock("no teapots")
        return done

    async def _wrap(self, order) -> Parcel:
        labels = [await step("label", self._world.effect, "label", order) for _ in range(2)]
        return Parcel(Decimal("1.50"), labels)

    async def on_reset(self, cancellation_token):
        self._packed = 0

    async def save_state(self):
        return {"packed": self._packed}

    async def load_state(self, state):
        self._packed = state["packed"]


class Basket(Workbench):
    def __init__(self, world):
        self._world, self._items = world, []

    async def list_tools(self):
        parameters = {"type": "object", "properties": {"order": {"type": "integer"}}}
        return [{"name": name, "description": name, "parameters": parameters} for name in ("add", "count")]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        await self._world.effect(name, arguments["order"])
        if name == "add":
            self._items.append(arguments["order"])
        return ToolResult(name=name, result=[TextResultContent(content=f"It holds {self._items}.")])

    async def start(self):
        pass

    async def stop(self):
        pass

    async def reset(self):
        self._items = []

    async def save_state(self):
        return {"items": list(self._items)}

    async def load_state(self, state):
        self._items = list(state["items"])


async def carry_on(chat):
    """Take a conversation to its end, or an idle one through another task. Returns the kinds of its asks."""
    asked = []
    if chat.status == "idle":
        await chat.run(task=NEXT_TASK)
    while chat.status != "idle":
        for ask in chat.waiting:
            asked.append(ask.kind)
            await chat.answer(ask.id, ANSWERS[ask.kind])
        await chat.run()
    return asked


def gist(message):
    """A dumped message, less what is new in each run."""
    content = message["content"]
    if isinstance(content, list):
        content = [[part.get("name"), part.get("arguments") or part["content"]] for part in content]
    return [message["type"], message["source"], content]


# The team that is saved as a config.


def double(number: int) -> int:
    """Doubles a number."""
    return 2 * number


def plain_team():
    call = FunctionCall(id="1", name="double", arguments='{"number": 21}')
    reply = CreateResult(
        finish_reason="function_calls", content=[call], usage=RequestUsage(3, 2), cached=False
    )
    adder = AssistantAgent(
        "adder",
        ReplayChatCompletionClient([reply], INFO),
        tools=[double],
        model_context=BufferedChatCompletionContext(5),
        memory=[ListMemory(memory_contents=[MemoryContent(content="Likes tea.", mime_type="text/plain")])],
        tool_call_summary_format="It is {result}.",
    )
    critic = AssistantAgent("critic", ReplayChatCompletionClient(["Right."]))
    stop = SourceMatchTermination(["critic"]) | MaxMessageTermination(9)
    return RoundRobinGroupChat([adder, critic], termination_condition=stop)


# Actors

ODD_KEY = "tenant 7/é.*"
PLAIN_DATA = {
    "when": datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC),
    "price": Decimal("12.50"),
    "id": UUID(int=7),
    "tags": {"a", "b"},
    "pair": (1, b"\x00\xff"),
}


@dataclass
class Note:
    text: str


@dataclass
class Pay:
    order: int


@dataclass
class Read:
    pass


@type_subscription("notes")
class Account(RoutedAgent):
    durable = True

    def __init__(self, world=None):
        super().__init__("Keeps notes")
        self._world, self._notes, self._extra = world, [], None

    @message_handler
    async def on_note(self, message: Note, ctx) -> int:
        if message.text == "poison":
            raise OutOfStock("no teapots")
        self._notes.append(message.text)
        self._extra = self._extra or PLAIN_DATA
        return len(self._notes)

    @message_handler
    async def on_read(self, message: Read, ctx) -> dict:
        return await self.save_state()

    @message_handler
    async def on_pay(self, message: Pay, ctx) -> None:
        world, order = self._world, message.order
        seen = [await step("reserve", world.effect, "reserve", order)]
        await self.publish_message(Note(f"paying {order}"), TopicId("notes", "audit"))
        reply = await Model(world, "teller").create([UserMessage(content="Pay?", source="user")])
        seen += [reply.content, await self.send_message(Note(f"debit {order}"), AgentId("account", "bank"))]
        seen += [await step("ship", world.effect, "ship", order) for _ in range(2)]
        self._notes.append(str(seen))

    async def save_state(self):
        return {"notes": list(self._notes), "extra": self._extra}

    async def load_state(self, state):
        self._notes, self._extra = list(state["notes"]), state["extra"]


class Guest(Account):
    """Saved only when it idles or its runtime closes."""

    durable = False
