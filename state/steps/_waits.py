"""The waits that block in one run, and the moment at which that run has nothing else to do.

A wait blocks like any other call, so waits combine by `gather`, `asyncio.wait` and task groups. One task
watches them all. It ends them one at a time, and lets the code act on each before it ends the next, so that
the loser of a race is cancelled before it can take a signal. When no wait can end and no step runs, the run
is over for now: a handler is sealed, and a turn is unwound. Either starts again from its record.
"""

from __future__ import annotations

import math
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import anyio

from greenroom.runtime import detach
from greenroom.runtime._internal import DONE, Future, current_scope, let_others_run, next_timer

from ._ask import Suspended
from ._log import Record
from ._order import PATIENCE

if TYPE_CHECKING:
    from ._recorder import Policy, Recorder
    from ._step import Step

OF_PEOPLE = "approval", "input", "outcome"
_PAUSE_A_HUNDRED = 0.003  # seconds, which is about ten times as long as it takes to search so many waits


def expiry_of(ask: Record, at: float | None = None) -> Record:
    """The answer of an ask whose time is up."""
    return {"id": ask["id"], "at": ask["expires"] if at is None else at, "value": False, "expired": True}


def answer_for(policy: Policy, ask: Record) -> Record | None:
    """The news for an ask or else the end of its time, whichever came first."""
    news = policy.news_for(ask)
    if ask["ask"] not in OF_PEOPLE and ask.get("expires", math.inf) <= policy.now():
        return news if news and news["at"] <= ask["expires"] else expiry_of(ask)
    return news


class _Wait(NamedTuple):
    number: int
    step: Step
    ask: Record
    ended: Future[None]
    heard: Future[None]

    @property
    def is_open(self) -> bool:
        """Not so if a handler or a turn has left it behind, and is about to cancel it."""
        return not (self.heard.is_done or self.step.scope.is_stray)


class _Place(NamedTuple):
    """Of a wait that can end."""

    at: float
    """When its answer came. So a race has the same winner whether or not a run was there."""
    is_new: bool
    """Whether that answer is not on record yet."""
    wait: _Wait


