"""Wrote `samples/` with release 0.2.0. They stand for users' data, so never write them with later code.

It needs PostgreSQL, nats-server and the `dev` extra. From the root of this repository:

    git worktree add build/released 06114ee
    PYTHONPATH=build/released/src:tests .venv/bin/python tests/released/v0_2/write_samples.py
"""

import asyncio
import json
import logging
import shutil
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from released.write_samples import (
    ABANDON,
    CHARGE,
    REFUND,
    Faulty,
    answer,
    effects_in,
    fail,
    hang,
    in_process,
    kill,
    read_streams,
    run,
)

import greenroom.runtime
from greenroom.runtime import AgentId, TopicId
from greenroom.state import Approval, open_store
from greenroom.teams import Conversation, RetryPolicy
from support.cluster import eventually
from support.nats import Nats
from support.postgres import Postgres, find_binaries
from support.released import OutOfStock
from support.released_0_2 import (
    FAR_OFF,
    NOON,
    ORDER,
    PAY,
    VISITS,
    WRITTEN,
    Consult,
    Guest,
    Member,
    Note,
    Pay,
    Relay,
    Shop,
    Visit,
    open_runtime,
    register_host,
    register_tills,
)

RELEASE = "06114ee"
SAMPLES = Path(__file__).with_name("samples")


class FaultyShop(Faulty, Shop):
    pass


async def dawdle(world):
    """So that steps end in another order than they began."""
    await asyncio.sleep(0.2)


async def kill_last(world):
    """Once the calls beside this one have committed. If they had not, the tests would see them repeat."""
    await asyncio.sleep(1)
    await kill(world)


async def refuse(world):
    raise OutOfStock("no teapots")


OUT_OF_ORDER = {("draw(6)", 1): dawdle, ("tape(1)", 1): dawdle}

# Conversations


def signal(value):
    return lambda chat: chat.signal("carrier", value), None, False


def killed(task, faults):
    return run(task, faults)[0], faults, True


TRACK = run("Track order 7")
# Each conversation's kind of team, and what is done to it, each in a process of its own.
CONVERSATIONS = {
    "approval": ("tracking", REFUND),
    "edited": ("tracking", REFUND, answer(Approval(True, by="ann", arguments={"order": 8}))),
    "declined": ("tracking", REFUND, answer(Approval(False, by="ann", reason="Too late"))),
    "abandoned": ("tracking", REFUND, ABANDON),
    "failed": ("tracking", run("Ship order 7", {("clerk", 2): fail})),
    "signal": ("tracking", TRACK),
    "second-signal": ("tracking", TRACK, signal({"left": NOON}), run()),
    "early-signal": (
        "tracking",
        signal({"left": NOON}),
        signal("Here"),
        killed("Track order 7", {("book(7)", 1): kill}),
    ),
    "expired-signal": ("tracking", run("Chase order 7")),
    "ask-in-tool": ("tracking", run("Escalate order 7")),
    "killed-in-tool-step": ("tracking", run("Ship order 7", {("ship(7)", 1): kill})),
    "input": ("person", run("Find order 7")),
    "outcome": ("desk", CHARGE, run()),
    "agent-tool": ("desk", run("Delegate order 7")),
    "killed-in-parallel": (
        "desk",
        killed("Rush order 7", {("ship(7)", 1): kill_last, ("notify(7)", 1): hang}),
    ),
    "killed-in-workbench": ("workbench", run("Buy order 7", {("add(7)", 2): kill})),
    "killed-in-nested": ("nested", run("Ship order 7", {("ship(7)", 1): kill})),
    "killed-in-inner-step": ("steps", run("Pack order 7", {("label(8)", 2): kill})),
    "killed-after-values": ("values", run("Sort order 7", {**OUT_OF_ORDER, ("ship(7)", 1): kill})),
    "killed-in-gather": ("values", killed("Sort order 7", {**OUT_OF_ORDER, ("tape(2)", 1): kill_last})),
}
EXPORTED = "killed-after-values"


async def act_on(location, id, team, act):
    async with open_store(location) as store, Conversation(team, store, id, label="own") as chat:
        await act(chat)


async def facts_of(location, id):
    async with open_store(location) as store:
        recording = await store.read(id)
    return {
        "status": recording.status,
        "turns": recording.turns,
        "waiting": [
            [ask.id, ask.kind, ask.prompt, ask.expires and str(ask.expires)] for ask in recording.waiting
        ],
        "messages": [shown.message["id"] for shown in recording.transcript],
    }


