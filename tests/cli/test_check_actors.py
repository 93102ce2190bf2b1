"""`greenroom check --actors`, and what `greenroom actors` does with those that wait."""

import asyncio
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from greenroom import LocalRuntime, open_store
from support.cli import cli, folder  # noqa: F401

APP = """
import asyncio
from dataclasses import dataclass

from greenroom import Actor, TopicId, handler, patched, query, sleep, step, wait_for

@dataclass
class State:
    count: int = 0

@step
async def do(what: str) -> str:
    with open("effects", "a") as file:
        print(what, file=file)
    return what

@step
async def hang() -> None:
    await do("hang")
    await asyncio.Event().wait()

class Claim(Actor[State]):
    indexed = ("count",)

    @handler
    async def submit(self, amount: int) -> None:
        self.state.count += 1
        await do(f"reserve {self.state.count}")
        await Claim.ref(self, "ledger").note("reserved")
        await self.publish_message("reserved", TopicId("news", "all"))
        try:
            await wait_for("document", timeout=86400)
        finally:
            await do("release")
        raise KeyError("no such document")

    @handler
    async def fan_out(self) -> None:
        async def part(name):
            await do(name)
            await wait_for(name)
        await asyncio.gather(part("left"), part("right"))

    @handler
    async def work(self) -> None:
        await do("begin")
        await hang()

    @handler
    async def note(self, line: str) -> None:
        self.state.count += 1

async def register(runtime):
    await Claim.register(runtime, "claim")

async def nothing(runtime):
    pass
"""


def with_app(scenario):
    async def main():
        app = runpy.run_path("app.py")
        async with open_store("runs.db") as store, asyncio.timeout(60):
            runtime = LocalRuntime(store=store, shutdown_timeout=0.2)
            await app["register"](runtime)
            runtime.start()
            try:
                return await scenario(store, runtime, lambda key: app["Claim"].ref(runtime, key))
            finally:
                await runtime.close()

    return asyncio.run(main())


async def until(store, ref, condition):
    while not condition(await store.actors.read(ref.id)):
        await asyncio.sleep(0.01)


@pytest.fixture(autouse=True)
def actors(tmp_path, monkeypatch):
    async def scenario(store, runtime, claim):
        await claim("waits").submit.send(5)
        await claim("fans").fan_out.send()
        await claim("fans").note.send("queued")
        for key in "waits", "fans":
            await until(store, claim(key), lambda actor: actor.waiting)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GREENROOM_STORE", "runs.db")
    Path("app.py").write_text(APP)
    with_app(scenario)


def everything():
    with closing(sqlite3.connect("runs.db")) as database:
        return list(database.iterdump()), Path("effects").read_text()


def stuck_after(old="", new=""):
    assert old in APP
    Path("new.py").write_text(APP.replace(old, new))
    before = everything()
    ended = cli("check", "--actors", "new.py:register", "--store", "runs.db", "--json")
    assert everything() == before
    stuck = {each["id"]: each["problem"] for each in ended.json["actors"]["stuck"]}
    assert ended.code == bool(stuck)
    return stuck


RESERVE = '        await do(f"reserve {self.state.count}")\n'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ('"release"', '"let go"'),
        (RESERVE, f'        if await patched("fraud"):\n            await do("fraud")\n{RESERVE}'),
        ("        try:\n", '        await do("remind")\n        try:\n'),
        ("await do(name)", 'await asyncio.sleep(0.1 * (name == "right")); await do(name)'),
    ],
)
def test_code_that_keeps_to_the_records_passes(old, new):
    assert stuck_after(old, new) == {}


@pytest.mark.parametrize(
    ("old", "new", "keys", "words"),
    [
        (RESERVE, f'        await do("fraud")\n{RESERVE}', ["waits"], "DivergenceError"),
        ('        await Claim.ref(self, "ledger").note("reserved")\n', "", ["waits"], "no longer called"),
        (RESERVE, f"{RESERVE}        1 / 0\n", ["waits"], "ZeroDivisionError"),
        (', part("right")', "", ["fans"], "DivergenceError"),
        ("line: str", "line: str, author: str", ["fans", "waits"], ""),
        ("def fan_out", "def spread", ["fans"], "no handler that takes fan_out()"),
        ("[State]):\n", "[State]):\n    version = 2\n", ["ledger", "waits"], "has no upgrade"),
    ],
)
def test_code_that_would_strand_an_actor_is_named(old, new, keys, words, impatient):
    stuck = stuck_after(old, new)
    assert {f"claim/{key}" for key in keys} <= stuck.keys()
    assert all(words in problem for problem in stuck.values())
    assert ("claim/ledger" in stuck) == ("ledger" in keys)


