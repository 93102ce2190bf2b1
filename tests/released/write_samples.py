"""Wrote `samples/` with release 0.1.0. They stand for users' data, so never write them with later code.

It needs PostgreSQL, nats-server and the `dev` extra. From the root of this repository:

    git worktree add build/released f085196 && make -C build/released view
    PYTHONPATH=build/released/build/view:tests .venv/bin/python tests/released/write_samples.py
"""

import asyncio
import json
import logging
import os
import shutil
import signal
import subprocess
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import httpx2

import greenroom.runtime
from greenroom.agents import ToolCallEvent
from greenroom.agents.models import ModelUnavailableError
from greenroom.runtime import AgentId, LocalRuntime, TopicId, try_get_known_serializers_for_type
from greenroom.runtime.cluster import NatsRuntime
from greenroom.service import create_app
from greenroom.state import open_store
from greenroom.teams import AgentError, Conversation
from support.nats import Nats
from support.postgres import Postgres, find_binaries
from support.released import (
    EXPORTED,
    IN_POSTGRES,
    ODD_KEY,
    TIMEOUT,
    Account,
    Guest,
    Note,
    Pay,
    World,
    carry_on,
    gist,
    plain_team,
)

RELEASE = "f085196"
SAMPLES = Path(__file__).with_name("samples")


class Faulty(World):
    """`faults` maps a call or a model's name, and which of its runs it is, to what happens then."""

    def __init__(self, log, faults=None):
        super().__init__()
        self._log, self._faults, self._counts = log, faults or {}, Counter()

    async def begin(self, call):
        self._counts[call] += 1
        if "(" in call:
            self._note("began", *self.effects[-1])
        if fault := self._faults.get((call, self._counts[call])):
            await fault(self)

    def end(self, call, key):
        self._note("ended", call, key)

    def _note(self, *entry):
        with self._log.open("a") as file:
            print(json.dumps(entry), file=file)


async def kill(world):
    os.kill(os.getpid(), signal.SIGKILL)


async def hang(world):
    await asyncio.Event().wait()


async def fail(world):
    raise ModelUnavailableError("The server is down")


async def stop(world):
    world.stop.set()


def kill_after_tools(count):
    """A tool's event is logged straight after its commit."""

    def hear(record):
        nonlocal count
        count -= isinstance(record.msg, ToolCallEvent)
        if not count:
            os.kill(os.getpid(), signal.SIGKILL)

    logger = logging.getLogger("greenroom.events")
    logger.setLevel(logging.INFO)
    logger.addFilter(hear)


def run(task=None, faults=None, *, tools_to_kill=0):
    async def act(chat):
        if tools_to_kill:
            kill_after_tools(tools_to_kill)
        with suppress(AgentError):
            await chat.run(task=task)

    return act, faults, bool(tools_to_kill) or kill in (faults or {}).values()


def run_out_of_time(task):
    clock, passed = time.monotonic, [0]

    async def wait(world):
        passed[0] = TIMEOUT

    async def act(chat):
        with patch("time.monotonic", lambda: clock() + passed[0]):
            assert "Timeout" in (await chat.run(task=task)).stop_reason

    return act, {("greeter", 1): wait}, False


def answer(value):
    return lambda chat: chat.answer(chat.waiting[0].id, value), None, False


ABANDON = Conversation.abandon, None, False
REFUND, CHARGE = run("Refund order 7"), run("Charge order 7", {("charge(7)", 1): kill})
FORKS = {"forked": 3, "killed-in-fork": 1}  # the turn of `finished` that each starts from

