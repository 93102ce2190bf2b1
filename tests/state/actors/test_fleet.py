"""Finding actors, seeing why they are stuck, mending them and clearing them away."""

import asyncio
import random
import sqlite3
import string
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from itertools import product
from typing import get_args

import pytest
from pydantic import BaseModel

from greenroom import Actor, AssistantAgent, Cancelled, LocalRuntime, handler, open_store, step, wait_for
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import AgentId, MessageContext, RoutedAgent, SerializationError, message_handler
from greenroom.state import ActorStatus, NotWaitingError, UnknownConversationError, check_actors
from greenroom.teams import Conversation, RoundRobinGroupChat
from greenroom.testing import scripted, tool_call
from support.cluster import eventually
from support.stores import round_trips

pytestmark = pytest.mark.anyio

world = {}


@pytest.fixture
def anyio_backend():
    world.update(bank="up", paid=[], gate=asyncio.Event())
    return "asyncio"


@pytest.fixture(params=["sqlite", "postgres"])
async def store(request):
    location = ":memory:" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    async with open_store(location) as store:
        yield store


@pytest.fixture
async def runtime(store):
    async with LocalRuntime(store=store, shutdown_timeout=0) as runtime:
        await Claim.register(runtime, "claim")
        yield runtime


class Stage(Enum):
    NEW = "new"
    OPEN = "open"
    PAID = "paid"


class ClaimState(BaseModel):
    owner: str | None = None
    stage: Stage = Stage.NEW
    amount: Decimal = Decimal(0)
    due: datetime | None = None


@step
async def pay(key: str) -> None:
    class DeclinedError(ConnectionError):
        """No other code has this class."""

    if world["bank"] == "slow":
        await world["gate"].wait()
    if world["bank"] == "down":
        raise DeclinedError("code 51")
    world["paid"].append(key)


class Claim(Actor[ClaimState]):
    indexed = ("owner", "stage", "amount", "due")

    @handler
    async def note(
        self, owner: str | None, amount: Decimal = Decimal(0), due: datetime | None = None
    ) -> None:
        self.state.owner, self.state.amount, self.state.due = owner, amount, due

    @handler
    async def submit(self, owner: str) -> str:
        self.state.owner, self.state.stage = owner, Stage.OPEN
        try:
            await wait_for("document", timeout=timedelta(days=3))
        except Cancelled:
            return "cancelled"
        finally:
            self.state.stage = Stage.PAID  # a wait must not commit this
        await pay(self.id.key)
        return "paid"

    @handler
    async def refund(self) -> None:
        await pay(self.id.key)


async def keys(store, **search):
    return [each.id.key for each in await store.actors.summaries(**search)]


async def check_counts(store, *labels):
    for status in None, "stuck", *get_args(ActorStatus), ["idle", "waiting"]:
        for where, type in product([None, *labels], [None, "claim"]):
            search = {"status": status, "where": where, "type": type}
            assert await store.actors.count(**search) == len(await keys(store, **search)), search


async def reaches(store, status, *expected):
    async def is_so():
        return await keys(store, status=status) == list(expected)

    await eventually(is_so, 30)
    return await store.actors.summaries(status=status)


async def park(store, runtime, key):
    call = await Claim.ref(runtime, key).submit.send("ann")
    await store.actors.signal(AgentId("claim", key), "document", "scan.pdf")
    return call


