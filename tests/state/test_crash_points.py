"""The faults of `support.faults` strike where they say, and programs recover from a crash at any commit."""

import asyncio
import time
from dataclasses import dataclass

import pytest

from greenroom.agents import AssistantAgent
from greenroom.runtime import AgentId, LocalRuntime, RoutedAgent, message_handler
from greenroom.state import StoreError, idempotency_key, step
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.chat import Model, calls
from support.faults import LOST_ACK, OUTAGE, Machine, Stuck, crash_at, crash_at_every_commit, current_process


def saving_three():
    """Each run reports what it found stored."""

    async def program(store):
        found = [key for key in "abc" if await store.load_actor(key)]
        for key in "abc":
            await store.save_actor(key, current_process().number.to_bytes())
        return "".join(found)

    return program


def test_a_crash_keeps_just_the_commits_before_it():
    assert list(crash_at_every_commit(saving_three)) == [
        (1, False, ""),
        (1, True, "a"),
        (2, False, "a"),
        (2, True, "ab"),
        (3, False, "ab"),
        (3, True, "abc"),
    ]
    assert not crash_at(4, saving_three()).crashed


@pytest.mark.parametrize(("fault", "stored"), [(OUTAGE, None), (LOST_ACK, b"new")])
def test_a_write_fails_in_an_outage_and_is_stored_if_only_its_acknowledgement_is_lost(fault, stored):
    async def program(store):
        with pytest.raises(StoreError):
            await store.save_actor("a", b"new")
        return await store.load_actor("a")

    with Machine(choose_fault=lambda process, data: fault) as machine:
        assert machine.run(program, outage_timeout=0) == stored


def test_a_store_waits_out_an_outage_on_the_virtual_clock():
    async def program(store):
        current_process().cut_off(20)
        began = time.time()
        await store.save_actor("a", b"new")
        return time.time() - began

    with Machine() as machine:
        assert 20 <= machine.run(program, outage_timeout=30) < 21
        with pytest.raises(StoreError):
            machine.run(program, outage_timeout=10)


def test_a_program_that_waits_for_ever_is_reported():
    with pytest.raises(Stuck):
        crash_at(None, lambda store: asyncio.Event().wait())


@dataclass
class Buy:
    pass


def buying():
    keys = {}

    async def pay(item):
        keys.setdefault(item, []).append(idempotency_key())
        await asyncio.sleep(len(item))
        return item.upper()

    class Basket(RoutedAgent):
        durable = True

        def __init__(self):
            super().__init__("Buys")
            self.bought = []

        @message_handler
        async def on_buy(self, message: Buy, ctx) -> list:
            self.bought += await asyncio.gather(step("pay", pay, "teapot"), step("pay", pay, "cup"))
            return self.bought

        async def save_state(self):
            return {"bought": self.bought}

        async def load_state(self, state):
            self.bought = state["bought"]

    async def program(store):
        async with LocalRuntime(store=store) as runtime:
            await Basket.register(runtime, "basket", Basket)
            reply = await runtime.send_message(Buy(), AgentId("basket", "1"), message_id="buy")
        return reply, keys

    return program


def chatting():
    keys = {}

    async def pay(item: str) -> str:
        keys.setdefault(item, []).append(idempotency_key())
        await asyncio.sleep(len(item))
        return item.upper()

    async def program(store):
        model = Model(calls(("pay", {"item": "teapot"}), ("pay", {"item": "cup"})))
        team = RoundRobinGroupChat([AssistantAgent("clerk", model, tools=[pay])], max_turns=1)
        async with Conversation(team, store, "chat") as chat:
            await chat.resume()
            if not chat.turns:
                await chat.run(task="Buy")
        return (await store.read("chat")).transcript[-1].message["content"].split(), keys

    return program


@pytest.mark.parametrize("make_program", [buying, chatting])
def test_a_program_ends_the_same_after_a_crash_at_any_commit(make_program):
    tries = set()
    for number, after, (reply, keys) in crash_at_every_commit(make_program):
        assert reply == ["TEAPOT", "CUP"], (number, after)
        assert [len(set(each)) for each in keys.values()] == [1, 1], (number, after)
        tries.add((len(keys["teapot"]), len(keys["cup"])))
    # The cup is paid for first, so it never runs again unless the teapot does.
    assert {(1, 1), (2, 1), (2, 2)} <= tries
    assert (1, 2) not in tries
