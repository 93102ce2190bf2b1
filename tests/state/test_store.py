"""One suite for both stores."""

import asyncio
import zlib
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import anyio
import msgpack
import pytest

from greenroom.runtime import AgentId, LocalRuntime, MessageContext, RoutedAgent, rpc
from greenroom.state import (
    ConversationBusyError,
    ConversationExistsError,
    DamagedJournalError,
    Recording,
    StoreError,
    UnknownConversationError,
    open_store,
)
from greenroom.teams import Conversation, replay
from support.desk import Desk, transcript
from support.programs import free_port
from support.stores import execute

FROZEN = Path(__file__).parent / "saved" / "format-1.journal"


async def ticket(store, id, desk=None, **options):
    async with Conversation((desk or Desk()).team(**options), store, id) as chat:
        await chat.run(task="Refund order 7")


async def test_listing_is_paged_and_filtered(store):
    for id in ("b", "工单 1", "a'; --"):
        await ticket(store, id, needs_approval=id == "b")
    async with Conversation(Desk().team(), store, "never run"):
        pass
    assert [each.id for each in await store.conversations()] == ["a'; --", "b", "工单 1"]
    assert [each.id for each in await store.conversations(after="a'; --", limit=1)] == ["b"]
    [waiting] = await store.conversations(status="waiting")
    assert (waiting.id, waiting.label, waiting.turns) == ("b", "RoundRobinGroupChat", 0)


@pytest.mark.parametrize("id", ["", "a\0b", "x" * 201, 7])
async def test_a_bad_id_is_refused(store, id):
    with pytest.raises(ValueError, match="printable"):
        await ticket(store, id)


async def test_a_label_that_a_database_cannot_hold_is_refused(store):
    with pytest.raises(ValueError, match="printable"):
        Conversation(Desk().team(), store, "t", label="caf\udce9")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cancelled_task_leaves_no_lock_behind(store):
    async def open_and_close(id):
        async with Conversation(Desk().team(), store, id):
            pass

    for passes in range(40):
        task = asyncio.create_task(open_and_close(id := f"t{passes}"))
        for _ in range(passes):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        with anyio.fail_after(30):
            while await store.is_open(id):
                await anyio.sleep(0.01)


async def test_a_fork_repeats_no_effect_and_outlives_its_parent(store):
    desk = Desk()
    await ticket(store, "t", desk)
    before, at_one = await transcript(store, "t"), await store.state_at("t", turn=1)
    await store.fork("t", turn=1, to="what-if")
    with pytest.raises(ConversationExistsError):
        await store.fork("t", turn=1, to="what-if")
    with pytest.raises(UnknownConversationError, match="no turn 3"):
        await store.fork("t", turn=3, to="late")
    assert await transcript(store, "t") == before
    await store.delete("t")

    fork = await store.read("what-if")
    assert (fork.parent, fork.status, fork.state_at()) == (("t", 1), "idle", at_one)
    async with Conversation(desk.team(), store, "what-if") as chat:
        await chat.run()
    assert await transcript(store, "what-if") == before
    assert desk.log["refund"] == 1
    await replay(Desk().team(), store, "what-if")
    with pytest.raises(UnknownConversationError):
        await store.read("t")


async def test_pruning_takes_only_old_idle_conversations_that_nobody_holds(store):
    for id in ("done", "held", "waiting"):
        await ticket(store, id, needs_approval=id == "waiting")
    assert await store.prune(timedelta(hours=1)) == []
    async with Conversation(Desk().team(), store, "held"):
        assert await store.prune(timedelta(0)) == ["done"]
    assert [each.id for each in await store.conversations()] == ["held", "waiting"]


async def test_the_frozen_sample_opens_replays_and_carries_on(store):
    await store.add(Recording.from_export(FROZEN.read_bytes()), to="old")
    desk = Desk()
    options = {"person": True, "needs_approval": True, "at_most_once": True}
    assert len((await replay(desk.team(**options), store, "old")).messages) == 13
    async with Conversation(desk.team(**options), store, "old") as chat:
        await chat.answer(chat.waiting[0].id, True)
        await chat.run()
        assert chat.turns == 4
    assert desk.log == {"refund": 1, "model": 1}
    assert desk.keys == ["old:4/clerk/3/0"]


