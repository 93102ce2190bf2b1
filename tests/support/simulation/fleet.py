"""One seed's workers and faults, and the clients who take their work through those to its end."""

import asyncio
import random
import traceback
from collections import Counter
from contextlib import suppress
from itertools import chain
from unittest.mock import patch

from greenroom.runtime import AgentId, DeadlockError, LocalRuntime, RuntimeStoppedError
from greenroom.runtime.durable import _poller
from greenroom.state import (
    Approval,
    ConversationBusyError,
    ConversationExistsError,
    StoreError,
    idempotency_key,
)
from support.faults import COMMIT_FAULTS, LOST_ACK, OUTAGE, Died, Machine, current_process

from . import firm
from .ledger import Ledger

OUTAGE_TIMEOUT = 1
FAULTS = {  # what each is timed by, and about how many of those a seed has
    **dict.fromkeys(COMMIT_FAULTS, ("commit", 150)),
    "long outage": ("commit", 150),
    "crash": ("effect", 20),
    "restart": ("effect", 20),
    "freeze": ("effect", 20),
    "model error": ("model", 6),
}
MOST_FAULTS = 4  # with five deaths, a message would rightly be given up
PATIENCE = 120  # virtual seconds
DESK, FORK = "desk", "fork"
# What a caller may be told, and answers by trying again.
PASSING = (Died, StoreError, RuntimeStoppedError, DeadlockError, firm.Flaky)


class Worker:
    """One process. When it has ended, the fleet starts another in its place."""

    def __init__(self, fleet):
        self.runtime = self.host = self.stop = None
        self.process = fleet.machine.start(
            lambda store: self._serve(fleet, store), outage_timeout=OUTAGE_TIMEOUT
        )

    async def _serve(self, fleet, store):
        self.stop = asyncio.Event()
        try:
            async with LocalRuntime(store=store, shutdown_timeout=0, idle_timeout=fleet.idle) as self.runtime:
                self.host = await fleet.register(self.runtime)
                await self.stop.wait()
                # The host goes first, or a tool's request would fail, and that would be the tool's result.
                host, self.host = self.host, None
                await host.close()
        except StoreError:  # as a program that finds its store away as it starts, it exits
            fleet.note("exit", self.process.number)

    @property
    def is_serving(self):
        return self.host is not None and not self.process.is_dead


