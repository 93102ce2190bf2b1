"""A worker's duties: take tokens, keep their leases, finish releases and tidy up.

A lease is renewed only just after the ledger has confirmed the epoch. So an owner that was pushed out
stops soon even if it never commits, and a worker that has lost the database lets its actors go.
"""

from __future__ import annotations

import asyncio
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._support._logging import logger
from ..durable._poller import Poller
from ..durable._records import DEAD_LETTER_LIMIT
from ._mailbox import HostServices, Mailbox
from ._tasks import Tasks, retry_forever

if TYPE_CHECKING:
    from ._broker import Token

_MOST_WAKES = 500  # on their way at a time
_SWEEP_LEASES = 4
_HANDOVER_SECONDS = 3.0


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
            self._chores.start(retry_forever(self._sweep))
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

    async def _sweep(self) -> None:
        while True:
            # A record outlives all mail that is older than it: that may yet be read, or send a request again.
            oldest_mail = (await self._broker.sweep()).timestamp()
            await self._ledger.prune(self._services.retention, DEAD_LETTER_LIMIT, oldest_mail)
            await asyncio.sleep(self._broker.lease * _SWEEP_LEASES)
