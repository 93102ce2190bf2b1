"""A worker's drivers: what wakes one, how many may be busy, and when an idle one is let go."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from time import monotonic
from typing import TYPE_CHECKING

from .._ids import AgentId
from ..local._sender import Phase
from ._actors import ActorDriver
from ._driver import Driver
from ._letters import id_at
from ._storage import AT_ONCE, EVERYONE, FIRST, PARKED, STARTED, URGENT, Mail, NewMail

if TYPE_CHECKING:
    from ._engine import Engine

_MOST_WOKEN = 1_000  # of each type at a time, so that a backlog takes bounded memory and holds up no other
_MOST_IDLE = 5_000


class Drivers(dict[str, Driver]):
    """By address."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: OrderedDict[Driver, float] = OrderedDict()  # the longest unused first
        self._busy = Counter[str]()
        self._held_back: dict[str, str] = {}  # the types of the addresses that wait for a limit
        self._excused = Counter[str]()  # how many of those each type has
        self._crowded: set[str] = set()  # the types that have had mail and no room

    def of_actor(self, id: AgentId, address: str) -> ActorDriver:
        if (driver := self.get(address)) is None:
            driver = self[address] = ActorDriver(self._engine, id, address)
            self._engine.keep_polling()
        assert isinstance(driver, ActorDriver)
        return driver

    # Waking

    def wake(self, type: str, address: str, *, sent_for: bool = False) -> None:
        """The address has mail, and no other holder as far as anyone knows."""
        engine = self._engine
        if (driver := self.get(address)) and driver.type != type and not driver.is_busy:
            self.forget(driver)  # a conversation's id has been used again, for another team
        if (driver := self.get(address)) is None:
            if not (type in engine.hosted and Phase.RUNNING <= engine.phase <= Phase.DRAINING):
                return
            if team := engine.hosted.teams.get(type):
                driver = self[address] = team.driver(address)
            else:
                driver = self.of_actor(id_at(address), address)
        driver.is_elsewhere = False
        driver.wake(sent_for=sent_for)

    async def on_polled(self, type: str, address: str, name: str, due: float, is_backlog: bool) -> bool:
        """The poll has found mail that is due. Says whether that was news."""
        engine = self._engine
        if type in engine.hosted.actors and type not in engine.hosted:
            await engine.learn_class(id_at(address))
        driver = self.get(address)
        if due == URGENT and isinstance(driver, ActorDriver):
            driver.cut_off_if_interrupted()
        if driver and (driver.is_looking or driver.is_left_to_others or driver.has_mail(name)):
            return False
        self.wake(type, address)
        if (woken := self.get(address)) and driver is None and isinstance(woken, ActorDriver):
            woken.is_passing = is_backlog
        return woken is not None and woken.is_hosted

    def on_stored(self, mail: Mail, holder: str | None) -> None:
        """This worker has stored some mail."""
        if mail.due in (FIRST, STARTED, PARKED):
            return
        engine, hint = self._engine, NewMail(mail.type, mail.address, mail.due)
        driver, is_here = self.get(mail.address), mail.type in engine.hosted
        if holder not in (None, engine.worker.id):
            engine.hints.send(holder, hint)
        elif mail.due > engine.clock.now() and is_here:
            engine.poller.look_soon(mail.due - engine.clock.now())
        elif holder or (is_here and not engine.options.is_cluster):
            if not (mail.due > AT_ONCE and driver and driver.has_mail(mail.name)):
                self.wake(mail.type, mail.address)
        else:  # in a cluster, whoever hears first takes it, and so the load is shared
            engine.hints.send(EVERYONE, hint)

    def on_hint(self, hint: NewMail) -> None:
        """Another worker has."""
        engine = self._engine
        if hint.due > max(engine.clock.now(), AT_ONCE):
            if hint.type in engine.hosted:
                engine.poller.look_soon(hint.due - engine.clock.now())
        elif hint.address in self and (engine.phase is Phase.RUNNING or hint.due == URGENT):
            self.wake(hint.type, hint.address, sent_for=True)
        elif engine.phase is Phase.RUNNING and not engine.topics.declaring and self.has_room(hint.type):
            self.wake(hint.type, hint.address)

    # Busy ones

    @property
    def are_busy(self) -> bool:
        return self._busy.total() > 0

    def has_room(self, type: str) -> bool:
        if is_full := self._busy[type] >= self._room(type):
            self._crowded.add(type)
        return not is_full

    def _room(self, type: str) -> int:
        team = self._engine.hosted.teams.get(type)
        return max(_MOST_WOKEN, team.most_runs if team else 0) + self._excused[type]

    def on_held_back(self, address: str, is_held_back: bool) -> None:
        """One that waits for a limit takes no room, or one tenant's backlog would keep all others out."""
        if is_held_back and (driver := self.get(address)):
            self._held_back[address] = driver.type
            self._excused[driver.type] += 1
            if driver.type in self._crowded:
                self._engine.poller.look_soon(0.05)
        elif type := self._held_back.pop(address, None):
            self._excused[type] -= 1

    def on_busy(self, driver: Driver) -> None:
        self._busy[driver.type] += 1
        self._idle.pop(driver, None)
        if isinstance(driver, ActorDriver):
            self._engine.dispatcher.hold()

    def on_idle(self, driver: Driver) -> None:
        self._busy[driver.type] -= 1
        if driver.type in self._crowded and self._busy[driver.type] <= self._room(driver.type) // 2:
            self._crowded.remove(driver.type)
            self._engine.poller.look_soon()
        if isinstance(driver, ActorDriver):
            self._engine.dispatcher.let_go()

    # Idle ones

    def rest(self, driver: Driver) -> None:
        """An idle driver keeps its lease for a while, since more mail often follows."""
        engine = self._engine
        if driver.is_passing and not driver.lease and not driver.is_left_to_others:
            return self.forget(driver)
        if driver.lease and not driver.is_hosted:
            engine.keep_until(driver.hand_over())
        if not self._idle:
            engine.poller.look_soon(engine.options.idle_timeout)
        self._idle[driver] = monotonic()
        self._idle.move_to_end(driver)
        if len(self._idle) > _MOST_IDLE:
            self._retire(next(iter(self._idle)))
        return None

    def sweep(self) -> float:
        """Retire the drivers that have been idle for long. Gives the time at which the next is due."""
        while self._idle:
            driver, since = next(iter(self._idle.items()))
            if (due := since + self._engine.options.idle_timeout) > monotonic():
                return due
            self._retire(driver)
        return math.inf

    def _retire(self, driver: Driver) -> None:
        if driver.may_retire:
            self.forget(driver)
        else:
            del self._idle[driver]

    def forget(self, driver: Driver) -> None:
        """Release an idle driver's address."""
        self._idle.pop(driver, None)
        if self.get(driver.address) is driver:
            del self[driver.address]
        if driver.lease:
            self._engine.keep_until(driver.release())
        driver.retire()

    def on_worker_closed(self) -> None:
        """That has freed every address, and other workers may have mail for them."""
        for driver in list(self._idle):
            if driver.lease:
                self._engine.hints.send(EVERYONE, NewMail(driver.type, driver.address, AT_ONCE))
                driver.lease = None
        self.clear()
        self._idle.clear()
