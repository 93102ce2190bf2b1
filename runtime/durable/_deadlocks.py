"""Cycles of requests that pass through several workers. `local/_mailbox.py` finds those within one."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import time

from .._errors import DeadlockError
from .._support._future import Future
from ..local._actor import ActorCell
from ..local._mailbox import Envelope, waiting_for
from ._letters import Letter, address_of, id_at
from ._storage import Storage, Wait

_LAPSE_SECONDS = 3.0  # after which a wait no longer counts, since its process may have died


@dataclass(slots=True, eq=False)
class Awaited:
    """A letter in an inbox, whose sender waits here."""

    letter: Letter
    reply: Future[bytes]
    caller: Envelope[ActorCell] | None = None
    since: float = field(default_factory=time)
    is_posted: bool = False
    knows_it_waits: bool = False


class Deadlocks:
    """At each poll, a worker stores what its handlers wait for, and reads the same of the others."""

    def __init__(self, storage: Storage, worker: str) -> None:
        self._storage, self._worker = storage, worker
        self._cycles: dict[Awaited, list[str] | None] = {}  # as the last poll saw them

    async def find(self, awaited: list[Awaited]) -> dict[Awaited, DeadlockError]:
        """The youngest wait of each cycle. It must see the cycle twice, as others' news may be stale."""
        own = {
            each: Wait(each.letter.to, each.letter.name, each.since, sorted(_held_up_by(each)))
            for each in awaited
            if each.caller and not (each.reply.is_done or each.letter.reenters)
        }
        if not (own or self._cycles):
            return {}
        waits_of: dict[str, list[Wait]] = {}
        for wait in await self._storage.share_waits(self._worker, list(own.values()), _LAPSE_SECONDS):
            for address in wait.blocks:
                waits_of.setdefault(address, []).append(wait)
        earlier, self._cycles = self._cycles, {each: _cycle_of(wait, waits_of) for each, wait in own.items()}
        return {
            each: _error_for(cycle)
            for each, cycle in self._cycles.items()
            if cycle and cycle == earlier.get(each) and not each.reply.is_done
        }


def _error_for(cycle: list[str]) -> DeadlockError:
    names = " -> ".join(str(id_at(address)) for address in [cycle[-1], *cycle])
    return DeadlockError(f"These actors wait on each other: {names}")


def _held_up_by(awaited: Awaited) -> set[str]:
    """The actors that wait for a request: its callers, and those whose requests queue behind any of them."""
    actors: set[ActorCell] = set()
    unseen = [awaited.caller]
    while unseen:
        for envelope in waiting_for(unseen.pop()):
            if (actor := envelope.actor) not in actors and len(actor.running) >= actor.limit:
                actors.add(actor)
                unseen += (queued.caller for queued in actor.queue or ())
    return {address_of(actor.id) for actor in actors} | {address for address, _ in awaited.letter.chain}


def _cycle_of(wait: Wait, waits_of: dict[str, list[Wait]]) -> list[str] | None:
    """A path of older waits from the address that `wait` is for, to one that it holds up."""
    paths, seen = [[wait.address]], {wait.address}
    for path in paths:
        if path[-1] in wait.blocks:
            return path
        for other in waits_of.get(path[-1], ()):
            if (other.since, other.name) < (wait.since, wait.name) and other.address not in seen:
                seen.add(other.address)
                paths.append([*path, other.address])
    return None