def write_conversations(location, folder):
    facts = {}
    for id, (kind, *acts) in CONVERSATIONS.items():
        (log := folder / id).touch()
        for act, faults, dies in acts:
            in_process(act_on, location, id, FaultyShop(log, faults).team(kind), act, dies=dies)
        facts[id] = {"team": kind, **asyncio.run(facts_of(location, id)), **effects_in(log)}
    return facts


async def write_export(location):
    async with open_store(location) as store:
        (SAMPLES / f"{EXPORTED}.journal").write_bytes((await store.read(EXPORTED)).export())


# Actors and hosted conversations. Each function is one process, and its name is its actors' type or its team.


def once_all_is_sent(sent):
    async def fault(world):
        await sent.wait()
        await kill_last(world)

    return fault


async def half_handled(runtime, shop, name):
    """A request that is cut off, with publishes waiting behind it."""
    begun, sent = asyncio.Event(), asyncio.Event()

    async def cut_off(world):
        begun.set()
        await once_all_is_sent(sent)(world)

    await register_tills(runtime, name, shop({**OUT_OF_ORDER, ("ship(7)", 1): cut_off}))
    await runtime.send_message(Note("opened"), AgentId(name, "alice"))
    request = asyncio.create_task(runtime.send_message(ORDER, AgentId(name, "alice"), message_id="order-7"))
    await begun.wait()
    for text in "one", "two":
        await runtime.publish_message(Note(text), TopicId(name, "alice"))
    sent.set()
    await request


async def in_gather(runtime, shop, name):
    await register_tills(runtime, name, shop({**OUT_OF_ORDER, ("tape(2)", 1): kill_last}))
    await runtime.publish_message(ORDER, TopicId(name, "alice"))
    await hang(None)


async def in_request(runtime, shop, name):
    await register_tills(runtime, name, shop({("file(0)", 1): kill}))
    await runtime.send_message(Relay(["bob"]), AgentId(name, "alice"))


async def came_back(runtime, shop, name):
    await register_tills(runtime, name, shop({("file(2)", 1): kill}))
    await runtime.send_message(Relay(["bob", "alice"]), AgentId(name, "alice"))


async def in_agent(runtime, shop, name):
    await register_tills(runtime, name, shop({("ship(7)", 1): kill}))
    await runtime.send_message(Consult("Ship order 7"), AgentId(name, "alice"))


async def receipts(runtime, shop, name):
    await register_tills(runtime, name, shop({("charge(8)", 1): refuse}))
    await runtime.send_message(ORDER, AgentId(name, "alice"), message_id="order-7")
    await runtime.send_message(PAY, AgentId(name, "alice"), message_id="pay-7")
    with suppress(OutOfStock):
        await runtime.send_message(Pay(order=8), AgentId(name, "bob"), message_id="pay-8")
    await runtime.publish_message(
        PAY.model_copy(update={"order": 9}), TopicId(name, "carol"), message_id="pay-9"
    )
    for key in "audit", "carol":
        await runtime.send_message(Note("read"), AgentId(name, key))


async def dead_letter(runtime, shop, name):
    await register_tills(runtime, name, shop({("charge(7)", 1): refuse}))
    await runtime.publish_message(PAY, TopicId(name, "alice"))
    await runtime.send_message(Note("next"), AgentId(name, "alice"))


async def schedules(runtime, shop, name):
    await register_tills(runtime, name, shop())
    alice, bob = AgentId(name, "alice"), AgentId(name, "bob")
    runtime.send_later(3600, Note("later"), alice)
    await runtime.schedule("missed", Note("missed"), alice, after=timedelta(days=3))
    await runtime.schedule("new year", Note("new year"), alice, cron="0 9 1 1 *", timezone="Europe/Paris")
    await runtime.schedule("pay", PAY, bob, at=FAR_OFF)
    await runtime.schedule(
        "daily", Note("daily"), bob, at=FAR_OFF + timedelta(hours=1), every=timedelta(days=1)
    )
    for unwanted in "dropped", "replaced":
        await runtime.schedule(unwanted, Note(unwanted), bob, at=FAR_OFF)


async def patched(runtime, shop, name):
    await Member.register(runtime, name, Member)
    await Guest.register(runtime, "guest", Guest)
    for number in range(VISITS):
        await runtime.send_message(Visit(number), AgentId(name, "tenant 7/é.*"))
    await runtime.send_message(Visit(1), AgentId("guest", "bob"))


async def unread(runtime, shop, name):
    """A worker that has come and gone, so that the type and its subscription are known."""
    await register_tills(runtime, name, shop())