async def test_actors_are_found_by_equal_values_a_page_at_a_time(store, runtime):
    long, noon = "x" * 5_000, datetime(2030, 1, 1, 12, tzinfo=UTC)
    owners = ["ann", "bob", "ann", None, "", long + "a", long + "b", "a\0b", "ann"]
    for number, owner in enumerate(owners):
        await Claim.ref(runtime, f"c{number}").note(owner, Decimal("1.50") * (number % 2), noon)
    await Claim.ref(runtime, "c8").note("cy")

    for owner in set(owners):
        expected = [f"c{number}" for number, each in enumerate(owners[:8]) if each == owner]
        assert await keys(store, type="claim", where={"owner": owner}) == expected
    for amount in Decimal("1.5"), 1.5, "1.5":
        assert await keys(store, where={"amount": amount, "owner": "bob", "stage": Stage.NEW}) == ["c1"]
    assert await store.actors.count(where={"due": noon.astimezone(timezone(timedelta(hours=2)))}) == 8
    assert await store.actors.count(where={"stage": "new"}, up_to=3) == 3
    [first] = await store.actors.summaries(where={"amount": 0, "owner": "ann"}, limit=1)
    assert (first.id.key, first.status, first.fields["owner"]) == ("c0", "idle", "ann")
    assert await keys(store, where={"amount": 0, "owner": "ann"}, after=first.id, limit=1) == ["c2"]
    assert await keys(store, where={"amount": 1.5, "owner": "ann"}, limit=1) == []
    with pytest.raises(ValueError, match="does not have 'ownr' among its indexed fields: amount, due"):
        await keys(store, type="claim", where={"ownr": "ann"})
    with pytest.raises(ValueError, match="A status is"):
        await keys(store, status="stuk")
    with pytest.raises(SerializationError, match="'owner' must hold text"):
        await keys(store, where={"owner": ["ann"]})


async def test_a_long_key_with_a_long_value_fits_the_index(store, runtime):
    source = random.Random(1)
    key = "".join(source.choices(string.ascii_letters, k=1_990))
    owner = "".join(chr(source.randrange(0x20000, 0x2A000)) for _ in range(200))
    await Claim.ref(runtime, key).note(owner)
    assert await keys(store, where={"owner": owner}) == [key]


async def test_each_status_says_since_when_on_what_and_with_what_error(store, runtime):
    start = datetime.now(UTC)
    await Claim.ref(runtime, "idle").note("ann")
    await Claim.ref(runtime, "waiting").submit.send("bob")
    world["bank"] = "down"
    await park(store, runtime, "parked")
    await Claim.ref(runtime, "dead").refund.send()
    [parked], [dead] = await reaches(store, "parked", "parked"), await reaches(store, "dead", "dead")
    world["bank"] = "slow"
    await Claim.ref(runtime, "running").refund.send()
    await runtime.schedule("pay", 1, AgentId("unhosted", "queued"), after=0)

    async def is_paying():
        return [each.step for each in await store.actors.summaries(status="running")] == ["pay"]

    await eventually(is_paying, 30)
    await reaches(store, "queued", "queued")
    [waiting] = await reaches(store, "waiting", "waiting")
    everyone = await store.actors.summaries()
    assert [each.status for each in everyone] == [each.id.key for each in everyone]
    assert len(everyone) == 6 and all(each.since >= start for each in everyone)
    assert await keys(store, status="stuck") == ["dead", "parked"]
    assert await keys(store, status="idle") == ["idle"]
    await check_counts(store, {"owner": "ann"}, {"stage": "open", "owner": "bob"})
    assert await keys(store, status=["waiting", "parked"], where={"stage": "open", "owner": "bob"}) == [
        "waiting"
    ]
    assert [ask.signal for ask in waiting.waiting] == ["document"]
    assert timedelta(days=2) < waiting.until - waiting.since < timedelta(days=4)
    for each, title in (parked, "submit"), (dead, "refund"):
        assert (each.title, each.step, repr(each.error)) == (title, "pay", "DeclinedError('code 51')")
        assert isinstance(each.error, ConnectionError)
    assert [(each.type, each.status, each.actors) for each in await store.actors.counts()] == [
        *(("claim", status, 1) for status in ("dead", "parked", "running", "waiting")),
        ("unhosted", "queued", 1),
    ]

    [message] = (await store.actors.read(parked.id)).messages
    signal, payment = message.steps
    assert (message.method, message.status) == ("submit", "unfinished")
    assert [(wait.ask.signal, wait.answer) for wait in signal.waits] == [("document", "scan.pdf")]
    assert (payment.status, type(payment.error).__name__) == ("failed", "DeclinedError")
    assert start <= message.started <= signal.waits[0].ended <= payment.started <= payment.ended
    assert [each.status for each in (await store.actors.read(waiting.id)).messages[0].steps] == ["waiting"]