class Fleet:
    faults, patience = FAULTS, PATIENCE

    def __init__(self, seed, fault=None):
        """Given a kind of `fault`, it has only that kind, as often as it may, and several workers."""
        self.seed, self.ledger, self.workers = seed, Ledger(), []
        self.machine = Machine(seed, self._fault_at_commit, self._on_commit)
        rng = self.rng("faults")
        kinds = rng.choices(list(self.faults), k=rng.randint(1, MOST_FAULTS))
        if fault:
            kinds = [fault] * (30 if fault == LOST_ACK else MOST_FAULTS)  # a lost ack kills nobody
        self._faults = {(self.faults[kind][0], rng.randrange(self.faults[kind][1])): kind for kind in kinds}
        self._counts, self._tries, self._unstored = Counter(), Counter(), []
        self._chance = self.rng("chance")
        self.idle = self.rng("idle").choice([None, 0.01, 0.2])  # after which an actor may move
        self.machine.lost_hints = self.rng("hints").choice([0, 0, 0.3, 1])
        self.page = self.rng("page").choice([_poller._PAGE] * 3 + [1])  # with 1, all mail is a backlog
        self.size = rng.choice([2, 3] if fault else [1, 2, 2, 3])
        self.tasks = [f"t{number}" for number in range(rng.randint(1, 3))]
        self.has_fork = rng.random() < 0.3

    def rng(self, *about):
        return random.Random(repr((self.seed, about)))

    @property
    def now(self):
        return self.machine.now

    def note(self, *event):
        if not current_process().is_dead:
            self.ledger.add(*event)

    def run(self):
        try:
            with self.machine, patch.object(_poller, "_PAGE", self.page):
                self.machine.run(self._direct)
        except Exception:
            self.ledger.add("problem", f"error: {traceback.format_exc()}")
        return self

    # What the workers' code calls

    async def register(self, runtime):
        """Gives what has to be closed before the runtime is."""
        return await firm.register(self, runtime)

    async def effect(self, order) -> str:
        """Each try gives another result, so the audit can tell which one was kept."""
        self._start(order)
        result = f"<{order} try {self._tries[order]}>"
        await self.pause("effect")
        if not current_process().is_dead:
            self.note("end", order, result, current_process().number)
            self._unstored.append(result)
        return result

    async def flaky_effect(self, order) -> str:
        if self._tries[order]:
            return await self.effect(order)
        self._start(order)
        raise firm.Flaky(order)

    def got(self, result):
        self.note("got", result)
        return result

    async def pause(self, clock):
        """Says whether a fault came."""
        process = current_process()
        match kind := self._next_fault(clock):
            case "crash":
                process.crash()
            case "restart":
                next(each for each in self.workers if each.process is process).stop.set()
            case "freeze":
                process.freeze(self._chance.choice([0.5, 20, 30]))
        await asyncio.sleep(self._chance.choice([0.001, 0.002, 0.02]))
        return kind is not None

    def _start(self, order):
        self._tries[order] += 1
        self.note("start", order, idempotency_key(), current_process().number)

    # Faults

    def _next_fault(self, clock):
        if current_process().is_dead:
            return None
        kind = self._faults.get((clock, self._counts[clock]))
        self._counts[clock] += 1
        if kind:
            self.note("fault", kind, current_process().number)
        return kind

    def _fault_at_commit(self, process, data):
        if process is self._director:
            return None
        kind = self._next_fault("commit")
        if kind in (OUTAGE, LOST_ACK):
            process.cut_off(self._chance.choice([0, 0.3]))
        if kind == "long outage":
            for each in self._chance.choice([[process], [worker.process for worker in self.workers]]):
                each.cut_off(3 * OUTAGE_TIMEOUT)
                self.note("cut off", each.number)
            return self._chance.choice([OUTAGE, LOST_ACK])
        return kind

    def _on_commit(self, process, data):
        for result in [result for result in self._unstored if result.encode() in data]:
            self._unstored.remove(result)
            self.note("stored", result)

    # The director, which is a process that no fault touches

    async def _direct(self, store):
        self._director, self._store = current_process(), store
        self.workers = [Worker(self) for _ in range(self.size)]
        try:
            async with asyncio.timeout(self.patience), asyncio.TaskGroup() as group:
                supervisor = group.create_task(self._supervise())
                await self._mend_until_all_is_done(list(map(group.create_task, self._clients())))
                supervisor.cancel()
        except TimeoutError:
            self.note("problem", f"stuck: there is work left after {self.patience} s")
        await self._note_what_is_stored()

    def _clients(self):
        return [self._send_jobs("a"), self._send_jobs("b"), self._use_desk()]

    async def _supervise(self):
        while True:
            await asyncio.sleep(0.2)
            for at, worker in enumerate(self.workers):
                if worker.process.life.done():
                    worker.process.life.result()
                    self.workers[at] = Worker(self)

    async def _call(self, function):
        """Have any worker `await function(worker)`, and try again until one has."""
        while True:
            if serving := [worker for worker in self.workers if worker.is_serving]:
                worker = self._chance.choice(serving)
                try:
                    return await worker.process.call(lambda worker=worker: function(worker))
                except PASSING as error:
                    self.note("retry", type(error).__name__)
            await asyncio.sleep(0.1)

    async def _call_and_repeat(self, function):
        """A client may miss a reply that was sent, and ask again."""
        return [await self._call(function) for _ in range(self._chance.choice([1, 1, 2]))]

    async def _send_jobs(self, client):
        rng = self.rng("client", client)
        for number in range(rng.randint(1, 3)):
            job = firm.Job(f"{client}{number}", rng.randrange(firm.ACCOUNTS), 2, rng.random() < 0.15)
            await asyncio.sleep(rng.random() / 5)
            await self._send_job(job, rng.choice(["request", "request", "publish"]))

    async def _send_job(self, job, verb):
        async def send(worker):
            if verb == "publish":
                return await worker.runtime.publish_message(job, firm.topic_of(job), message_id=job.id)
            with suppress(firm.Doomed):
                return await worker.runtime.send_message(job, firm.account_id(job.account), message_id=job.id)

        self.note("job", job, verb)
        for reply in await self._call_and_repeat(send):
            if reply:
                self.note("reply", reply)

    async def _use_desk(self):
        await self._converse(DESK, self.tasks)
        if self.has_fork:
            first = (await self._store.read(DESK)).transcript[0].message["id"]

            async def fork(worker):
                try:
                    with suppress(ConversationExistsError):  # an earlier try has made it
                        await worker.runtime.store.fork(DESK, to=FORK, edit={first: "Task edited"})
                except ConversationBusyError:  # a fault has ended this try's lease, or left an earlier one's
                    assert self.ledger.count("fault")
                    return False
                return True

            while not await self._call(fork):
                await asyncio.sleep(0.1)
            await self._converse(FORK, ["forked"], turns=len(self.tasks))

    async def _converse(self, id, tasks, turns=0):
        async def send(task):
            await self._call_and_repeat(
                lambda worker: worker.host.send(id, f"Task {task}", idempotency_key=task)
            )

        async def send_tasks():
            for task in tasks[1:]:
                await asyncio.sleep(self._chance.random() / 5)
                await send(task)

        async def signal(news):
            await asyncio.sleep(self._chance.choice([0, 0.05, 0.5]))
            await self._call_and_repeat(
                lambda worker: worker.host.signal(id, "carrier", news, idempotency_key=news)
            )

        async def send_signals():
            for task in tasks:
                for tool, order in chain(*firm.calls_of(self, task)):
                    if tool == "track":
                        self.note("signal", news := f"news for {order}")
                        await signal(news)

        await send(tasks[0])
        await asyncio.gather(send_tasks(), send_signals(), self._answer_asks(id, turns + len(tasks)))

    async def _answer_asks(self, id, turns):
        async def carry_on(worker):
            with suppress(ConversationBusyError):  # an earlier try has started it
                if (await worker.host.get(id)).status == "failed":
                    await worker.host.carry_on(id, idempotency_key=failure)

        answered = set()
        while (ticket := await self._store.overview(id)).turns < turns or ticket.status != "idle":
            if ticket.status == "failed":
                self._require_long_outage("disk I/O error" in ticket.reason, ticket.reason)
                failure = str(self.now)
                await self._call(carry_on)
            for ask in ticket.waiting if ticket.status == "waiting" else ():
                if ask.kind != "signal" and ask.id not in answered:
                    answered.add(ask.id)
                    await self._answer(id, ask)
            await asyncio.sleep(0.1)

    async def _answer(self, id, ask):
        order = ask.arguments["order"]
        cents = self.rng("answer", order).choice([None, 100, 40])
        answer = Approval(cents is not None, arguments={"order": order, "cents": 40} if cents == 40 else None)
        self.note("answer", order, cents)
        await self._call_and_repeat(
            lambda worker: worker.host.answer(id, ask.id, answer, idempotency_key=ask.id)
        )

    async def _mend_until_all_is_done(self, clients):
        """Retry the dead letters that can succeed, as an operator would, until no mail or timer is left."""
        actors, quiet_looks = self._store.actors, 0
        while quiet_looks < 2:  # a listing takes several reads, between which mail may move on
            await asyncio.sleep(0.3)
            were_done = all(client.done() for client in clients)
            is_idle = not any(each.mail or each.schedules for each in await actors.summaries())
            letters = [
                each for each in await actors.dead_letters() if not isinstance(each.error, firm.Doomed)
            ]
            for letter in letters:
                if not isinstance(letter.error, firm.Flaky):
                    self._require_long_outage(isinstance(letter.error, StoreError), letter)
                self.note("dead letter")
                await actors.retry(letter)
            quiet_looks = quiet_looks + 1 if were_done and is_idle and not letters else 0

    def _require_long_outage(self, blames_store, failure):
        """A request that outlasts the store's timeout fails its caller, which then needs an operator."""
        assert blames_store and self.ledger.count("cut off"), f"nothing excuses this failure: {failure}"

    async def _note_what_is_stored(self):
        actors = self._store.actors
        for number in range(firm.ACCOUNTS):
            state = (await actors.read(firm.account_id(number))).state
            self.note("account", number, state["done"] if state else [])
        self.note("dead", [letter.message.data["id"] for letter in await actors.dead_letters()])
        for each in await self._store.conversations():
            messages = [shown.message for shown in (await self._store.read(each.id)).transcript]
            state = (await actors.read(AgentId("listener", each.id))).state
            tasks = [message["content"] for message in messages if message["source"] == "user"]
            self.note("conversation", each.id, tasks, state["heard"] if state else [])
