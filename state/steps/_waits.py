"""The waits that block in one run, and the moment at which that run has nothing else to do.

A wait blocks like any other call, so waits combine by `gather`, `asyncio.wait` and task groups. One task
watches them all. It ends them one at a time, and lets the code act on each before it ends the next, so that
the loser of a race is cancelled before it can take a signal. When no wait can end and no step runs, the run
is over for now: a handler is sealed, and a turn is unwound. Either starts again from its record.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from operator import itemgetter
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


def expiry_of(ask: Record, at: float | None = None) -> Record:
    """The answer of an ask whose time is up."""
    return {"id": ask["id"], "at": ask["expires"] if at is None else at, "value": False, "expired": True}


def first_answer(policy: Policy, asks: Iterable[Record]) -> Record | None:
    """By the times at which they came, so that a race has the same winner whether or not a run was there."""
    answers = []
    for ask in asks:
        if news := policy.news_for(ask):
            answers.append(news)
        if ask["ask"] not in OF_PEOPLE and ask.get("expires", math.inf) <= policy.now():
            answers.append(expiry_of(ask))
    return min(answers, key=itemgetter("at"), default=None)


class _Wait(NamedTuple):
    ask: Record
    ended: Future[None]
    heard: Future[None]


class Waits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._blocked: dict[Step, _Wait] = {}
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
        wait = self._blocked[step] = _Wait(ask, Future(), Future())
        if not self._is_watched:
            self._is_watched = True
            detach(self._watch)
        self.look_again()
        try:
            await step.stand_by(wait.ended.get())
        finally:
            del self._blocked[step]
            wait.heard.end()
            self.look_again()

    def look_again(self) -> None:
        self._changed.end()

    @property
    def _open(self) -> dict[Step, _Wait]:
        """Less those that a handler or a turn has left behind, and is about to cancel."""
        return {step: wait for step, wait in self._blocked.items() if not step.scope.is_stray}

    async def _watch(self) -> None:
        current_scope.set(None)  # so that its own timers are not taken for the run's
        try:
            patience = math.inf
            while self._blocked and not self._recorder.closed:
                patience = await self._take_turn(patience)
        except Exception as error:
            self._end_all(error)
        finally:
            self._is_watched = False

    async def _take_turn(self, patience: float) -> float:
        """`patience` is the time until which other tasks may hold the run open. Gives the next."""
        recorder, policy = self._recorder, self._recorder.policy
        was_idle = recorder.order.is_idle
        await self._let_code_catch_up()
        self._changed = changed = Future[None]()
        await policy.fetch_news([wait.ask for wait in self._open.values()])
        recorder.check()
        waits = self._open
        if changed.is_done or (recorder.order.is_idle and not was_idle):
            return math.inf
        if not waits or recorder.closed or not recorder.order.is_idle:
            await self._until(changed, 0.05 if waits else PATIENCE)
        elif any("answer" in wait.ask for wait in waits.values()):
            await self._end(waits, self._first_to_end([wait.ask for wait in waits.values()]))
        elif policy.take_cancel():
            for step in waits:
                step.interrupt()
            await self._until_heard(*waits)
        elif policy.has_yet_to_wait and not self._has_steps_running(waits) and self._next_timer() == math.inf:
            # Even if its answer is there already. Or whether the state so far is committed, and whether a
            # failure then parks the actor, would depend on which of the two came first.
            return await self._come_to_rest(changed, patience)
        elif answer := first_answer(policy, (wait.ask for wait in waits.values())):
            await self._end(waits, self._record(answer))
        elif self._has_steps_running(waits):
            expiries = (wait.ask.get("expires", math.inf) - policy.now() for wait in waits.values())
            await self._until(changed, min((left for left in expiries if left > 0), default=math.inf))
        else:
            return await self._come_to_rest(changed, min(patience, anyio.current_time() + PATIENCE))
        return math.inf

    async def _let_code_catch_up(self) -> None:
        self._gate = gate = Future[None]()
        try:
            await let_others_run()
        finally:
            gate.end()

    def _first_to_end(self, asks: list[Record]) -> str:
        """Some were answered between two runs. The code hears all in the order in which they came."""
        policy, answered = self._recorder.policy, self._recorder.log.answered

        def came(ask: Record) -> float:
            """One that has taken a signal must not lose."""
            return -math.inf if "signal" in ask and "expired" not in ask else answered[ask["id"]]

        first = min((ask for ask in asks if "answer" in ask), key=came)
        other = first_answer(policy, (ask for ask in asks if "answer" not in ask))
        return self._record(other) if other and other["at"] < came(first) else str(first["id"])

    def _record(self, answer: Record) -> str:
        self._recorder.policy.write({"kind": "answer", **answer}, None)
        return str(answer["id"])

    async def _end(self, waits: dict[Step, _Wait], ask_id: str) -> None:
        step = next(step for step, wait in waits.items() if wait.ask["id"] == ask_id)
        self._gate = waits[step].heard
        waits[step].ended.end()
        await self._until_heard(step)

    async def _come_to_rest(self, changed: Future[None], patience: float) -> float:
        recorder = self._recorder
        if (
            due := self._next_timer()
        ) < patience:  # a task that sleeps for a moment may have a step to make yet
            await self._until(changed, max(due - anyio.current_time(), 0.001))
            return math.inf if changed.is_done else patience
        asks = [wait.ask for wait in self._open.values()]
        if not await recorder.policy.seal(asks, lambda: changed.is_done):
            self._end_all(Suspended())
            await self._until_heard(*self._blocked)
        return math.inf

    def _has_steps_running(self, waits: dict[Step, _Wait]) -> bool:
        around = {each for step in waits for each in (step, *step.scope.in_step)}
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
