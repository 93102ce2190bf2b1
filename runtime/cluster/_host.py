"""A worker's duties: take tokens, keep their leases, finish releases and tidy up.

A lease is renewed only just after the ledger has confirmed the epoch. So an owner that was pushed out
stops soon even if it never commits, and a worker that has lost the database lets its actors go.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._supervision import RunningHandler
from .._support._logging import logger
from ..durable._letters import id_at, subject_token
from ..durable._poller import Poller
from ..durable._records import DEAD_LETTER_LIMIT
from . import _waits
from ._mailbox import HostServices, Mailbox
from ._tasks import Tasks, retry_forever

if TYPE_CHECKING:
    from ._broker import Token

_MOST_WAKES = 500  # on their way at a time
_MOST_LISTED = 2_000
_SWEEP_LEASES = 4
_HANDOVER_SECONDS = 3.0


@dataclass(frozen=True)
class WorkerStats:
    """One process of a cluster at one moment. Each field means what it does in `RuntimeStats`."""

    actors: int
    handlers: tuple[RunningHandler, ...]
    dead_letters: int
    unheard: int
    unhandled: int


class Host:
    def __init__(self, services: HostServices) -> None:
        self._services, self._broker, self._ledger = services, services.post.broker, services.post.ledger
        self._types: dict[str | None, object] = {}  # None stands for release jobs
        self._owners: dict[str, Mailbox] = {}
        self._serving, self._pulling, self._chores = Tasks(), Tasks(), Tasks()
        self._waking: set[str] = set()
        self.poller = Poller(services.engine, lambda: list(filter(None, self._types)), self._wake)

    async def add(self, agent_type: str) -> None:
        await self._broker.declare(None)
        await self._broker.declare(agent_type)
        if None not in self._types:
            self._pull(None)
            self._chores.start(retry_forever(self._renew))
            self._chores.start(retry_forever(self._watch_mailboxes))
            self._chores.start(retry_forever(self._sweep))
            self._chores.start(retry_forever(self._broker.keep_answering, _waits.SUBJECT, self._describe))
            self._chores.start(self.poller.run())
        self._pull(agent_type)

    def remove(self, agent_type: str) -> None:
        self._types.pop(agent_type, None)
        for owner in self._owners.values():
            if owner.id.type == agent_type:
                owner.leave()

    async def close(self, timeout: float) -> None:
        """Let running handlers finish for `timeout` seconds, and hand every actor on."""
        try:
            self._types.clear()
            for owner in self._owners.values():
                owner.leave()
            await self._serving.wait(timeout)
            for owner in self._owners.values():
                owner.abandon(fenced=False)
            await self._pulling.wait(_HANDOVER_SECONDS)  # a token may be on its way
            await self._serving.wait(_HANDOVER_SECONDS)
        finally:
            for owner in self._owners.values():
                owner.abandon(fenced=True)
            for tasks in (self._pulling, self._serving, self._chores):
                await tasks.cancel()

    def _pull(self, agent_type: str | None) -> None:
        mark = self._types[agent_type] = object()
        take = partial(self._own, agent_type) if agent_type else self._take_job
        self._pulling.start(
            retry_forever(self._broker.pull, agent_type, take, lambda: self._types.get(agent_type) is mark)
        )

    def _own(self, agent_type: str, token: Token) -> None:
        if owner := self._owners.get(token.address):
            owner.token = token
        else:
            owner = self._owners[token.address] = Mailbox(self._services, token)
            self._serving.start(self._serve(owner))
        if agent_type not in self._types:
            owner.leave()

    async def _serve(self, owner: Mailbox) -> None:
        try:
            await owner.run()
        finally:
            del self._owners[owner.token.address]

    async def wake_all(self) -> None:
        """Wake every actor that has mail due in the store."""
        await self.poller.poll_all()
        while self._waking:
            await asyncio.sleep(0.01)

    async def until_idle(self) -> None:
        """Wait until no actor of the types here has mail that is due, on whichever worker."""
        quiet = 0
        while quiet < 2:  # twice, since work may move between the store and a mailbox as they are read
            await self.wake_all()
            busy = [each for each in await self._broker.mailboxes() if id_at(each).type in self._types]
            for address in busy:
                self._nudge(address)
            due = await self._ledger.next_due([subject_token(name) for name in self._types if name])
            now = self._services.engine.clock.now()
            quiet = 0 if busy or any(time <= now for time in due.values()) else quiet + 1
            await asyncio.sleep(0 if quiet else 0.02)

    def count_actors(self) -> int:
        return sum(owner.has_agent for owner in self._owners.values())

    def handlers(self) -> list[RunningHandler]:
        return [handler for owner in self._owners.values() if (handler := owner.handler())]

    def _describe(self, address: bytes) -> bytes | None:
        owner = self._owners.get(address.decode("latin-1"))
        return _waits.dump_handler(owner.handler()) if owner else None

    def _wake(self, address: str) -> bool:
        async def wake() -> None:
            try:
                await self._broker.wake_for_store(address)
            except Exception as error:  # the next poll finds it again
                logger.info("A wake-up was interrupted by %r", error)
            finally:
                self._waking.remove(address)

        if owner := self._owners.get(address):
            owner.look_in_store()
        elif address not in self._waking and len(self._waking) < _MOST_WAKES:
            self._waking.add(address)
            self._chores.start(wake())
            return True
        return False

    def _take_job(self, job: Token) -> None:
        async def finish() -> None:
            while monotonic() < job.expires:
                try:
                    await self._broker.finish_release(job)
                    return
                except Exception as error:
                    logger.info("A release was interrupted by %r", error)
                await asyncio.sleep(0.25)

        self._serving.start(finish())

    async def _renew(self) -> None:
        while True:
            owners = [(address, owner, owner.epoch) for address, owner in self._owners.items()]
            latest = await self._ledger.epochs([address for address, _, _ in owners]) if owners else {}
            for address, owner, epoch in owners:
                if epoch is not None and owner.epoch == epoch != latest.get(address):
                    owner.abandon(fenced=True)
                elif self._owners.get(address) is owner:
                    await self._broker.renew(owner.token)
            await asyncio.sleep(self._broker.lease / 4)

    async def _watch_mailboxes(self) -> None:
        """Make up for lost notices, with one look for all the actors here."""
        while True:
            await asyncio.sleep(self._broker.lease / 4)
            # A long backlog is slow to list, so then this is left to the sweep.
            if self._owners and 0 < await self._broker.count_mailboxes() <= _MOST_LISTED:
                for address in await self._broker.mailboxes():
                    self._nudge(address)

    def _nudge(self, address: str) -> None:
        if owner := self._owners.get(address):
            owner.look_in_mailbox()

    async def _sweep(self) -> None:
        while True:
            # A record outlives all mail that is older than it: that may yet be read, or send a request again.
            oldest_mail = (await self._broker.sweep(self._nudge)).timestamp()
            await self._ledger.prune(self._services.retention, DEAD_LETTER_LIMIT, oldest_mail)
            await asyncio.sleep(self._broker.lease * _SWEEP_LEASES)
