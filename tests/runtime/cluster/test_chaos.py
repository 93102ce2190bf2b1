"""Three worker processes under five faults. `make chaos` runs it at full size, and times the failovers."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from greenroom.runtime import AgentId, try_get_known_serializers_for_type
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import open_store
from support.chaos_worker import Numbered
from support.cluster import eventually
from support.nats import Proxy
from support.postgres import Postgres

FULL = os.environ.get("GREENROOM_CHAOS") == "full"
ACTORS, MESSAGES, LEASE = (100, 10_000, 5) if FULL else (10, 500, 3)
ROUNDS = MESSAGES // ACTORS // 5  # for each fault


class Worker(ExitStack):
    def __init__(self, name, nats, location):
        super().__init__()
        self.name, self.proxy = name, self.enter_context(Proxy(port := urlsplit(location).port))
        location = location.replace(f":{port}/", f":{urlsplit(self.proxy.url).port}/")
        command = [sys.executable, "-m", "support.chaos_worker", name, nats.url, location, str(LEASE)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = self.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes))
        self.callback(self.process.kill)

    async def ready(self):
        assert await asyncio.to_thread(self.process.stdout.readline) == b"ready\n"


class Traffic:
    def __init__(self, client):
        self.client, self.calls, self.number = client, [], 0
        self.replies = {str(key): [] for key in range(ACTORS)}  # of (number, position, worker, time)

    async def send(self, rounds):
        """One message to every actor for each round, without waiting for the replies."""
        for _ in range(rounds):
            self.calls += [asyncio.ensure_future(self._ask(key, self.number)) for key in self.replies]
            self.number += 1
            await asyncio.sleep(0.4 if FULL else 0.1)

    async def _ask(self, key, number):
        reply = await self.client.send_message(Numbered(number), AgentId("front", key), timeout=100)
        self.replies[key].append((number, *reply))

    async def settle(self):
        await asyncio.gather(*self.calls)

    def owners(self):
        return {key: max(replies)[2] for key, replies in self.replies.items()}

    def failover(self, victim, keys, since):
        """Seconds until the last of these actors had handled a message on another worker."""
        elsewhere = [[at for *_, by, at in self.replies[key] if by != victim and at > since] for key in keys]
        return max(map(min, elsewhere)) - since


@pytest.mark.timeout(600)
async def test_no_message_is_lost_doubled_or_reordered(nats):
    with Postgres() as postgres, ExitStack() as stack:
        location, failovers = postgres.new_database(), {}
        workers = {name: stack.enter_context(Worker(name, nats, location)) for name in "xyz"}
        await asyncio.gather(*(worker.ready() for worker in workers.values()))

        async def silence(fault, begin, end=None):
            """Silence the worker with the most actors under load, until all of its work is done elsewhere."""
            await traffic.send(2)
            await traffic.settle()
            owners = traffic.owners()
            [(name, _)] = Counter(owners.values()).most_common(1)
            await traffic.send(3)
            begin(workers[name])
            since = time.time()
            await traffic.send(ROUNDS - 7)
            await traffic.settle()
            failovers[fault] = traffic.failover(name, [key for key in owners if owners[key] == name], since)
            if end:
                end(workers[name])
            await traffic.send(2)

        async def restart(server):
            await traffic.send(3)
            await asyncio.to_thread(server.stop)
            await traffic.send(ROUNDS - 5)
            await asyncio.to_thread(server.start)
            await traffic.send(2)

        async with open_store(location) as store, NatsRuntime(nats.url, store=store) as client:
            client.add_message_serializer(try_get_known_serializers_for_type(Numbered))
            traffic = Traffic(client)
            await silence("SIGKILL", lambda worker: worker.process.kill())
            workers["new"] = stack.enter_context(Worker("new", nats, location))
            await workers["new"].ready()
            await silence(
                "SIGSTOP",
                lambda worker: worker.process.send_signal(signal.SIGSTOP),
                lambda worker: worker.process.send_signal(signal.SIGCONT),
            )
            await silence("cut off", lambda w: w.proxy.flowing.clear(), lambda w: w.proxy.flowing.set())
            await restart(nats)  # which has no files, so it comes back wiped
            await restart(postgres)
            await traffic.settle()

            async def all_mail_is_read():
                return not any(each.mail for each in await store.actors.summaries())

            await eventually(all_mail_is_read)
            states = await client.save_state()

    numbers = list(range(MESSAGES // ACTORS))
    expected = {"front": numbers, "told": numbers[0::5], "asked": numbers[1::5]}
    assert states == {
        f"{type}/{key}": {"numbers": expected[type]} for type in expected for key in range(ACTORS)
    }
    for replies in traffic.replies.values():
        assert sorted(reply[:2] for reply in replies) == [(number, number) for number in numbers]
    times = ", ".join(f"{fault} {seconds:.1f} s" for fault, seconds in failovers.items())
    print(f"\n{MESSAGES:,} messages to {ACTORS} actors, with a lease of {LEASE} s. Failovers: {times}")
    if FULL:
        assert max(failovers.values()) <= LEASE + 2