async def test_a_reader_follows_a_writer(store):
    async with Conversation(Desk().team(), store, "t") as chat:
        first = await chat.run(task="one")
        recording = await store.read("t")
        second = await chat.run(task="two")
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(store.refresh, recording)
    assert [shown.message["id"] for shown in recording.transcript] == [
        m.id for m in (*first.messages, *second.messages)
    ]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("DELETE FROM greenroom_rows WHERE position = 2", "corrupt at row 2"),
        ("DELETE FROM greenroom_rows WHERE position > 2", "incomplete"),
        ("DELETE FROM greenroom_rows", "incomplete"),
        ("DELETE FROM greenroom_journals", "incomplete"),
        ("UPDATE greenroom_rows SET data = substr(data, 1, 20) WHERE position = 3", "corrupt at row 3"),
    ],
)
async def test_damage_is_named_and_never_a_shorter_history(store, location, damage, complaint):
    await ticket(store, "t")
    async with store.journal("t"):  # or SQLite would refuse to delete a head
        await execute(location, damage)
    with pytest.raises(DamagedJournalError, match=complaint):
        await ticket(store, "t")


def test_an_export_that_is_cut_changed_or_newer_is_refused():
    data = FROZEN.read_bytes()
    for size in range(0, len(data), 97):
        with pytest.raises(DamagedJournalError):
            Recording.from_export(data[:size])
    with pytest.raises(DamagedJournalError, match="checksum"):
        Recording.from_export(data.replace(b"refunded 1250", b"refunded 9250"))
    version = data.index(b"\xc5") + 3  # the first byte of the first row
    with pytest.raises(DamagedJournalError, match=r"format 4.*newer"):
        Recording.from_export(data[:version] + b"\4" + data[version + 1 :])


@pytest.mark.parametrize(
    ("values", "record", "complaint"),
    [
        ([], {"kind": "run", "at": 0}, "no beginning"),
        ([[0] * 10**5], {"kind": "open", "messages": [msgpack.ExtType(3, bytes(4))] * 5000}, "1,000 times"),
    ],
)
def test_an_export_made_by_hand_is_refused(values, record, complaint):
    body = msgpack.packb([[], [msgpack.packb(value) for value in values], [msgpack.packb(record)]])
    row = b"\1" + zlib.crc32(body).to_bytes(4) + body
    with pytest.raises(DamagedJournalError, match=complaint):
        Recording.from_export(b"greenroom journal\0" + msgpack.packb(["t", [row]]))


async def test_a_writer_that_only_seemed_dead_is_fenced(tmp_path):
    async with open_store(tmp_path / "runs.db") as old:
        await ticket(old, "t")
        (tmp_path / "twin.db").symlink_to("runs.db")
        async with open_store(tmp_path / "twin.db") as twin, Conversation(Desk().team(), old, "t") as zombie:
            with pytest.raises(ConversationBusyError):
                await ticket(twin, "t")
            await twin.break_lock("t")
            with pytest.raises(ConversationBusyError, match="someone else"):
                await zombie.run(task="again")


async def test_many_conversations_at_once_stay_apart(store):
    async with anyio.create_task_group() as group:
        for number in range(50):
            group.start_soon(ticket, store, f"t{number}")
    assert [(each.status, each.turns) for each in await store.conversations()] == [("idle", 2)] * 50
    assert await transcript(store, "t0") == await transcript(store, "t49")


@dataclass
class Add:
    amount: int


class Counter(RoutedAgent):
    durable = True
    total = 0

    @rpc
    async def add(self, message: Add, ctx: MessageContext) -> int:
        self.total += message.amount
        return self.total

    async def save_state(self):
        return {"total": self.total}

    async def load_state(self, state):
        self.total = state["total"]


async def test_a_durable_actor_carries_on_in_another_runtime(store):
    for expected in (2, 4):
        runtime = LocalRuntime(store=store)
        await Counter.register(runtime, "counter", Counter)
        runtime.start()  # and never closed, as in a crash
        assert await runtime.send_message(Add(2), AgentId("counter", "a")) == expected


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_store_that_cannot_be_opened_says_why(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    cases = [
        (tmp_path / "notes.txt", {}, "not a database"),
        (tmp_path / "no" / "folder.db", {}, "folder.db"),
        (tmp_path / "typo.db", {"create": False}, "no store"),
        ("mysql://user:secret@127.0.0.1/db", {}, "sqlite:///"),
        (f"postgresql://user:secret@127.0.0.1:{free_port()}/db", {}, "PostgreSQL failed"),
    ]
    for where, options, complaint in cases:
        with pytest.raises(StoreError, match=complaint) as caught:
            await open_store(where, **options).__aenter__()
        assert "secret" not in str(caught.value)
    assert not (tmp_path / "typo.db").exists()