async def test_a_failure_after_a_wait_parks_the_actor_even_if_the_signal_came_first(store, runtime):
    claim, world["bank"] = Claim.ref(runtime, "a"), "down"
    await claim.note("nobody")
    await runtime.signal(claim.id, "document")
    with pytest.raises(ConnectionError):
        await claim.submit("ann")
    [found] = await store.actors.summaries()
    assert (found.status, found.fields["owner"], found.fields["stage"]) == ("parked", "ann", "open")


async def test_an_upgrade_that_leaves_a_field_out_and_a_rename_with_none_are_caught(store, runtime):
    class Renamed(BaseModel):
        customer: str = ""
        amount: Decimal = Decimal(0)

    async def problem(number, change):
        class New(Actor[Renamed]):
            version, upgrade = number, staticmethod(lambda state, _: change(state))

        found = await check_actors(store, lambda runtime: New.register(runtime, "claim"))
        return "".join(found.problems.values())

    await Claim.ref(runtime, "a").note("ann", Decimal(5))
    assert "has due, owner, stage and lacks customer" in await problem(1, None)
    assert "has left out amount" in await problem(2, lambda state: {"customer": state["owner"]})
    assert await problem(2, lambda state: {"customer": state["owner"], "amount": state["amount"]}) == ""
    assert await problem(2, lambda state: state.pop("amount") and {"customer": state["owner"]}) == ""


@pytest.mark.slow
async def test_an_action_applies_to_the_message_that_was_seen_and_to_no_later_one(store, runtime):
    world["bank"] = "down"
    call = await park(store, runtime, "a")
    refunds = [await Claim.ref(runtime, key).refund.send() for key in "bcc"]

    async def all_failed():
        return len(await store.actors.dead_letters()) == 4

    await eventually(all_failed, 30)
    stale = await store.actors.summaries(status="stuck")
    assert all([await store.actors.retry(each) for each in stale])
    await runtime.advance_clock(0)
    assert not any([await store.actors.retry(each) for each in stale])  # they have failed anew
    a, b, c = await store.actors.summaries(status="stuck")
    world["bank"] = "up"
    await store.actors.give_up(b)
    assert all(await asyncio.gather(*(store.actors.retry(each) for each in (a, c))))
    assert [await each.result() for each in (refunds[2], call)] == [None, "paid"]
    await reaches(store, ["stuck", "running", "queued"])
    assert sorted(world["paid"]) == ["a", "c", "c"]

    later = await Claim.ref(runtime, "a").submit.send("ann")
    [seen] = await reaches(store, "waiting", "a")
    assert not any([await store.actors.retry(each) for each in (a, b, c, seen)])
    for action in (
        store.actors.cancel,
        store.actors.give_up,
        lambda each: store.actors.signal(each, "document"),
    ):
        with pytest.raises(NotWaitingError, match="has moved on"):
            await action(a)
    await store.actors.cancel(seen)
    assert await later.result() == "cancelled"


async def test_a_signal_that_is_sent_twice_under_one_id_ends_one_wait(store, runtime):
    claim = Claim.ref(runtime, "a")
    first = await claim.submit.send("ann")
    await runtime.signal(claim.id, "document", message_id="upload-1")
    await runtime.signal(claim.id, "document", message_id="upload-1")
    assert await first.result() == "paid"
    await runtime.signal(claim.id, "document", message_id="upload-1")
    await claim.submit.send("ann")
    await runtime.advance_clock(0)
    assert (await keys(store, status="waiting"), world["paid"]) == (["a"], ["a"])


