"""The program that wrote `tests/released/v0_2/samples`, and that the tests use to carry them on.

The samples record its prompts, tools, steps and class names, so those must stay as they are.
"""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field

from greenroom.agents import AssistantAgent, BaseChatAgent, Response
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import UserMessage
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import (
    AgentId,
    CancellationToken,
    LocalRuntime,
    RoutedAgent,
    TopicId,
    TypeSubscription,
    message_handler,
    try_get_known_serializers_for_type,
)
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import current_context, step, wait_for
from greenroom.teams import STATUS_TOPIC, RoundRobinGroupChat, StatusChanged, TeamHost
from greenroom.teams.conditions import SourceMatchTermination
from support.released import PLANS, Model, OutOfStock, World
from support.waiting import workflow

WRITTEN = datetime(2025, 3, 1, tzinfo=UTC)
"""What the writer's clock said, so that what was due then is due on any machine that runs the tests."""
FAR_OFF = datetime(2100, 6, 1, 12, tzinfo=UTC)
PARIS = ZoneInfo("Europe/Paris")
FOREVER = timedelta(days=200 * 365)


# Values


class Tier(Enum):
    BASIC = "basic"
    GOLD = "gold"


class Carrier(StrEnum):
    POST = "post"
    COURIER = "courier"


class Priority(IntEnum):
    LOW = 1
    HIGH = 2


@dataclass
class Item:
    name: str
    price: Decimal
    tier: Tier = Tier.BASIC
    tags: set[str] = field(default_factory=set)


class Address(BaseModel):
    street: str
    post_code: str = Field(alias="postCode")
    country: str = "FR"


class Shipment(BaseModel):
    to: Address
    carrier: Carrier
    leaves: datetime
    weights: tuple[float, ...] = ()


@dataclass
class Invoice:
    items: list[Item]
    due: date
    payer: Address | None = None


TEAPOT = Item("teapot", Decimal("12.50"), Tier.GOLD, {"fragile"})
HOME = Address(street="1 rue du Thé", postCode="75001")
NOON = datetime(2025, 1, 2, 12, 0, 0, 250, tzinfo=UTC)
SHIPMENT = Shipment(to=HOME, carrier=Carrier.COURIER, leaves=NOON, weights=(0.5, 2.0))
INVOICE = Invoice([TEAPOT, Item("cup", Decimal(3))], date(2025, 2, 1), HOME)
COLOURS = {"red", "green", "blue", "white"}

# For each step, its arguments, its function's return annotation, and its result.
STEPS = {
    "dataclass": ((TEAPOT,), Invoice, INVOICE),
    "model": ((HOME, SHIPMENT), Shipment, SHIPMENT),
    "enum": ((Tier.GOLD, Carrier.POST, Priority.HIGH), Tier, Tier.GOLD),
    "text_enum": (([Tier.BASIC],), Carrier, Carrier.POST),
    "set": ((COLOURS, frozenset({9, 10})), set[str], COLOURS),
    "enum_set": (({Tier.BASIC, Tier.GOLD},), set[Priority], {Priority.LOW, Priority.HIGH}),
    "datetime": ((NOON, NOON.astimezone(PARIS), NOON.date(), timedelta(hours=36)), datetime, NOON),
    "list": (([TEAPOT], {"invoice": INVOICE}), list[Item], INVOICE.items),
    "optional": ((None, True, 1.0), Item | None, TEAPOT),
    "plain": (({1: (2, 3)}, b"\x00\xff", UUID(int=7)), dict, {1: (Decimal("0.10"), b"\xff", UUID(int=7))}),
}
GATHERED = [[1, 2], ["Did tape(1).", "Did tape(2)."], ["Did tape(3).", "Did tape(4)."]]
RESULTS = {
    **{name: result for name, (_, _, result) in STEPS.items()},
    "caught": "OutOfStock('no teapots')",
    "own model": "The teller has spoken.",
    "gathered": GATHERED,
}
"""What `take_steps` returns."""


def exactly(value):
    """Equal only for values that are equal and have the same types at every depth."""
    if isinstance(value, BaseModel):
        parts = [exactly(item) for _, item in value]
    elif is_dataclass(value):
        parts = [exactly(getattr(value, each.name)) for each in fields(value)]
    elif isinstance(value, dict):
        parts = {exactly(key): exactly(item) for key, item in value.items()}
    elif isinstance(value, set | frozenset):
        parts = set(map(exactly, value))
    elif isinstance(value, list | tuple):
        parts = list(map(exactly, value))
    else:
        parts = value
    return type(value), parts


