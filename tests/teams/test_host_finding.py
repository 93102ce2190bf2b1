"""Finding hosted conversations by their labels and asks, and hearing of one that is damaged."""

import anyio
import pytest
from pydantic import BaseModel

from greenroom import Actor, AssistantAgent, LocalRuntime, RoundRobinGroupChat, handler, wait_for, workflow
from greenroom.agents.tools import FunctionTool
from greenroom.state import ConversationBusyError, DamagedJournalError
from greenroom.teams import TeamHost
from greenroom.testing import scripted, tool_call
from support.stores import execute, round_trips

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def refund() -> str:
    return "Refunded"


@workflow
async def parcel() -> str:
    return await wait_for("parcel")


def calling(name):
    tools = [FunctionTool(refund, "", needs_approval=True), parcel]
    return RoundRobinGroupChat([AssistantAgent("clerk", scripted(tool_call(name)), tools=tools)], max_turns=1)


TEAMS = {"refund": lambda: calling("refund"), "parcel": lambda: calling("parcel")}


@pytest.fixture
async def host(store):
    async with LocalRuntime(store=store) as runtime:
        yield await TeamHost.register(runtime, TEAMS)


async def ids(store, **filters):
    return [each.id for each in await store.conversations(**filters)]


async def test_a_task_brings_labels_unless_it_is_refused(store, host):
    await host.send("a", "Go", team="refund", labels={"order": 17, "shop": "north", "unknown": None})
    await host.send("b", "Go", team="refund", labels={"shop": "north"})
    assert await ids(store, where={"shop": "north"}) == ["a", "b"]
    await host.send("a", "More", labels={"shop": "south"})
    with pytest.raises(ConversationBusyError):
        await host.send("a", "More", labels={"order": 18}, if_busy="reject")
    assert await store.labels("a") == {"order": "17", "shop": "south"}
    with pytest.raises(ValueError, match="label's name"):
        await host.send("c", "Go", team="refund", labels={"": 1})
    assert await ids(store) == ["a", "b"]


async def test_those_that_wait_for_a_person_are_listed_with_their_asks(store, host):
    for id, team, owner in ("a", "refund", "ann"), ("b", "parcel", "ann"), ("c", "refund", "bob"):
        await host.send(id, "Go", team=team, owner=owner)
        await host.wait(id)
    assert await ids(store, asking=True, newest=True) == ["c", "a"]
    [found] = await store.conversations(asking=True, owner="ann")
    assert found.waiting == (await host.get("a")).waiting and found.waiting[0].tool == "refund"
    await host.answer("a", found.waiting[0].id, True)
    await host.wait("a")
    assert await ids(store, asking=True) == ["c"]
    await host.runtime.close()
    with round_trips(store) as trips:
        kinds = [[ask.kind for ask in each.waiting] for each in await store.conversations()]
    assert kinds == [[], ["signal"], ["approval"]] and trips.all == 2  # the page, and its labels


async def test_erasing_an_owner_takes_their_actors_too(store, host):
    class Cart(BaseModel):
        owner: str = ""

    class Shopper(Actor[Cart]):
        indexed = ("owner",)

        @handler
        async def open(self, owner: str) -> None:
            self.state.owner = owner

    await Shopper.register(host.runtime, "shopper")
    for owner in "ann", "bob":
        await Shopper.ref(host.runtime, owner).open(owner)
    await host.send("a", "Go", team="refund", owner="ann")
    await host.wait("a")
    assert await host.delete_owned("ann") == ["a", "shopper/ann"]
    assert [each.id.key for each in await store.actors.summaries()] == ["bob"]


async def test_a_damaged_journal_fails_its_senders_and_waiters_and_no_others(location, store, host):
    await host.send("a", "Go", team="refund")
    [ask] = (await host.wait("a")).waiting
    await execute(location, "DELETE FROM greenroom_rows WHERE position = 1")
    store._journals.recent.clear()  # as in any other process
    with anyio.fail_after(9):
        with pytest.raises(DamagedJournalError):
            await host.answer("a", ask.id, True)
        with pytest.raises(DamagedJournalError):
            await host.wait("a")
    await host.send("b", "Go", team="refund")
    assert (await host.wait("b")).status == "waiting"
