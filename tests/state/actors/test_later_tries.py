"""A message that has failed is tried again, after its actor has gone on to other work."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from greenroom import Actor, handler, now, query, sleep, step, wait_for
from greenroom.agents.models import ModelRateLimitError
from greenroom.state import Cancelled, DivergenceError
from support.virtual import run, running

effects, down = [], set()


@pytest.fixture(autouse=True)
def afresh():
    effects.clear()
    down.clear()
    down.add("mail")


@step
async def do(what: str) -> None:
    if what in down:
        raise ConnectionError(f"The {what} is down")
    effects.append(what)


async def retried(runtime, id):
    down.clear()
    assert await runtime.store.actors.retry(id)
    await runtime.advance_clock(0)


@dataclass
class Books:
    balance: int = 0
    entries: list[int] = field(default_factory=list)
    is_closed: bool = False


class Account(Actor[Books]):
    @step
    async def add(self, cents: int) -> None:
        self.state.balance += cents

    @step
    async def enter(self, cents: int) -> None:
        self.state.entries.append(cents)

    @handler
    async def change(self, how: str, cents: int, tells: bool = False) -> None:
        await getattr(self, how)(cents)
        if tells:
            await do("mail")

    @handler
    async def remind(self) -> str:
        if self.state.is_closed:
            return "not wanted"
        await do("letter")
        await do("mail")
        return "sent"

    @handler
    async def close_it(self) -> None:
        self.state.is_closed = True

    @handler
    async def take(self, cents: int) -> str:
        await do("payment" if self.state.balance >= cents else "warning")
        if self.state.balance < cents:
            raise ValueError("No funds")
        return "paid"

    @handler
    async def take_from(self, time: float) -> str:
        if now().timestamp() < time:
            raise ValueError("Too early")
        return "paid"

    @query
    async def books(self) -> Books:
        return self.state


@pytest.mark.parametrize(
    ("first", "later", "books", "error"),
    [
        ("enter", "enter", Books(0, [500, 10]), None),
        ("add", "enter", Books(10, [500]), None),
        ("add", "add", Books(500), "'add' changed balance, which another message"),
    ],
)
def test_what_a_step_changed_never_overwrites_a_later_message(first, later, books, error):
    async def program(store):
        async with running(store, Account) as runtime:
            account = Account.ref(runtime, "1")
            await account.change.send(first, 10, tells=True)
            await runtime.advance_clock(0)
            await account.change(later, 500)
            await retried(runtime, account.id)
            return await account.books(), [str(each.error) for each in await store.actors.dead_letters()]

    found, errors = run(program)
    assert found == books
    assert [error in each for each in errors] == [True] * bool(error)


def test_a_retry_may_find_that_its_work_is_no_longer_wanted():
    async def program(store):
        async with running(store, Account) as runtime:
            call = await (account := Account.ref(runtime, "1")).remind.send()
            await runtime.advance_clock(0)
            await account.close_it()
            await retried(runtime, account.id)
            return await call.result()

    assert run(program) == "not wanted" and effects == ["letter"]


def test_a_retry_that_would_take_another_effect_fails_and_parks_nothing():
    async def program(store):
        async with running(store, Account) as runtime:
            take = (account := Account.ref(runtime, "1")).take.options(message_id="m")
            with pytest.raises(ValueError, match="No funds"):
                await take(10)
            await account.change("add", 10)
            with pytest.raises(DivergenceError, match="'do'"):
                await take(10)
            return await account.take(10)

    assert run(program) == "paid" and effects == ["warning", "payment"]


@pytest.mark.parametrize("reason", ["time", "funds"])
def test_a_handler_calls_again_on_the_day_after_a_refusal(reason):
    class Bill(Actor):
        @handler
        async def collect(self) -> int:
            account, due = Account.ref(self, "1"), now().timestamp() + 100
            for day in range(3):
                try:
                    anew = account.take.options(message_id=f"{self.id} {day}")
                    await (account.take_from(due) if reason == "time" else anew(10))
                    return day
                except ValueError:
                    await sleep(timedelta(days=1))
            raise AssertionError

    async def program(store):
        async with running(store, Account, Bill) as runtime:
            call = await Bill.ref(runtime, "1").collect.send()
            await runtime.advance_clock(0)
            await Account.ref(runtime, "1").change("add", 10)
            await runtime.advance_clock(timedelta(days=5))
            return await call.result()

    assert run(program) == 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("lapse", ["retention", "prune"])
def test_a_dead_letter_keeps_the_finished_steps_of_its_callees(lapse, depth):
    class Link(Actor):
        @handler
        async def go(self, left: int) -> None:
            if left:
                return await Link.ref(self, str(left)).go(left - 1)
            await do("charge")
            return await do("mail")

    async def program(store):
        async with running(store, Link, retention=5) as runtime:
            await (first := Link.ref(runtime, "first")).go.send(depth)
            await asyncio.sleep(100 if lapse == "retention" else 1)
        if lapse == "prune":
            await store.actors.prune(timedelta(0), type="link")
        async with running(store, Link, retention=5) as runtime:
            await retried(runtime, first.id)
        return len(await store.actors.prune(timedelta(0), type="link"))

    assert run(program) == depth + 1 and effects == ["charge", "mail"]


def test_a_step_that_timed_out_with_no_effect_runs_on_a_retry():
    async def nothing(key):
        return None

    @step(timeout=1, reconcile=nothing)
    async def slow() -> None:
        await asyncio.sleep(5 * bool(down))
        effects.append("slow")

    class Job(Actor):
        @handler
        async def go(self) -> None:
            await slow()

    async def program(store):
        async with running(store, Job) as runtime:
            call = await (job := Job.ref(runtime, "1")).go.send()
            with pytest.raises(TimeoutError, match="had no effect"):
                await call.result()
            await retried(runtime, job.id)
            await call.result()

    run(program)
    assert effects == ["slow"]


@pytest.mark.parametrize(("other", "tries"), [(ModelRateLimitError, 2), (KeyError, 1)])
def test_a_task_group_whose_errors_are_all_outages_is_tried_again(other, tries):
    async def ask(error):
        if len(effects) == 1:
            raise error("429")

    class Job(Actor):
        @handler
        async def go(self) -> None:
            effects.append("try")
            async with asyncio.TaskGroup() as group:
                group.create_task(ask(ModelRateLimitError))
                group.create_task(ask(other))

    async def program(store):
        async with running(store, Job) as runtime:
            await Job.ref(runtime, "1").go.send()
            await runtime.advance_clock(1000)

    run(program)
    assert len(effects) == tries


# A call keeps its id through its tries


class Courier(Actor):
    @handler
    async def deliver(self, waits: bool = False) -> str:
        await do("label")
        await do("mail")
        try:
            return await wait_for("signed", timeout=60) if waits else "delivered"
        except Cancelled:
            return "recalled"


class Clerk(Actor):
    @handler
    async def follow(self, call: str) -> str:
        try:
            return await Courier.ref(self, "1").deliver.attach(call).result()
        except Cancelled:
            return "heard"


@pytest.mark.parametrize("again", ["send", "call"])
def test_the_same_message_id_tries_a_dead_letter_again(again):
    async def program(store):
        async with running(store, Courier) as runtime:
            deliver = Courier.ref(runtime, "1").deliver.options(message_id="m")
            with pytest.raises(ConnectionError):
                await (await deliver.send()).result()
            down.clear()
            result = await (deliver() if again == "call" else (await deliver.send()).result())
            await asyncio.sleep(1)
            return result, await store.actors.dead_letters()

    assert run(program) == ("delivered", []) and effects == ["label", "mail"]


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_call_reaches_its_retry(ending):
    async def program(store):
        async with running(store, Courier) as runtime:
            call = await (courier := Courier.ref(runtime, "1")).deliver.send(waits=True)
            await runtime.advance_clock(0)
            await retried(runtime, courier.id)
            await (call.cancel() if ending == "cancel" else runtime.advance_clock(100))
            try:
                return await call.result()
            except TimeoutError as error:
                return str(error)

    assert (
        run(program) == {"cancel": "recalled", "timeout": "The signal 'signed' did not come in time"}[ending]
    )


@pytest.mark.parametrize("waits", [False, True])
def test_a_handler_that_failed_on_a_result_gets_that_of_the_retry(waits):
    async def program(store):
        async with running(store, Courier, Clerk) as runtime:
            call = await (courier := Courier.ref(runtime, "1")).deliver.send(waits)
            following = await (clerk := Clerk.ref(runtime, "1")).follow.send(call.id)
            await runtime.advance_clock(0)
            await retried(runtime, courier.id)
            await retried(runtime, clerk.id)
            if waits:
                await runtime.signal(courier.id, "signed", "delivered")
            return await following.result()

    assert run(program) == "delivered"


def test_a_handler_hears_at_once_that_a_delayed_call_is_cancelled():
    async def program(store):
        async with running(store, Courier, Clerk) as runtime:
            call = await Courier.ref(runtime, "1").deliver.options(after=timedelta(days=30)).send()
            following = await Clerk.ref(runtime, "1").follow.send(call.id)
            await runtime.advance_clock(0)
            await call.cancel()
            return await following.result()

    assert run(program) == "heard"
