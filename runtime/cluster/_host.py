"""A worker's duties: take tokens, keep their leases, finish releases and tidy up.

A lease is renewed only just after the ledger has confirmed the epoch. So an owner that was pushed out
stops soon even if it never commits, and a worker that has lost the database lets its actors go.
"""

from __future__ import annotations

import asyncio
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._support._logging import logger
from ._owner import HostServices, Owner
from ._tasks import Tasks, retry_forever

if TYPE_CHECKING:
    from ._broker import Token

DEAD_LETTER_LIMIT = 1_000
_RETENTION = timedelta(hours=1)  # how late a copy of a letter may come, and still be known for one
_SWEEP_LEASES = 4
_HANDOVER_SECONDS = 3.0


class Host:
    def __init__(self, services: HostServices) -> None:
        self._services, self._broker, self._ledger = services, services.post.broker, services.post.ledger
        self._types: dict[str | None, object] = {}  # None stands for release jobs
        self._owners: dict[str, Owner] = {}
        self._serving, self._pulling, self._chores = Tasks(), Tasks(), Tasks()

    async def add(self, agent_type: str) -> None:
        await self._broker.declare(None)
        await self._broker.declare(agent_type)
        if None not in self._types:
            self._pull(None)
            self._chores.start(retry_forever(self._renew))
            self._chores.start(retry_forever(self._sweep))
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
            owner = self._owners[token.address] = Owner(self._services, token)
            self._serving.start(self._serve(owner))
        if agent_type not in self._types:
            owner.leave()

    async def _serve(self, owner: Owner) -> None:
        try:
            await owner.run()
        finally:
            del self._owners[owner.token.address]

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
            await self._ledger.prune(await self._broker.sweep() - _RETENTION, DEAD_LETTER_LIMIT)
            await asyncio.sleep(self._broker.lease * _SWEEP_LEASES)