async def test_the_inbox_is_paged_and_loses_an_ask_as_soon_as_it_is_answered(store):
    def wire() -> str:
        """Sends money."""
        return "sent"

    class Clerk(Actor[ClaimState]):
        indexed = ("owner",)

        def __init__(self):
            self.state.owner = "ann"
            tool = FunctionTool(wire, "Sends money", needs_approval=True)
            self.agent = AssistantAgent("clerk", scripted(tool_call("wire")), tools=[tool])

        @handler
        async def work(self) -> None:
            await self.agent.run(task="Pay")

    async with LocalRuntime(store=store) as runtime:
        await Clerk.register(runtime, "clerk")
        for number, key in enumerate("cab", 1):
            await Clerk.ref(runtime, key).work.send()
            await reaches(store, "waiting", *sorted("cab"[:number]))
    c, a = await store.actors.asks(limit=2)
    [b] = await store.actors.asks(after=a.cursor, limit=2)
    assert [each.actor.key for each in (c, a, b)] == ["c", "a", "b"]
    await store.actors.answer(c.actor, c.id, True)
    assert await store.actors.asks(limit=2) == [a, b]
    assert await store.actors.asks(newest=True, after=b.cursor) == [a]
    assert await store.actors.asks(where={"owner": "ann"}, newest=True) == [b, a]
    assert await store.actors.asks(where={"owner": "bob"}) == []


async def test_a_change_of_code_indexes_the_actors_that_are_stored_and_those_that_old_code_goes_on_with(
    store,
):
    class Old(Actor[ClaimState]):
        note = Claim.note

    class NewState(BaseModel):
        customer: str = ""
        tier: int = 3

    class New(Actor[NewState]):
        version, indexed = 2, ("customer", "tier")

        @classmethod
        def upgrade(cls, state, version):
            return {"customer": state["owner"]}

    async def customers():
        return [each.fields for each in await store.actors.summaries(where={"tier": 3})]

    async def is_whole():
        return await customers() == [{"customer": name, "tier": "3"} for name in ("cy", "bob")]

    async with LocalRuntime(store=store, retention=0.2) as new:
        async with LocalRuntime(store=store) as old:
            await Old.register(old, "claim")
            await Old.ref(old, "a").note("ann")
            await old.advance_clock(0)  # which has it say what it runs
            await New.register(new, "claim")
            assert await customers() == [{"customer": "ann", "tier": "3"}]
            await Old.ref(old, "a").note("cy")
            await Old.ref(old, "b").note("bob")
        await eventually(is_whole, 30)
    async with LocalRuntime(store=store) as rolled_back:
        await Old.register(rolled_back, "claim")
        assert await store.actors.indexed() == {}
        assert [each.fields for each in await store.actors.summaries()] == [{}, {}]


async def test_a_routed_agent_is_indexed_by_the_keys_that_it_saves(store, runtime):
    class Counter(RoutedAgent):
        durable, indexed, total = True, ("total",), 0

        @message_handler
        async def add(self, message: int, ctx: MessageContext) -> None:
            self.total += message

        async def save_state(self):
            return {"total": self.total}

        async def load_state(self, state):
            self.total = state["total"]

    await Counter.register(runtime, "counter", lambda: Counter(""))
    await asyncio.gather(*(runtime.send_message(1, AgentId("counter", key)) for key in "aabaa"))
    assert await keys(store, where={"total": 4}) == ["a"]


@pytest.mark.parametrize(
    ("indexed", "problem"),
    [("owner", "must be a tuple"), (("ownr",), "'ownr', which is no field"), (("tags",), "not a list")],
)
async def test_what_can_not_be_indexed_is_refused_at_register(indexed, problem):
    class State(BaseModel):
        owner: str = ""
        tags: list[str] = []

    class Wrong(Actor[State]):
        pass

    Wrong.indexed = indexed
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        with pytest.raises(TypeError, match=problem):
            await Wrong.register(runtime, "wrong")


async def test_pruning_takes_finished_actors_and_spares_all_that_have_work(store):
    class Parent(Actor):
        @handler
        async def run(self) -> None:
            call = await Claim.ref(self, "child").note.send("ann")
            await wait_for("go")
            await call.result()

    async with LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "claim")
        await Parent.register(runtime, "parent")
        for key in "done", "other", "scheduled", "signalled", "dead":
            await Claim.ref(runtime, key).note("bob" if key == "other" else "ann")
        await runtime.schedule("later", 1, AgentId("claim", "scheduled"), after=1_000)
        await runtime.signal(AgentId("claim", "signalled"), "unheard", None)
        await Claim.ref(runtime, "waiting").submit.send("ann")
        await Parent.ref(runtime, "p").run.send()
        world["bank"] = "down"
        await Claim.ref(runtime, "dead").refund.send()
        with pytest.raises(Exception, match="no handler"):
            await runtime.send_message("what?", AgentId("claim", "phantom"))
        await runtime.advance_clock(0)
        assert await store.actors.prune(timedelta(0), type="claim") == []  # their worker still holds them
    assert "phantom" not in await keys(store)
    assert await store.actors.prune(timedelta(hours=1), type="claim") == []
    pruned = await store.actors.prune(timedelta(0), type="claim", where={"owner": "ann"})
    assert [each.key for each in pruned] == ["done", "signalled"]
    assert await store.actors.prune(timedelta(0), type="claim") == [AgentId("claim", "other")]
    assert await keys(store, type="claim") == ["child", "dead", "scheduled", "waiting"]
    assert await keys(store, where={"owner": "bob"}) == []