# Each conversation's kind of team, and what is done to it, each in a process of its own.
CONVERSATIONS = {
    "finished": (
        "desk",
        run("Review order 1"),
        run_out_of_time("Find order 2"),
        run(None, {("look_up(2)", 1): stop}),
        run(),
    ),
    "forked": ("desk", run("Ship order 3")),
    "failed": ("desk", run("Ship order 7", {("clerk", 2): fail})),
    "approval": ("desk", REFUND),
    "approved": ("desk", REFUND, answer(True)),
    "declined": ("desk", REFUND, answer(False)),
    "input": ("person", run("Find order 7")),
    "input-answered": ("person", run("Find order 7"), answer("No, thank you.")),
    "outcome": ("desk", CHARGE, run()),
    "outcome-answered": ("desk", CHARGE, run(), answer("It went through.")),
    "streaming": ("streaming", REFUND),
    "steps": ("steps", run("Pack order 7")),
    "workbench": ("workbench", run("Buy order 7")),
    "agent-tool": ("desk", run("Delegate order 7")),
    "selector": ("selector", REFUND),
    "nested": ("nested", REFUND),
    "graph": ("graph", REFUND),
    "abandoned": ("desk", REFUND, ABANDON),
    "killed-after-tool": ("desk", run("Ship order 7", tools_to_kill=2)),
    "killed-in-tool": ("desk", run("Ship order 7", {("ship(7)", 1): kill})),
    "killed-in-model": ("desk", run("Ship order 7", {("clerk", 3): kill})),
    "killed-in-parallel": (
        "desk",
        run("Rush order 7", {("ship(7)", 1): hang, ("notify(7)", 1): hang}, tools_to_kill=2),
    ),
    "killed-in-approved": ("desk", REFUND, answer(True), run(None, {("refund(7)", 1): kill})),
    "killed-in-at-most-once": ("desk", CHARGE),
    "killed-in-agent-tool": ("desk", run("Review order 7", {("weigh(7)", 1): kill})),
    "killed-in-step": ("steps", run("Pack order 7", {("label(8)", 2): kill})),
    "killed-in-workbench": ("workbench", run("Buy order 7", {("add(7)", 2): kill})),
    "killed-in-nested": ("nested", run("Ship order 7", {("ship(7)", 1): kill})),
    "killed-in-fork": ("desk", run(None, {("weigh(1)", 1): kill})),
    "killed-after-abandon": ("desk", REFUND, ABANDON, run("Ship order 8", {("ship(8)", 1): kill})),
    "killed: 50% é/1": ("desk", run("Ship order 7", {("ship(7)", 1): kill})),
}


def in_process(function, *args, dies=False):
    if not (pid := os.fork()):
        try:
            asyncio.run(function(*args))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == (-signal.SIGKILL if dies else 0), (code, args)


def effects_in(log):
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    finished = [effect for kind, *effect in entries if kind == "ended"]
    cut_off = [effect for kind, *effect in entries if kind == "began" and effect not in finished]
    return {"finished": finished, "cut_off": cut_off}


def write_json(name, value):
    (SAMPLES / name).write_text(json.dumps(value, indent=1) + "\n")


async def act_on(location, id, team, act):
    async with open_store(location) as store:
        if id in FORKS:
            await store.fork("finished", FORKS[id], to=id)
        async with Conversation(team, store, id, label="desk") as chat:
            await act(chat)


async def describe(location, id, kind):
    """What the release reads in a conversation, and what it does when it carries that on."""
    world = World()
    async with open_store(location) as store:
        before = await store.read(id)
        async with Conversation(world.team(kind), store, id) as chat:
            asked = await carry_on(chat)
        after = await store.read(id)
    return {
        "team": kind,
        "status": before.status,
        "reason": before.reason,
        "turns": before.turns,
        "parent": before.parent,
        "waiting": [asdict(ask) for ask in before.waiting],
        "transcript": [[shown.turn, shown.message] for shown in before.transcript],
        "state": before.state_at(),
        "then": {
            "asked": asked,
            "model_calls": world.model_calls,
            "messages": [gist(shown.message) for shown in after.transcript[len(before.transcript) :]],
            "turns": after.turns,
        },
    }


def write_conversations(sqlite, folder):
    entries = []
    for number, (id, (kind, *acts)) in enumerate(CONVERSATIONS.items()):
        log, copy = folder / f"{number}.log", folder / f"{number}.db"
        for act, faults, dies in acts:
            in_process(act_on, sqlite, id, Faulty(log, faults).team(kind), act, dies=dies)
        asyncio.run(copy_conversations(sqlite, copy, [id]))
        facts = asyncio.run(describe(copy, id, kind)) | effects_in(log)
        lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in facts.items())
        entries.append(f" {json.dumps(id)}: {{\n{lines}\n }}")
    (SAMPLES / "conversations.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


async def copy_conversations(source, target, ids):
    """A copy has the very same rows, so one list of facts serves for both kinds of store."""
    async with open_store(source) as old, open_store(target) as new:
        for id in ids:
            await new.add(await old.read(id))
        heads = [
            [(each.id, each.label, each.status, each.turns) for each in await store.conversations()]
            for store in (old, new)
        ]
        assert set(heads[1]) <= set(heads[0])


async def write_files(sqlite):
    async with open_store(sqlite) as store:
        for id in EXPORTED:
            (SAMPLES / f"{id}.journal").write_bytes((await store.read(id)).export())
    team = World().team("desk")
    await team.run(task="Ship order 1")
    write_json("team-state.json", await team.save_state())
    write_json("team-config.json", plain_team().dump_component().model_dump(mode="json"))


async def write_served(location):
    service = create_app({"front": lambda: World().team("desk")}, store=str(location))
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(service), base_url="http://localhost")
    async with service.lifespan(), client:
        task, key = {"task": "Ship order 7"}, {"Idempotency-Key": "first"}
        (await client.post("/conversations/served/runs", json=task, headers=key)).raise_for_status()
        await client.get("/conversations/served/events?follow=false")
        # A cancel for a conversation that is open elsewhere leaves a note among the actors' states.
        async with open_store(location) as store, Conversation(World().team("desk"), store, "held") as chat:
            await chat.run(task="Refund order 7")
            assert (await client.post("/conversations/held/cancel")).status_code == 409
        await client.delete("/conversations/held")