class Waits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._blocked: dict[Step, _Wait] = {}
        self._numbers = count()
        self._unseen: list[_Wait] = []
        self._line: list[_Place] = []  # a heap
        self._lined_up_at = -math.inf  # when all the waits were last searched for answers
        self._answered: set[Step] = set()  # between two runs
        self._changed: Future[None] = Future()
        self._is_watched = False
        self._gate = DONE

    async def let_step_end(self) -> None:
        """No step may end while the code catches up with those that have, or a busy loop would hide a winner.

        Nor may one end between a wait's taking its answer and its own end. That step could win a race against
        the wait, whose signal would be gone.
        """
        while not self._gate.is_done:
            await self._gate.settled()

    async def block(self, step: Step, ask: Record) -> None:
        """Until the ask has its answer."""
        wait = self._blocked[step] = _Wait(next(self._numbers), step, ask, Future(), Future())
        self._unseen.append(wait)
        if not self._is_watched:
            self._is_watched = True
            detach(self._watch)
        self.look_again()
        try:
            await step.stand_by(wait.ended.get())
        finally:
            del self._blocked[step]
            self._answered.discard(step)
            wait.heard.end()
            self.look_again()

    def hear(self) -> None:
        """News has come. It has the time of its sending, which may be before the last search."""
        self._lined_up_at = -math.inf

    def look_again(self) -> None:
        self._changed.end()

    @property
    def _open(self) -> list[_Wait]:
        return [wait for wait in self._blocked.values() if wait.is_open]

    async def _watch(self) -> None:
        current_scope.set(None)  # so that its own timers are not taken for the run's
        try:
            patience = math.inf
            while self._blocked and not self._recorder.closed:
                patience = await self._take_turn(patience)
        except Exception as error:
            self._end_all(error)
        finally:
            self._is_watched, self._line = False, []

    async def _take_turn(self, patience: float) -> float:
        """`patience` is the time until which other tasks may hold the run open. Gives the next."""
        recorder, policy = self._recorder, self._recorder.policy
        was_idle = recorder.order.is_idle
        await self._let_code_catch_up()
        self._changed = changed = Future[None]()
        unseen, self._unseen = self._unseen, []
        await policy.fetch_news([wait.ask for wait in unseen if wait.is_open])
        recorder.check()
        for wait in unseen:
            self._line_up(wait)
        if changed.is_done or (recorder.order.is_idle and not was_idle):
            return math.inf
        has_waits = any(wait.is_open for wait in self._blocked.values())
        if not has_waits or recorder.closed or not recorder.order.is_idle:
            await self._until(changed, 0.05 if has_waits else PATIENCE)
        elif (first := self._first_to_end()) and self._answered:
            await self._end(first)
        elif policy.take_cancel():
            for step in (steps := [wait.step for wait in self._open]):
                step.interrupt()
            await self._until_heard(*steps)
        elif policy.has_yet_to_wait and not self._has_steps_running() and self._next_timer() == math.inf:
            # Even if its answer is there already. Or whether the state so far is committed, and whether a
            # failure then parks the actor, would depend on which of the two came first.
            return await self._come_to_rest(changed, patience)
        elif first:
            await self._end(first)
        elif self._has_steps_running():
            expiries = (wait.ask.get("expires", math.inf) - policy.now() for wait in self._open)
            await self._until(changed, min((left for left in expiries if left > 0), default=math.inf))
            # Each step that ends brings another search, which must not outweigh the steps.
            if hundreds := len(self._blocked) // 100:
                await anyio.sleep(hundreds * _PAUSE_A_HUNDRED)
        else:
            return await self._come_to_rest(changed, min(patience, anyio.current_time() + PATIENCE))
        return math.inf

    async def _let_code_catch_up(self) -> None:
        self._gate = gate = Future[None]()
        try:
            await let_others_run()
        finally:
            gate.end()

    # Which wait ends next

    def _first_to_end(self) -> _Wait | None:
        """One search serves for all the answers that came before it, or many would cost their square."""
        if not ((first := self._head_of_line()) and first.at <= self._lined_up_at):
            self._line, self._lined_up_at = [], self._recorder.policy.now()
            for wait in self._blocked.values():
                self._line_up(wait)
            first = self._head_of_line()
        return first.wait if first else None

    def _head_of_line(self) -> _Place | None:
        while self._line:
            head = self._line[0]
            # Its signal may have gone to another wait since, or the clock have been set back.
            place = head.wait.is_open and self._place_of(head.wait)
            if place and (place == head or "signal" not in head.wait.ask):
                return head
            self._line_up(heappop(self._line).wait)
        return None

    def _line_up(self, wait: _Wait) -> None:
        if (place := self._place_of(wait)) and wait.is_open:
            heappush(self._line, place)
            if not place.is_new:
                self._answered.add(wait.step)

    def _place_of(self, wait: _Wait) -> _Place | None:
        if "answer" not in (ask := wait.ask):
            answer = answer_for(self._recorder.policy, ask)
            return _Place(answer["at"], True, wait) if answer else None
        has_signal = "signal" in ask and "expired" not in ask  # which is used up, so this wait must not lose
        return _Place(-math.inf if has_signal else self._recorder.log.answered[ask["id"]], False, wait)

    async def _end(self, wait: _Wait) -> None:
        policy = self._recorder.policy
        if "answer" not in wait.ask and (answer := answer_for(policy, wait.ask)):
            policy.write({"kind": "answer", **answer}, None)
        self._gate = wait.heard
        wait.ended.end()
        await self._until_heard(wait.step)

    # Coming to rest

    async def _come_to_rest(self, changed: Future[None], patience: float) -> float:
        recorder = self._recorder
        # A task that sleeps for a moment may have a step to make yet.
        if (due := self._next_timer()) < patience:
            await self._until(changed, max(due - anyio.current_time(), 0.001))
            return math.inf if changed.is_done else patience
        # So may the reader of a stream, whatever it awaits between two chunks.
        patience = min(patience, (now := anyio.current_time()) + PATIENCE)
        if now < patience and any(stream.is_running for stream in recorder.streams):
            await self._until(changed, patience - now)
            return math.inf if changed.is_done else patience
        recorder.settle_streams([wait.step for wait in self._open])
        asks = [wait.ask for wait in self._open]
        if not await recorder.policy.seal(asks, lambda: changed.is_done):
            self._end_all(Suspended())
            await self._until_heard(*self._blocked)
        return math.inf

    def _has_steps_running(self) -> bool:
        around = {each for wait in self._open for each in (wait.step, *wait.step.scope.in_step)}
        return self._recorder.busy > sum(step.busy for step in around)

    def _next_timer(self) -> float:
        """When the first of the run's sleeping tasks wakes."""
        own = self._recorder
        return next_timer(lambda context: getattr(context.get(current_scope), "recorder", None) is own)

    def _end_all(self, error: BaseException) -> None:
        for wait in self._blocked.values():
            wait.ended.end(error=error)

    async def _until_heard(self, *steps: Step) -> None:
        while any(step in self._blocked or step.busy for step in steps):
            self._changed = Future()
            await self._changed.settled()

    @staticmethod
    async def _until(changed: Future[None], seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await changed.settled()