async def test_conversations_have_labels_and_an_owner_is_erased_with_their_actors(store, runtime):
    async def ids(**search):
        return [each.id for each in await store.conversations(**search)]

    for id, owner, plan in ("a", "ann", "gold"), ("b", "bob", "gold"), ("c", "ann", "free"):
        team = RoundRobinGroupChat([AssistantAgent("clerk", scripted("Noted."))], max_turns=1)
        async with Conversation(team, store, id, owner=owner, labels={"plan": plan, "seats": 2}) as chat:
            await chat.run(task="Hello")
        await Claim.ref(runtime, id).note(owner)
    await store.fork("a", to="d")
    await store.label("b", {"seats": None, "region": "eu"})
    assert await store.labels("b") == {"plan": "gold", "region": "eu"}
    assert await ids(where={"plan": "gold", "seats": 2}) == ["a", "d"]
    assert await ids(where={"plan": "gold"}, after="a", limit=1) == ["b"]
    assert await ids(where={"plan": "gold"}, owner="ann", newest=True) == ["d", "a"]
    with pytest.raises(UnknownConversationError):
        await store.label("nobody", {"plan": "gold"})

    assert await store.delete_owned("ann") == ["a", "c", "d", "claim/a", "claim/c"]
    assert (await ids(where={"plan": "gold"}), await keys(store)) == (["b"], ["b"])
    assert await store.labels("a") == {}


async def test_a_trace_follows_a_message_to_another_worker_and_past_a_wait(store):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    worker, client = (LocalRuntime(store=store, tracer_provider=provider) for _ in range(2))
    async with worker, client:
        await Claim.register(worker, "claim")
        with provider.get_tracer("app").start_as_current_span("request") as request:
            await Claim.ref(client, "a").note("ann")
            call = await Claim.ref(client, "a").submit.send("ann")
        await reaches(store, "waiting", "a")
        await client.signal(AgentId("claim", "a"), "document")
        await call.result()
    traces = [each.context.trace_id for each in spans.get_finished_spans() if each.name == "process claim"]
    assert traces == [request.context.trace_id] * 3


async def test_a_prune_takes_the_idle_actors_of_a_worker_whose_lease_has_run_out(tmp_path):
    async with open_store(tmp_path / "runs.db") as store, LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "claim")
        await Claim.ref(runtime, "done").note("ann")
        with closing(sqlite3.connect(tmp_path / "runs.db")) as live:
            live.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
    with closing(sqlite3.connect(tmp_path / "backup.db")) as backup, backup:
        backup.execute("UPDATE greenroom_workers SET expires = expires - 60")  # a minute later
    async with open_store(tmp_path / "backup.db") as store:
        assert await store.actors.prune(timedelta(0), type="claim") == [AgentId("claim", "done")]


async def test_a_count_takes_as_few_queries_for_many_actors_as_for_few(store):
    await store.save_actor("unused", b"")  # so that the tables are there
    rows = "".join(f"('claim.{number}', 0, 0, 3, 1.0)," for number in range(5000))[:-1]
    columns = "actor, epoch, last_commit, store_version, worked"
    await store._database.write((f"INSERT INTO greenroom_durable_actors ({columns}) VALUES {rows}",))
    with round_trips(store) as counted:
        assert await store.actors.count(type="claim", status="idle") == 5000
    assert counted.all <= 4