def test_a_handler_that_a_stop_cut_off_is_followed_and_its_step_is_not_made():
    async def scenario(store, runtime, claim):
        await claim("busy").work.send()
        await until(store, claim("busy"), lambda _: "hang" in Path("effects").read_text())

    with_app(scenario)
    assert stuck_after() == {}
    assert list(stuck_after('"begin"', '"set out"')) == ["claim/busy"]


def test_check_says_what_it_has_not_checked():
    assert "Checked 3 actors: all" in cli("check", "--actors", "app:register", "--store", "runs.db").ok().err
    assert "not checked: claim" in cli("check", "--actors", "app:nothing", "--store", "runs.db").ok().err
    assert "--actors" in cli("check", "--store", "runs.db").failed(2)


def test_an_operator_sees_a_wait_and_gives_up_a_parked_message():
    async def park(store, runtime, claim):
        await runtime.signal(claim("waits").id, "document", None)
        await until(store, claim("waits"), lambda actor: actor.dead_letters)

    async def go_on(store, runtime, claim):
        await claim("waits").note("next")
        return (await store.actors.read(claim("waits").id)).state

    def actors(*args):
        return cli("actors", *args, "--store", "runs.db")

    assert "signal  Waiting for the signal 'document'  until 2" in actors("claim/waits").ok().out
    assert actors("claim/waits", "--json").json["waiting"][0]["signal"] == "document"
    with_app(park)
    assert "(parked) KeyError" in actors("--dead").ok().out
    assert "(parked) KeyError" in actors("claim/waits").ok().out
    assert "neither parked nor waiting" in actors("claim/ledger", "--give-up").failed(2)
    assert "needs one actor" in actors("claim", "--give-up").failed(2)
    actors("claim/waits", "--give-up").ok()
    assert with_app(go_on) == {"count": 2}
    assert "(parked)" not in actors("--dead").ok().out


def test_an_operator_finds_actors_and_acts_on_all_that_match():
    def actors(*args):
        return cli("actors", *args, "--store", "runs.db")

    async def settle(store, runtime, claim):
        await runtime.advance_clock(0)

    def statuses(*args):
        return {each["id"]: each["status"] for each in actors(*args, "--json").ok().json}

    assert statuses("--where", "count=1") == {"claim/ledger": "idle", "claim/waits": "waiting"}
    assert (
        "fan_out: Waiting for the signal 'left', and 1 other wait" in actors("--status", "waiting").ok().out
    )
    assert "more than these 2" in actors("--limit", "2").ok().err
    assert "'cuont' among its indexed fields: count" in actors("--where", "cuont=1").failed(2)
    assert "or a search and --all" in actors("--status", "waiting", "--cancel").failed(2)
    assert "Signalled 2 actors" in actors("--status", "waiting", "--signal", "document=7", "--all").ok().out
    with_app(settle)
    assert [(each["status"], each["actors"]) for each in actors("--counts", "--json").json] == [
        ("parked", 1),
        ("waiting", 1),
    ]
    assert "submit: KeyError: 'no such document'" in actors("--status", "stuck").ok().out
    assert "Waiting for the signal 'document'  answered 7 at 2" in actors("claim/waits").ok().out
    assert "Queued 1 message" in actors("--status", "stuck", "--retry", "all").ok().out
    actors("claim/fans", "--cancel").ok()
    with_app(settle)
    assert statuses() == {"claim/fans": "idle", "claim/ledger": "idle", "claim/waits": "parked"}
    pruned = cli("prune", "--older-than", "0s", "--actors", "claim", "--store", "runs.db").ok().out
    assert pruned.split() == ["claim/fans"]  # the parked claim may yet ask for the ledger's reply
