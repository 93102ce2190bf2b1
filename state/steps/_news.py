"""What comes to a handler from outside while it runs or waits: signals, answers, replies, time and a cancel.

The engine puts all but signals in the message's history as they arrive, and the handler's record takes them
from there. A signal belongs to no message, so it stays in the inbox until the commit that records its use.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING

from greenroom.runtime import detach, pack, unpack

from ._log import Record
from ._waits import OF_PEOPLE, answer_for, expiry_of

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import Pause, StepHost

    from ._recorder import Policy
    from ._step import Step


def answer_part(ask: Record) -> str:
    return f"answer/{ask['id']}"


class News:
    def __init__(self, policy: Policy, host: StepHost) -> None:
        self._policy, self._host = policy, host
        self.has_cancelled = any("cancelled" in (each.outcome or ()) for each in policy.log.entries.values())
        self._has_heard_cancel = False
        self._before_cancel: set[str] = set()  # the steps that had begun, and have yet to pass it on
        if self.has_cancelled:
            events = takewhile(lambda event: "cancelled" not in policy.log.events[event], policy.log.events)
            self._before_cancel = {event.key for event in events}

    def take_peoples_answers(self) -> None:
        """Only before the handler starts, since a person may edit the call that they approve."""
        for ask in self._policy.log.asks.values():
            if ask["ask"] in OF_PEOPLE and "answer" not in ask:
                data = self._host.history.parts.get(answer_part(ask))
                if data or ask.get("expires", math.inf) <= self._host.now():
                    answer = expiry_of(ask) if data is None else unpack(data)
                    self._policy.write({"kind": "answer", "id": ask["id"], **answer}, None)

    async def fetch(self, asks: list[Record]) -> None:
        self._pass_cancel_on(asks)  # a request that was running then may have come to wait since
        if any("signal" in ask for ask in asks):
            await self._host.attempt.read_signals()

    def answer_to(self, ask: Record) -> Record | None:
        host = self._host
        if (signal := host.attempt.first_signal(ask.get("signal", ""))) and signal.mail:
            return {"id": ask["id"], "at": signal.at, "value": signal.value, "signal": signal.mail.name}
        if ask["ask"] == "reply" and (reply := host.history.reply(ask["request"])):
            return {"id": ask["id"], "at": reply[0], "value": reply[1]}
        return expiry_of(ask, host.now()) if self._is_hurried(ask) else None

    def _is_hurried(self, ask: Record) -> bool:
        """Whether it is the sleep before a step's next try, and an operator has since asked for that try."""
        return "retries_asked" in ask and ask["retries_asked"] < self._policy.retries_asked

    def pause(self, asks: list[Record]) -> Pause:
        from greenroom.runtime.durable._internal import Pause, encode_error

        errors = self._policy.recorder.retrying
        parts = self._host.history.parts
        is_answered = any(answer_for(self._policy, ask) or answer_part(ask) in parts for ask in asks)
        expiry = min((ask["expires"] for ask in asks if "expires" in ask), default=None)
        return Pause(
            until=1.0 if is_answered else expiry,
            signals=[ask["signal"] for ask in asks if "signal" in ask],
            callees=[ask["from"] for ask in asks if "from" in ask],
            asks=pack([{name: value for name, value in ask.items() if name != "schema"} for ask in asks]),
            needs_person=any(ask["ask"] in OF_PEOPLE for ask in asks),
            retrying=next((encode_error(errors[ask["key"]]) for ask in asks if ask["key"] in errors), None),
        )

    # A cancel

    def take_cancel(self) -> bool:
        if self.has_cancelled:
            return False
        self.has_cancelled = True
        self._before_cancel = set(self._policy.log.entries)
        self._pass_cancel_on(self._policy.log.asks.values())
        for step in self._policy.recorder.queued:
            step.interrupt()
        return True

    def _pass_cancel_on(self, asks: Iterable[Record]) -> None:
        for ask in asks:
            if ask["ask"] == "reply" and "answer" not in ask and ask["key"] in self._before_cancel:
                self._before_cancel.remove(ask["key"])
                self._host.attempt.pass_cancel_on(ask["from"], ask["request"])

    def hear(self) -> None:
        self._policy.recorder.hear()
        if self._host.is_asked_to_cancel and not (self.has_cancelled or self._has_heard_cancel):
            self._has_heard_cancel = True
            detach(self._stop_slow_steps)

    async def _stop_slow_steps(self) -> None:
        """A running step may finish first. One that is cut off leaves its handler unsure what to undo."""
        recorder = self._policy.recorder

        def stoppable() -> list[Step]:
            return [step for step in recorder.running if not step.can_wait]

        def is_only_queued() -> bool:
            return bool(recorder.queued) and all(step in recorder.queued for step in stoppable())

        await recorder.wait_until(lambda: self.has_cancelled or not recorder.running or is_only_queued())
        if ((steps := stoppable()) or recorder.queued) and not recorder.closed and self.take_cancel():
            for step in steps:
                step.interrupt()