async def take_steps(world):
    """Steps of every shape, for a handler and for an agent's turn alike."""
    seen = {}
    for name, (arguments, annotation, result) in STEPS.items():

        async def run(*arguments, name=name, result=result):
            await world.effect(name, len(arguments))
            return result

        run.__annotations__["return"] = annotation
        seen[name] = await step(name, run, *arguments)

    async def reserve(order):
        await world.effect("reserve", order)
        raise OutOfStock("no teapots")

    async def draw(sides) -> int:
        number = world.calls.count(f"draw({sides})") + 1
        await world.effect("draw", sides)
        return number

    async def tape(*sides):
        return [await step("tape", world.effect, "tape", side) for side in sides]

    try:
        await step("reserve", reserve, 7)
    except OutOfStock as error:
        seen["caught"] = repr(error)
    reply = await Model(world, "teller").create([UserMessage(content="Shall we pack?", source="user")])
    seen["own model"] = reply.content
    draws = await asyncio.gather(step("draw", draw, 6), step("draw", draw, 6))
    seen["gathered"] = [draws, *await asyncio.gather(tape(1, 2), tape(3, 4))]
    return seen


# Teams


class Shop(World):
    """`seen` has what the steps of a turn or a handler gave, the last time that it ran."""

    def __init__(self):
        super().__init__()
        self.seen, self.contexts = None, []

    def team(self, kind):
        match kind:
            case "values":
                middle = Sorter(self)
            case "tracking":
                plans = {**PLANS, "Track": [["track"]], "Chase": [["chase"]], "Escalate": [["escalate"]]}
                tools = [*waiting_tools(self), self.tool("look_up"), self.tool("notify"), self._ship()]
                tools.append(self.tool("refund", needs_approval=True, approval_timeout=FOREVER))
                middle = AssistantAgent(
                    "clerk", Model(self, "clerk", plans), tools=tools, max_tool_iterations=9
                )
            case _:
                return super().team(kind)
        members = [self.speaker("greeter"), middle, self.speaker("closer")]
        return RoundRobinGroupChat(members, termination_condition=SourceMatchTermination(["closer"]))

    def _ship(self):
        async def ship(order: int, carrier: Carrier = Carrier.POST) -> Shipment:
            self.contexts.append(dict(current_context()))
            for name in "label", "ship":
                await step(name, self.effect, name, order)
            return SHIPMENT

        return FunctionTool(ship, "Ships in two steps.")


def waiting_tools(world):
    """Every tool of the samples whose own function waits."""

    @workflow
    async def track(order: int) -> str:
        booked = await step("book", world.effect, "book", order)
        news = [await wait_for("carrier"), await wait_for("carrier", timeout=FOREVER)]
        return f"{booked} {news} {await step('sign', world.effect, 'sign', order)}"

    @workflow
    async def chase(order: int) -> str:
        try:
            return await wait_for("carrier", timeout=timedelta(days=1))
        except TimeoutError:
            return await step("complain", world.effect, "complain", order)

    @workflow
    async def escalate(order: int, cancellation_token: CancellationToken) -> str:
        told = await step("tell", world.effect, "tell", order)
        refund = world.tool("refund", needs_approval=True)
        return f"{told} {await refund.run_json({'order': order}, cancellation_token)}"

    return [FunctionTool(each, "Waits.") for each in (track, chase, escalate)]


class Sorter(BaseChatAgent):
    produced_message_types = (TextMessage,)

    def __init__(self, world):
        super().__init__("sorter", "Sorts parcels.")
        self._world, self._sorted = world, 0

    async def on_messages(self, messages, cancellation_token):
        self._world.seen = await take_steps(self._world)
        shipped = await step("ship", self._world.effect, "ship", 7)
        self._sorted += 1
        return Response(chat_message=TextMessage(content=f"{self._sorted}: {shipped}", source=self.name))

    async def on_reset(self, cancellation_token):
        self._sorted = 0

    async def save_state(self):
        return {"sorted": self._sorted}

    async def load_state(self, state):
        self._sorted = state["sorted"]


# Actors. Each sample has a type of its own, so a test wakes only the actors that it looks at.


@dataclass
class Note:
    text: str


@dataclass
class Order:
    item: Item
    colours: set[str]
    placed: datetime
    priority: Priority = Priority.LOW


class Pay(BaseModel):
    order: int
    shipment: Shipment | None = None


@dataclass
class Relay:
    """Passed from one actor to the next along `route`."""

    route: list[str]


@dataclass
class Consult:
    task: str


@dataclass
class Visit:
    number: int


@dataclass
class Read:
    pass


ORDER = Order(TEAPOT, COLOURS, NOON, Priority.HIGH)
PAY = Pay(order=7, shipment=SHIPMENT)
VISITS = 36


def visit(number):
    return {"at": NOON + timedelta(days=number), "tier": Tier.GOLD if number % 2 else Tier.BASIC}