async def post_unread(runtime, shop, name):
    """On a cluster, a client's mail for a type with no worker. The client dies as it waits for a reply."""
    for key in "alice", "bob":
        for text in "one", "two":
            await runtime.publish_message(Note(text), TopicId(name, key))
    await asyncio.gather(
        runtime.send_message(PAY, AgentId(name, "alice"), message_id="pay-7"), kill_last(None)
    )


async def send_first(host, id, task):
    await host.send(id, task, owner="acme", context={"user": "u-17"}, idempotency_key="first")


async def until_heard(runtime, id, status):
    async def has_heard():
        state = (await runtime.store.actors.read(AgentId("listener", id))).state
        return state and state["heard"][-1][0] == status

    await eventually(has_heard)


async def hosted_queue(runtime, shop, name):
    host = await register_host(runtime, name, shop())
    await send_first(host, name, "Refund order 7")
    await host.wait(name)
    await host.send(name, "Find order 8", idempotency_key="second")
    await host.send(name, "Ship order 9")
    await until_heard(runtime, name, "waiting")


async def hosted_killed(runtime, shop, name):
    sent = asyncio.Event()
    host = await register_host(runtime, name, shop({("ship(7)", 1): once_all_is_sent(sent)}))
    await send_first(host, name, "Ship order 7")
    await host.send(name, "Find order 8", idempotency_key="second")
    sent.set()
    await hang(None)


async def hosted_signal(runtime, shop, name):
    host = await register_host(runtime, name, shop())
    await send_first(host, name, "Track order 7")
    await host.wait(name)
    await host.signal(name, "carrier", {"left": NOON}, idempotency_key="left")
    await host.wait(name)
    await until_heard(runtime, name, "waiting")


async def hosted_retry(runtime, shop, name):
    host = await register_host(runtime, name, shop({("clerk", 2): fail}), retry=RetryPolicy(delay=3600))
    await send_first(host, name, "Ship order 7")
    await until_heard(runtime, name, "retrying")


KILLED = [half_handled, in_gather, in_request, came_back, in_agent, hosted_killed, post_unread]
HOSTED = [hosted_queue, hosted_killed, hosted_signal, hosted_retry]
ACTORS = [half_handled, in_gather, in_request, came_back, in_agent, receipts, dead_letter, schedules, patched]


async def work(location, nats_url, function, log):
    async with open_store(location) as store, open_runtime(store, nats_url) as runtime:
        await function(runtime, partial(FaultyShop, log), log.name)


def write_actors(location, folder, nats_url=None):
    facts = {}
    for function in [*ACTORS, *HOSTED, *([unread, post_unread] if nats_url else [])]:
        name = function.__name__.removeprefix("post_")
        (log := folder / name).touch()
        in_process(work, location, nats_url, function, log, dies=function in KILLED)
        facts[name] = effects_in(log) | (asyncio.run(facts_of(location, name)) if function in HOSTED else {})
    return facts


# Files


def write_json(name, entries):
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (SAMPLES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def write_dump(name, location):
    command = [find_binaries() / "pg_dump", "--no-owner", "--no-privileges", "--inserts", location]
    lines = subprocess.check_output(command, text=True).splitlines()
    # Without psql's own commands, any client can run it.
    lines = [line for line in lines if line and not line.startswith(("--", "\\"))]
    (SAMPLES / f"{name}.sql").write_text("\n".join(lines) + "\n")


def write_sqlite(folder):
    path = folder / "store.db"
    write_json("sqlite", write_conversations(path, folder) | write_actors(path, folder))
    in_process(write_export, path)
    assert not path.with_name("store.db-wal").exists(), "the file does not hold every commit"
    shutil.copy(path, SAMPLES / "store.sqlite")


def write_postgres(folder, location):
    write_json("postgres", write_conversations(location, folder) | write_actors(location, folder))
    write_dump("postgres", location)


def write_cluster(folder, location):
    with Nats("-js") as nats:
        write_json("nats", write_actors(location, folder, nats.url))
        write_json("jetstream", {each["config"]["name"]: each for each in asyncio.run(read_streams(nats))})
    write_dump("nats", location)


def main():
    source = Path(greenroom.runtime.__file__).resolve().parent
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=source)
    assert commit.decode().strip() == RELEASE, f"{source} is not the release"
    logging.getLogger("greenroom").addHandler(logging.NullHandler())
    clock, offset = time.time, WRITTEN.timestamp() - time.time()
    time.time = lambda: clock() + offset
    with Postgres() as server:
        for write in (
            write_sqlite,
            partial(write_postgres, location=server.new_database()),
            partial(write_cluster, location=server.new_database()),
        ):
            with TemporaryDirectory() as folder:
                write(Path(folder))


if __name__ == "__main__":
    main()
