"""Conversations in real processes that are killed, that race, and whose store fails under them.

GREENROOM_CRASH_POINTS sets how many times each store's run is killed. The full test is 200.
"""

import os
import random
import re
import resource
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from greenroom.state import open_store
from greenroom.teams import Conversation, replay
from support.crash import TASK, Events, Processes
from support.desk import Desk, transcript
from support.postgres import Postgres

POINTS = int(os.environ.get("GREENROOM_CRASH_POINTS", "12"))
APPROVAL = {"needs_approval": True}
TEAMS = [{}, {"needs_approval": True, "person": True, "stream": True}]
CALLS = Counter(model=4, look_up=1, refund=1, email=1)
# Seeds take these in turn, so that the few lines of a commit or a tool get their share of the points.
ZONES = ["sqlite in a thread|postgres", "support.desk", "greenroom.state", "greenroom.teams", "greenroom"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def processes():
    with Processes() as processes:
        yield processes


@pytest.fixture
def events(tmp_path):
    return Events(tmp_path / "events")


def choose_point(seed, counts):
    """A module, and which of the calls and returns in it is to be the process's last."""
    rng, zone = random.Random(seed), ZONES[seed % len(ZONES)]
    modules = sorted(module for module in counts if re.search(zone, module))
    [module] = rng.choices(modules, [counts[module] ** 0.5 for module in modules])
    return module, rng.randint(1, counts[module])


def settled(calls):
    """How many of the calls that were started must have been committed, going by their order alone."""
    last_model = max((at for at, name in enumerate(calls) if name == "model"), default=0)
    return last_model + (last_model < len(calls) - 1)


async def assert_whole(location, id, team, *lives):
    """The conversation is as if nothing had happened, holds all that was shown, and paid once."""
    async with open_store(":memory:") as store:
        async with Conversation(Desk().team(**team), store, id) as chat:
            await chat.run(task=TASK)
            while chat.waiting:
                [ask] = chat.waiting
                await chat.answer(ask.id, True if ask.kind == "approval" else "Thank you")
                await chat.run()
        uninterrupted = await transcript(store, id)
    async with open_store(location) as store:
        assert await transcript(store, id) == uninterrupted
        recording = await store.read(id)
    assert recording.status == "idle"
    shown = [m for life in lives for m in life.of("shown") if m["type"] != "ModelClientStreamingChunkEvent"]
    assert shown == [each.message for each in recording.transcript if each.message in shown]
    assert len({key for life in lives for key in life.of("key")}) == 1
    return recording


@pytest.mark.timeout(120 + 5 * POINTS)
async def test_a_run_that_is_killed_at_any_point_resumes_whole(processes, location, tmp_path):
    def job(name, team):
        # A SQLite file of its own, so that a point can fall while the store is being created.
        own = location if "://" in location else f"{location}.{name}"
        return {"location": own, "id": name, "team": team}

    counts = []
    for number, team in enumerate(TEAMS):
        whole = Events(tmp_path / f"whole{number}")
        assert processes.run(**job(f"whole{number}", team), events=whole, trace=True) == 0
        assert Counter(whole.of("call")) == CALLS
        counts += whole.of("counts")

    stages = Counter()
    for seed in count():
        if stages.total() == POINTS:
            break
        team, point = TEAMS[seed % 2], choose_point(seed, counts[seed % 2])
        print("seed", seed, point)
        this = job(f"seed{seed}", team)
        first, second = Events(tmp_path / f"first{seed}"), Events(tmp_path / f"second{seed}")
        code = processes.run(**this, events=first, kill_at=point)
        if code == 0:  # commits were grouped otherwise, and the run ended just short of the point
            assert seed < 2 * POINTS
            continue
        assert code == -signal.SIGKILL
        assert processes.run(**this, events=second, count=True) == 0

        recording = await assert_whole(this["location"], this["id"], team, first, second)
        done = max(second.of("committed")[0], settled(first.of("call")))
        assert len(second.of("call")) <= CALLS.total() - done
        replayed = Desk().team(**team)
        await replay(replayed, recording)
        assert await replayed.save_state() == recording.state_at()
        stages[len(first.of("call")), done] += 1
    print("kills by calls started and committed:", sorted(stages.items()))
    assert len(stages) >= min(POINTS // 4, 10)


async def test_a_refund_that_is_killed_once_paid_runs_again_with_its_key(processes, location, events):
    job = {"location": location, "id": "t", "team": {}, "events": events}
    processes.start({**job, "stall_in": "refund"})
    os.kill(*events.wait_for("stalled"), signal.SIGKILL)
    assert processes.wait() == [-signal.SIGKILL]
    assert processes.run(**job) == 0
    assert len(events.of("key")) == 2
    await assert_whole(location, "t", {}, events)


async def wait_for_approval(processes, location, events):
    job = {"location": location, "id": "t", "team": APPROVAL, "events": events}
    assert processes.run(**job, answering=False) == 0
    async with open_store(location) as store:
        [ask] = (await store.read("t")).waiting
    assert "refund" not in events.of("call")
    return job, ask


async def test_two_processes_that_answer_one_ask_at_once_cause_one_refund(processes, location, events):
    job, ask = await wait_for_approval(processes, location, events)
    processes.start(*[{**job, "race_for": ask.id}] * 2)
    assert sorted(processes.wait()) == [0, 1]
    [error] = events.of("error")
    assert error.startswith("AlreadyAnsweredError")
    assert len(events.of("answered")) == 1
    assert Counter(events.of("call")) == CALLS
    await assert_whole(location, "t", APPROVAL, events)


async def test_a_deploy_while_an_approval_waits_causes_one_refund(processes, location, events):
    job, _ = await wait_for_approval(processes, location, events)
    assert processes.run(**job | {"team": {**APPROVAL, "system": "You handle refunds, briefly."}}) == 0
    assert Counter(events.of("call")) == CALLS
    await assert_whole(location, "t", APPROVAL, events)


async def fail_and_resume(processes, location, events, outage):
    """Run into `outage` in the middle of the refund, resume after it, and return the error."""
    job = {"location": location, "id": "t", "team": {}, "events": events}
    processes.start({**job, "stall_in": "refund"})
    with ExitStack() as stack:
        try:
            stack.enter_context(outage(*events.wait_for("stalled")))
        finally:
            events.add("go")
            codes = processes.wait()
    assert codes == [1]
    assert processes.run(**job) == 0
    await assert_whole(location, "t", {}, events)
    calls = Counter(events.of("call"))
    assert (calls["model"], calls["look_up"]) == (4, 1)
    [error] = events.of("error")
    return error


async def test_a_postgres_restart_gives_a_clear_error_and_loses_nothing(processes, events):
    @contextmanager
    def down(pid):
        server.stop()
        yield
        server.start()

    with Postgres() as server:  # its own, so that no other test sees the restart
        error = await fail_and_resume(processes, server.new_database(), events, down)
    assert error.startswith("StoreError: PostgreSQL failed: ")


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 1 MB, or None where this user may not mount one."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True
    ).returncode:
        yield None
    else:
        yield disk
        subprocess.run(["umount", disk], check=True)


async def test_a_full_disk_gives_a_clear_error_and_loses_nothing(processes, events, small_disk):
    @contextmanager
    def full(pid):
        with suppress(OSError):
            (small_disk / "ballast").write_bytes(bytes(2**21))
        yield
        (small_disk / "ballast").unlink()

    if small_disk is None:
        pytest.skip("cannot mount a tmpfs; the file size limit stands in for it")
    location = str(small_disk / "runs.db")
    error = await fail_and_resume(processes, location, events, full)
    assert error == f"StoreError: The store {location} failed: database or disk is full"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_a_file_size_limit_gives_a_clear_error_and_loses_nothing(processes, events, tmp_path):
    location = str(tmp_path / "runs.db")

    @contextmanager
    def limited(pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, [Path(f"{location}-wal").stat().st_size] * 2)
        yield

    error = await fail_and_resume(processes, location, events, limited)
    assert error.startswith(f"StoreError: The store {location} failed: ")