async def write_local_actors(location):
    async with open_store(location) as store, LocalRuntime(store=store, idle_timeout=60) as runtime:
        await Account.register(runtime, "local", Account)
        await Guest.register(runtime, "guest", Guest)
        for id in AgentId("local", "alice"), AgentId("local", ODD_KEY), AgentId("guest", "bob"):
            for text in "one", str(id):
                await runtime.send_message(Note(text), id)


async def work_until_killed(url, location, log):
    world = Faulty(log, {("ship(7)", 2): kill})
    async with open_store(location) as store, NatsRuntime(url, store=store) as runtime:
        await Account.register(runtime, "account", lambda: Account(world))
        await runtime.publish_message(Note("poison"), TopicId("notes", ODD_KEY))
        for key in ODD_KEY, "alice":
            await runtime.send_message(Note("one"), AgentId("account", key))
        await runtime.send_message(Pay(7), AgentId("account", "alice"))


async def post_with_no_worker(url, location):
    async with open_store(location) as store, NatsRuntime(url, store=store) as client:
        client.add_message_serializer(try_get_known_serializers_for_type(Note))
        for key in "alice", "carol":
            for text in "two", "three":
                await client.publish_message(Note(text), TopicId("notes", key))


async def read_streams(nats):
    async def api(call, **body):
        return await nats.request(f"$JS.API.{call}", json.dumps(body).encode() if body else b"")

    streams = []
    for name in "GREENROOM_MAIL", "GREENROOM_WAKE":
        info = await api(f"STREAM.INFO.{name}")
        consumers = [each["config"] for each in (await api(f"CONSUMER.LIST.{name}"))["consumers"]]
        found = [await api(f"STREAM.MSG.GET.{name}", seq=n + 1) for n in range(info["state"]["last_seq"])]
        messages = [each["message"] for each in found if "message" in each]
        messages = [[each["subject"], each.get("data", "")] for each in messages]
        streams.append({"config": info["config"], "consumers": consumers, "messages": messages})
    return streams


def write_cluster(location, log):
    with Nats("-js") as nats:
        in_process(work_until_killed, nats.url, location, log, dies=True)
        in_process(post_with_no_worker, nats.url, location)
        write_json("cluster.json", {**effects_in(log), "streams": asyncio.run(read_streams(nats))})


def write_dump(location):
    command = [find_binaries() / "pg_dump", "--no-owner", "--no-privileges", "--inserts", location]
    lines = subprocess.check_output(command, text=True).splitlines()
    # Without psql's own commands, any client can run it.
    lines = [line for line in lines if line and not line.startswith(("--", "\\"))]
    (SAMPLES / "store.sql").write_text("\n".join(lines) + "\n")


def main():
    source = Path(greenroom.runtime.__file__).resolve().parent
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=source)
    assert commit.decode().strip() == RELEASE, f"{source} is not the release"
    with TemporaryDirectory() as name, Postgres() as server:
        folder, postgres = Path(name), server.new_database()
        sqlite = folder / "store.db"
        for location in sqlite, postgres:
            in_process(write_served, location)
            in_process(write_local_actors, location)
        write_conversations(sqlite, folder)
        in_process(copy_conversations, sqlite, postgres, IN_POSTGRES)
        in_process(write_files, sqlite)
        write_cluster(postgres, folder / "cluster.log")
        write_dump(postgres)
        assert not (folder / "store.db-wal").exists(), "the file does not hold every commit"
        shutil.copy(sqlite, SAMPLES / "store.sqlite")


if __name__ == "__main__":
    main()
