"""A fleet whose handlers wait, and the clients who signal them, cancel them and deploy a new version."""

import asyncio
from contextlib import suppress
from itertools import count

from greenroom import Cancelled
from greenroom.runtime import AgentId
from greenroom.runtime.durable._internal import PARKED, SIGNAL, Signal, Stored
from greenroom.state import NotWaitingError, StoreError

from . import cases, fleet

FAULTS = {
    kind: (clock, 100 if clock == "commit" else 8)
    for kind, (clock, _) in fleet.FAULTS.items()
    if clock != "model"
}
KEYS = "c0", "c1"


class Staff:
    """One worker's classes."""

    def __init__(self, runtime, version, case, courier):
        self.version, self.courier = version, courier.ref(runtime, "1")
        self.case = lambda key: case.ref(runtime, key)

    async def close(self):
        pass


class Office(fleet.Fleet):
    faults, patience = FAULTS, 300

    def __init__(self, seed):
        super().__init__(seed)
        self.version, self.receipts, self._numbers = 1, {}, count()

    def cancel_time(self, job):
        """How long after it was sent a client's job is cancelled, if it is."""
        rng = self.rng("cancel", job)
        return rng.random() * rng.choice([0.03, 0.2, 1, 3]) if "." not in job and rng.random() < 0.4 else None

    async def register(self, runtime):
        version = self.version
        return Staff(runtime, version, *await cases.register(self, runtime, version))

    def _clients(self):
        return [self._send_jobs("a"), self._send_jobs("b"), self._send_signals(), self._deploy()]

    async def _send_jobs(self, client):
        rng = self.rng("client", client)
        async with asyncio.TaskGroup() as group:
            for number in range(rng.randint(1, 3)):
                job, key = f"{client}{number}", rng.choice(KEYS)
                await asyncio.sleep(rng.random() / 5)
                if self.cancel_time(job) is None and rng.random() < 0.3:
                    self.note("job", job, key, "request")
                    await self._await_reply(job, lambda worker, to=(key, job): _work(worker, *to)(to[1]))
                else:
                    self.note("job", job, key, "send")
                    await self._send_job(group, key, job)

    async def _send_job(self, group, key, job):
        async def cancel():
            await asyncio.sleep(delay)
            await self._call_and_repeat(lambda worker: _work(worker, key, job).attach(call.id).cancel())

        call, *_ = await self._call_and_repeat(lambda worker: _work(worker, key, job).send(job))
        group.create_task(
            self._await_reply(job, lambda worker: _work(worker, key, job).attach(call.id).result())
        )
        if (delay := self.cancel_time(job)) is not None:
            group.create_task(cancel())

    async def _await_reply(self, job, ask):
        async def reply(worker):
            with suppress(Cancelled):
                return await ask(worker)

        for each in await self._call_and_repeat(reply):
            self.note("reply", job, each)

    async def _send_signals(self):
        rng = self.rng("signals")
        for _ in range(rng.randint(0, 6)):
            await asyncio.sleep(rng.random() * rng.choice([0.02, 0.5, 1]))
            await self._signal(rng.choice(KEYS), rng.choice(cases.SIGNALS))

    async def _signal(self, key, name):
        async def directly(worker):
            """Nothing tells a retry from a new signal, so each try has its own value."""
            self.note("may signal", key, value := f"{name}/{next(self._numbers)}")
            with suppress(NotWaitingError):
                await worker.runtime.signal(AgentId("case", key), name, value)
                return value

        async def by_courier(worker):
            with suppress(NotWaitingError):
                await _staff(worker).courier.carry.options(message_id=value)(key, name, value)
                return value

        self.note("may signal", key, value := f"{name}/{next(self._numbers)}")
        if sent := await self._call(self._chance.choice([directly, by_courier])):
            self.note("signal", key, sent)

    async def _deploy(self):
        """One worker at a time, so that old ones and new ones share the actors for a while."""
        rng = self.rng("deploy")
        if rng.random() < 0.4:
            await asyncio.sleep(rng.random())
            self.version = 2
            self.note("deploy")
            for at in range(self.size):
                while not (worker := self.workers[at]).is_serving:
                    await asyncio.sleep(0.1)
                if worker.host.version == 1:
                    self.note("fault", "restart", worker.process.number)
                    with suppress(fleet.Died):
                        await worker.process.call(lambda worker=worker: _stop(worker))
                await asyncio.sleep(rng.choice([0.3, 3]))

    async def _mend_until_all_is_done(self, clients):
        """Also send the signals that handlers have waited for in vain."""
        actors, overdue = self._store.actors, set()
        while True:
            await asyncio.sleep(0.5)
            were_done = all(client.done() for client in clients)
            for each in await actors.summaries(type="case"):
                actor = await actors.read(each.id, limit=1)
                self.note("version", each.id.key, (actor.state or {}).get("$version", 1))
                for ask in actor.waiting:
                    if ask.signal not in (None, cases.NEVER) and ask.id not in overdue:
                        overdue.add(ask.id)
                        await self._signal(each.id.key, ask.signal)
                    elif ask.signal == cases.NEVER and self._began_after_the_cancel(each.id.key):
                        await self._call(lambda worker, id=each.id: _cancel(worker, id))
            is_idle = not any(each.mail or each.schedules for each in await actors.summaries())
            for letter in await actors.dead_letters():
                if not isinstance(letter.error, NotWaitingError):  # a courier's, whose caller had gone
                    if not (isinstance(letter.error, cases.Flaky) and letter.is_parked):
                        self._require_long_outage(isinstance(letter.error, StoreError), letter)
                    self.note("dead letter")
                    is_idle = not await actors.retry(letter)
            if were_done and is_idle:
                # For the last news to be read, which may take the lapse of a frozen worker's lease.
                for _ in range(40):
                    if any(mail.due != PARKED for mail in await self._all_mail()):
                        await asyncio.sleep(1)
                return

    def _began_after_the_cancel(self, key):
        """A cancel is raised once. If the first of two calls has it before it is sent, the second goes on."""
        if not key.endswith("b endless"):
            return False
        elder = key.removesuffix("b endless") + "a endless"
        return not any(place.startswith(elder) for place, _ in self.ledger.of("action"))

    async def _all_mail(self):
        return await self._store.actors._storage.mail_where("true")

    async def _note_what_is_stored(self):
        actors = self._store.actors
        for each in await actors.summaries():
            self.note("state", each.id.type, each.id.key, (await actors.read(each.id)).state)
        for mail in await self._all_mail():
            if mail.name.startswith(SIGNAL) and mail.due == PARKED:
                self.note("kept", Signal.load(Stored.load(mail)).value)
            else:
                self.note("problem", f"left: {mail.address} still has {mail.name!r}, due at {mail.due}")


def _staff(worker):
    if worker.host is None:  # it began to stop as this call was on its way
        raise fleet.Died
    return worker.host


def _work(worker, key, job):
    return _staff(worker).case(key).work.options(message_id=job)


async def _cancel(worker, id):
    with suppress(NotWaitingError):
        await worker.runtime.cancel(id)


async def _stop(worker):
    worker.stop.set()