class Till(RoutedAgent):
    durable = True

    def __init__(self, world):
        super().__init__("Takes orders")
        self._world, self._notes = world, []

    def _peer(self, key):
        return AgentId(self.id.type, key)

    async def _tell_audit(self, text):
        await self.publish_message(Note(text), TopicId(self.id.type, "audit"))

    @message_handler
    async def on_note(self, message: Note, ctx) -> Item:
        self._notes.append(message.text)
        return Item(message.text, Decimal(len(self._notes)), Tier.GOLD)

    @message_handler
    async def on_order(self, message: Order, ctx) -> Invoice:
        seen = await take_steps(self._world)
        await self._tell_audit("ordered")
        await self.schedule("remind", Note("reminded"), at=FAR_OFF)
        seen["reply"] = await self.send_message(Note("debit"), self._peer("bank"))
        seen["method"] = await step("wrap", self._wrap, message.item)
        seen["message"] = message
        self._world.seen = seen
        self._notes.append(await step("ship", self._world.effect, "ship", 7))
        await step("thank", self._world.effect, "thank", 7)
        return seen["dataclass"]

    async def _wrap(self, item: Item) -> Priority:
        await self._tell_audit("wrapped")
        await self._world.effect("wrap", 7)
        return Priority.HIGH

    @message_handler
    async def on_pay(self, message: Pay, ctx) -> Shipment | None:
        for name in "hold", "charge":
            self._notes.append(await step(name, self._world.effect, name, message.order))
        return message.shipment

    @message_handler
    async def on_relay(self, message: Relay, ctx) -> int:
        hops = len(message.route)
        self._notes.append(await step("stamp", self._world.effect, "stamp", hops))
        if message.route:
            await self.send_message(Relay(message.route[1:]), self._peer(message.route[0]))
        self._notes.append(await step("file", self._world.effect, "file", hops))
        return hops

    @message_handler
    async def on_consult(self, message: Consult, ctx) -> str:
        clerk = self._world.worker("clerk", [self._world.tool("look_up"), self._world.tool("ship")])
        self._notes.append((await clerk.run(task=message.task)).messages[-1].to_text())
        return self._notes[-1]

    @message_handler
    async def on_read(self, message: Read, ctx) -> list:
        return list(self._notes)

    async def save_state(self):
        return {"notes": list(self._notes)}

    async def load_state(self, state):
        self._notes = list(state["notes"])


class Member(RoutedAgent):
    """Its state is large enough to be stored as patches. Release 0.2.0 stored an enum as its value."""

    durable = True

    def __init__(self):
        super().__init__("Counts visits")
        self.tier, self.colours, self.last, self.visits, self.log = Tier.BASIC, set(), None, {}, ""

    @message_handler
    async def on_visit(self, message: Visit, ctx) -> None:
        number = message.number
        self.visits[number] = visit(number)
        self.visits.pop(number - 30, None)
        self.tier, self.last = self.visits[number]["tier"], self.visits[number]["at"]
        self.colours ^= {sorted(COLOURS)[number % 3]}
        self.log += f"Visit {number}. "

    @message_handler
    async def on_read(self, message: Read, ctx) -> str:
        """As text, so that no codec stands between the fields and the test."""
        return repr([self.tier, sorted(self.colours), type(self.colours), self.last, self.visits, self.log])

    async def save_state(self):
        return {name: getattr(self, name) for name in ("tier", "colours", "last", "visits", "log")}

    async def load_state(self, state):
        self.tier, self.colours = Tier(state["tier"]), state["colours"]
        self.last, self.log = state["last"], state["log"]
        self.visits = {n: {**each, "tier": Tier(each["tier"])} for n, each in state["visits"].items()}


class Guest(Member):
    """Saved only when it idles or its runtime closes."""

    durable = False


class Listener(RoutedAgent):
    durable = True

    def __init__(self):
        super().__init__("Hears of conversations")
        self._heard = []

    @message_handler
    async def on_status(self, message: StatusChanged, ctx) -> None:
        self._heard.append([message.status, message.turns])

    @message_handler
    async def on_read(self, message: Read, ctx) -> list:
        return list(self._heard)

    async def save_state(self):
        return {"heard": list(self._heard)}

    async def load_state(self, state):
        self._heard = list(state["heard"])


@asynccontextmanager
async def open_runtime(store, nats_url):
    """It keeps every record, however long ago the samples were written."""
    options = {"store": store, "retention": FOREVER.total_seconds(), "idle_timeout": 60}
    async with NatsRuntime(nats_url, **options) if nats_url else LocalRuntime(**options) as runtime:
        for cls in Note, Order, Pay, Item, Invoice, Shipment:
            runtime.add_message_serializer(try_get_known_serializers_for_type(cls))
        yield runtime


async def register_tills(runtime, type, world):
    await Till.register(runtime, type, lambda: Till(world))
    await runtime.add_subscription(TypeSubscription(type, type))


async def register_host(runtime, team, world, **options):
    await Listener.register(runtime, "listener", Listener)
    await runtime.add_subscription(TypeSubscription(STATUS_TOPIC, "listener"))
    return await TeamHost.register(runtime, {team: lambda: world.team("tracking")}, **options)
