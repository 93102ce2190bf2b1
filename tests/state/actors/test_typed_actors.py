"""Typed state and calls, and what becomes of them when the code changes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from socket import socket

import anyio
import pytest
from pydantic import BaseModel

from greenroom import (
    Actor,
    AgentId,
    AssistantAgent,
    LocalRuntime,
    MessageContext,
    RetryPolicy,
    handler,
    message_handler,
    patched,
    query,
    step,
    wait_for,
)
from greenroom.agents.models import ModelUnavailableError
from greenroom.runtime import DuplicateMessageError, RoutedAgent, SerializationError
from greenroom.state import ConversationError, DivergenceError, StateError
from greenroom.testing import scripted

pytestmark = pytest.mark.anyio

effects = []


@pytest.fixture
def anyio_backend():
    effects.clear()
    return "asyncio"


@step
async def do(what: str) -> None:
    effects.append(what)


@dataclass
class Entry:
    amount: Decimal


class Books(BaseModel):
    entries: list[Entry] = []


class Account(Actor[Books]):
    @handler
    async def credit(self, amount: Decimal, *, note: str = "") -> Entry:
        self.state.entries.append(Entry(amount))
        if note == "fail":
            raise ValueError("refused")
        return self.state.entries[-1]

    @handler
    async def credit_twice(self, amount: Decimal) -> Decimal:
        await self.credit(amount)
        await self.credit(amount)
        return await self.balance()

    @handler
    async def count_in_a_field(self) -> None:
        self.count = 1

    @query
    async def balance(self) -> Decimal:
        return sum((each.amount for each in self.state.entries), Decimal(0))

    @query
    async def wipe(self) -> None:
        self.state.entries.clear()

    @query
    async def pay(self) -> None:
        await do("pay")


@pytest.fixture
async def runtime(store):
    async with LocalRuntime(store=store) as runtime:
        await Account.register(runtime, "account")
        yield runtime


async def test_state_and_replies_keep_their_types_in_any_process(store, runtime):
    account = Account.ref(runtime, "ann")
    assert await account.balance() == 0
    assert await account.credit(Decimal("1.10")) == Entry(Decimal("1.10"))
    with pytest.raises(ValueError, match="refused"):
        await account.credit(Decimal(5), note="fail")
    async with LocalRuntime(store=store) as client:
        assert await Account.ref(client, "ann").credit_twice(Decimal(1)) == Decimal("3.10")
        assert await Account.ref(client, "ann").balance() == Decimal("3.10")


async def test_a_message_id_makes_a_retry_the_same_call(runtime):
    account = Account.ref(runtime, "ann")
    credit = account.credit.options(message_id="once")
    first, again, other = [await credit.send(Decimal(amount)) for amount in (1, 1, 2)]
    assert first.id == again.id
    assert await again.result() == await credit(Decimal(1)) == Entry(Decimal(1))
    with pytest.raises(DuplicateMessageError):
        await other.result()
    assert await account.balance() == 1


async def test_a_sent_call_that_fails_is_a_dead_letter(store, runtime):
    call = await Account.ref(runtime, "ann").credit.send(Decimal(1), note="fail")
    with pytest.raises(ValueError, match="refused"):
        await call.result()
    assert [each.is_parked for each in await store.actors.dead_letters()] == [False]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda account: account.credit(), TypeError, "missing a required argument: 'amount'"),
        (lambda account: account.credit("much"), TypeError, "the argument amount is wrong"),
        (lambda account: account.credit.send(1, memo=""), TypeError, "unexpected keyword argument 'memo'"),
        (lambda account: account.credit.attach("17"), ValueError, "not the id of a call"),
        (lambda account: account.state, AttributeError, "Read it with a @query"),
        (lambda account: account.wipe(), ConversationError, "may not change the state"),
        (lambda account: account.pay(), ConversationError, "may not make the step 'do'"),
        (lambda account: account.count_in_a_field(), ValueError, "self.count, which is not saved"),
    ],
)
async def test_misuse_is_refused_and_loses_nothing(runtime, misuse, error, words):
    account = Account.ref(runtime, "ann")
    await account.credit(Decimal(7))
    with pytest.raises(error, match=words):
        await misuse(account)
    assert (await account.balance(), effects) == (7, [])


async def test_a_class_that_cannot_be_stored_is_refused_as_it_is_registered(runtime):
    @dataclass
    class Wired:
        line: socket | None = None

    @dataclass
    class Required:
        name: str

    class A(Actor[Wired]): ...

    class B(Actor[Required]): ...

    class Calling(Actor[Books]):
        @handler
        async def later(self, callback: Callable[[], None]) -> None: ...

    class Sharing(Actor[Books]):
        agent = AssistantAgent("shared", scripted())

    for cls, words in [
        (A, "state of A can't be stored"),
        (B, "needs a default for every field"),
        (Calling, "argument 'callback' of .* can't be stored"),
        (Sharing, "would share 'agent'"),
    ]:
        with pytest.raises(TypeError, match=words):
            await cls.register(runtime, "refused")
    with pytest.raises(ValueError, match="needs a runtime with a store"):
        await Account.register(LocalRuntime(), "account")


@dataclass
class Before:
    total: int = 0


class Old(Actor[Before]):
    @handler
    async def add(self, amount: int) -> int:
        self.state.total += amount
        await do("reserve")
        await wait_for("go")
        await do("pay")
        return self.state.total

    @handler
    async def touch(self) -> None:
        self.state.total += 1


@dataclass
class After:
    cents: int = 0


class New(Actor[After]):
    version = 2

    @classmethod
    def upgrade(cls, state, version):
        return {"cents": state["total"] * 100}

    @handler
    async def add(self, amount: int) -> int:
        self.state.cents += amount * 100
        if await patched("fraud check"):
            await do("check")
        await do("reserve")
        await wait_for("go")
        await do("pay")
        return self.state.cents

    @handler
    async def touch(self) -> None: ...


async def leave_waiting(store):
    async with LocalRuntime(store=store) as runtime:
        await Old.register(runtime, "till")
        await Old.ref(runtime, "1").touch()
        call = await Old.ref(runtime, "1").add.send(4)
        await runtime.signal(AgentId("till", "1"), "noise")
        await runtime.advance_clock(0)
    return call.id


async def test_new_code_upgrades_a_waiting_handler_and_patches_only_new_ones(store):
    id = await leave_waiting(store)
    async with LocalRuntime(store=store) as runtime:
        await New.register(runtime, "till")
        till = New.ref(runtime, "1")
        for _ in range(2):
            await runtime.signal(till.id, "go")
        assert await till.add.attach(id).result() == 500
        assert await till.add(1) == 600
    assert effects == ["reserve", "pay", "check", "reserve", "pay"]


async def test_a_missing_upgrade_is_named(store):
    class Forgetful(Old):
        version = 2

    await leave_waiting(store)
    async with LocalRuntime(store=store) as runtime:
        await Forgetful.register(runtime, "till")
        await runtime.signal(AgentId("till", "1"), "go")
        await runtime.advance_clock(0)
    [letter] = await store.actors.dead_letters()
    assert (isinstance(letter.error, StateError), letter.is_parked) == (True, True)
    assert "has no upgrade" in str(letter.error)


async def test_an_older_worker_leaves_a_newer_state_to_others(store):
    async with LocalRuntime(store=store) as runtime:
        await New.register(runtime, "till")
        await New.ref(runtime, "1").touch()
    async with LocalRuntime(store=store, handover_timeout=0) as runtime:
        await Old.register(runtime, "till")
        with pytest.raises(SerializationError, match="is of version 2"):
            await Old.ref(runtime, "1").touch()
    async with LocalRuntime(store=store) as old, LocalRuntime(store=store) as new:
        await Old.register(old, "till")
        call = await Old.ref(old, "1").touch.send()
        await New.register(new, "till")
        assert await call.result() is None
    assert (await store.actors.read(AgentId("till", "1"))).state["cents"] == 0


async def test_a_field_that_older_code_does_not_know_is_carried_along(store):
    @dataclass
    class Wider(Before):
        tags: list[str] = field(default_factory=lambda: ["new"])

    class Widened(Actor[Wider]):
        @handler
        async def touch(self) -> None: ...

    for cls in (Widened, Old):
        async with LocalRuntime(store=store) as runtime:
            await cls.register(runtime, "till")
            await cls.ref(runtime, "1").touch()
    assert (await store.actors.read(AgentId("till", "1"))).state == {"total": 1, "tags": ["new"]}


async def test_a_divergence_parks_the_actor_until_code_comes_that_fits(store):
    class Wrong(Old):
        @handler
        async def add(self, amount: int) -> int:
            await do("something else")
            return 0

    id = await leave_waiting(store)
    async with LocalRuntime(store=store) as runtime:
        await Wrong.register(runtime, "till")
        till = Wrong.ref(runtime, "1")
        await runtime.signal(till.id, "go")
        behind = await till.touch.send()
        with pytest.raises(DivergenceError):
            await till.add.attach(id).result()
        await runtime.advance_clock(0)
        assert (await store.actors.read(till.id)).state == {"total": 5}
    async with LocalRuntime(store=store) as runtime:
        await Old.register(runtime, "till")
        await Old.ref(runtime, "1").touch.attach(behind.id).result()
        assert await Old.ref(runtime, "1").add.attach(id).result() == 5
    assert effects == ["reserve", "pay"]


@pytest.mark.parametrize(("outages", "dead"), [(2, 0), (9, 1)])
async def test_stored_mail_is_tried_again_after_a_models_outage(store, outages, dead):
    left = ["503"] * outages

    class Triage(RoutedAgent):
        durable = True

        @message_handler
        async def on_claim(self, message: str, ctx: MessageContext) -> None:
            await do(message)
            if message == "first" and left:
                raise ModelUnavailableError(left.pop())

    async with LocalRuntime(store=store, retry=RetryPolicy(times=3, delay=60)) as runtime:
        await Triage.register(runtime, "triage", Triage)
        for seconds, name in enumerate(["first", "second"]):
            await runtime.schedule(name, name, AgentId("triage", "1"), after=seconds)
        await runtime.advance_clock(30)
        assert effects == ["first"]
        await runtime.advance_clock(timedelta(days=1))
    assert (effects, len(await store.actors.dead_letters())) == (["first", "second"], dead)


async def test_a_handler_may_not_replace_an_agent_that_its_actor_holds(runtime):
    class Desk(Account):
        def __init__(self):
            self.crew = [AssistantAgent("triage", scripted("Hi"))]

        @handler
        async def swap(self) -> None:
            self.crew[0] = AssistantAgent("billing", scripted("Hi"))

    await Desk.register(runtime, "desk")
    with pytest.raises(ValueError, match=r"has added or removed self.crew\[billing\]"):
        await Desk.ref(runtime, "1").swap()
    assert await Desk.ref(runtime, "1").credit_twice(Decimal(1)) == 2


async def test_a_query_loads_what_its_actor_holds_only_if_it_might_read_that(runtime):
    loads = []

    class Notes:
        count = 0

        async def save_state(self):
            return {"count": self.count}

        async def load_state(self, state):
            loads.append(state["count"])
            self.count = state["count"]

    class Keeper(Account):
        def __init__(self):
            self.notes = Notes()

        @handler
        async def note(self) -> None:
            self.notes.count += 1

        @query
        async def directly(self) -> int:
            return self.notes.count * len(self.state.entries)

        @query
        async def in_an_inner_function(self) -> int:
            return sum(self.notes.count for _ in self.state.entries)

        @query
        async def by_way_of_self(self) -> int:
            return vars(self)["notes"].count

    class Heir(Keeper):
        @query
        async def directly(self) -> int:
            return await super().directly()

    await Heir.register(runtime, "heir")
    heir = Heir.ref(runtime, "1")
    await heir.note()
    await heir.credit(Decimal(5))
    assert await heir.balance() == 5 and loads == []
    assert [await heir.directly(), await heir.in_an_inner_function(), await heir.by_way_of_self()] == [
        1,
        1,
        1,
    ]


async def test_a_query_answers_while_a_handler_runs(runtime):
    began, may_end = asyncio.Event(), asyncio.Event()

    class Slow(Account):
        @handler
        async def work(self) -> None:
            await self.credit(Decimal(1))
            began.set()
            await may_end.wait()

    await Slow.register(runtime, "slow")
    call = await Slow.ref(runtime, "1").work.send()
    await began.wait()
    with anyio.fail_after(10):
        assert await Slow.ref(runtime, "1").balance() == 0
    may_end.set()
    await call.result()
    assert await Slow.ref(runtime, "1").balance() == 1
