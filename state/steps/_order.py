"""Hands the results of steps to their code one at a time, in the order of the record.

Code can see the order in which its steps end: `as_completed` does, and so does any task that appends to a
list. A step that is read back takes no time, so a second run would otherwise see them end in the order in
which they were asked for, and might book the slower firm this time.

So there is one queue. It starts with the recorded events, and each new event joins its end as it is recorded.
A step goes on only when its event is at the head, and only after the event loop has let the code act on the
event before. The first run passes through the same queue as the second, which is why they agree.

A recorded event may never come, since a deploy may have dropped its step. If the code has plainly passed it,
it is skipped at once. If another task might yet reach it, it is waited for, but only for `PATIENCE`.

A deploy may also put in a call that is no effect, ahead of recorded steps that are still to come. Such a call
overtakes them and leaves them their order. Its record says where it went in, for the runs after this one.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import anyio

from greenroom.runtime._internal import current_task, let_others_run

from ._index import StepIndex
from ._log import EFFECTS, Call, Entry, Event, StepLog, ancestors, put

PATIENCE = 5.0
"""Seconds for which a step waits for other tasks to reach their recorded steps."""

_Listener = Callable[[Call | None, Entry], None]


class Order:
    on_waited_out: _Listener | None = None
    _moved_at = -math.inf
    _last_task: object = None
    _new_ends = _recorded = 0
    _overtakers: Mapping[str, Any] = MappingProxyType({})  # the steps, by key
    _overtaken: Event | None = None  # it has been waited for in vain, and need not be again

    def __init__(self, log: StepLog, index: StepIndex, on_waited_out: _Listener) -> None:
        self._log, self._index = log, index
        self._queue: OrderedDict[Event, bool] = OrderedDict()  # each with whether it is from the record
        self._inside: dict[str, list[Event]] = {}  # the recorded events within each step
        self._expected: dict[Event, None] = {}
        self._waiters: dict[Event, list[anyio.Event]] = {}
        if log.events and "order" not in index.lacks:
            self.on_waited_out = on_waited_out  # it closes a cycle, and a first run needs none
            for event, record in log.events.items():
                if event.kind != "end" or not log.entries[event.key].cancel:
                    self._load(event, has_to_be_played=event.kind == "callback" or "changes" in record)

    def _load(self, event: Event, *, has_to_be_played: bool) -> None:
        """The code inside a step that has ended does not run again, so most events there never come."""
        around = [entry for key in ancestors(event.key) if (entry := self._log.entries.get(key))]
        if has_to_be_played or not any(entry.ending for entry in around):
            self._queue[event] = True
            self._recorded += 1
            for entry in around:
                self._inside.setdefault(entry.key, []).append(event)

    def let_go(self) -> None:
        """Of all that refers back to it, once its run is over."""
        self.on_waited_out = self._last_task = None

    def inside(self, key: str) -> list[Event]:
        """The recorded events within a step that have yet to happen again."""
        return [event for event in self._inside.get(key, ()) if event in self._queue]

    def drop_inside(self, scope_key: str) -> None:
        for event in [event for event in self._queue if event.key.startswith(f"{scope_key}/")]:
            self.done(event)

    @property
    def has_new_ends(self) -> bool:
        """Whether a step has ended in this run, and its code has yet to hear of it."""
        return bool(self._new_ends)

    @property
    def is_idle(self) -> bool:
        """Whether the code has heard of every event, and no step is in line."""
        return not self._queue

    def has_come(self, key: str) -> bool:
        """Whether the code has heard how a step ended."""
        return Event(key, "end") not in self._queue and Event(key, "cancel") not in self._queue

    def place_for(self, call: Call) -> Event | None:
        """The recorded event that a new call's end goes before, if it is not to be the last."""
        if call.key not in self._overtakers:
            return None
        return next((event for event in self._queue if event.key in self._index.unclaimed), None)

    def place_for_cancel(self) -> Event | None:
        """A cancel does not wait for its turn. So it goes before the new ends that are yet to be heard."""
        self._last_task = current_task()
        return next(
            (event for event, is_old in self._queue.items() if not is_old and event.kind == "end"), None
        )

    def add(self, event: Event, before: Event | None = None) -> None:
        if event not in self._queue:
            put(self._queue, event, False, before)
            self._new_ends += event.kind != "run"

    def expect(self, event: Event) -> None:
        """A recorded event is sure to come, however long that takes."""
        self._expected[event] = None

    def done(self, event: Event) -> None:
        if (is_recorded := self._queue.pop(event, None)) is None:
            return
        if is_recorded:
            self._recorded -= 1
        else:
            self._new_ends -= event.kind != "run"
        if self._waiters:
            self._moved_at = anyio.current_time()
            self._wake(event)
            self.look_again()

    def look_again(self) -> None:
        """Wake the step whose event is at the head or, if that may have been passed by, all steps."""
        if self._waiters and (head := next(iter(self._queue), None)):
            self._wake(head)
            if (entry := self._index.unclaimed.get(head.key)) and (
                head == self._overtaken or not entry.in_task
            ):
                self.wake_all()

    def wake_all(self) -> None:
        for event in list(self._waiters):
            self._wake(event)

    async def wait_for(self, event: Event, call: Call) -> None:
        """Wait until it is this event's turn. It stays at the head until it is `done`."""
        since = None
        if self._recorded and event.key == call.key:  # or a step that has lost patience might pass it
            self.expect(event)
        while event in self._queue and (head := next(iter(self._queue))) != event:
            may_overtake = event.kind == "run" and call.kind not in EFFECTS
            entry = self._index.unclaimed.get(head.key)
            is_passed = entry is not None and self._was_passed(entry, call)
            since = anyio.current_time() if since is None else since
            # The head may be the next step of a call that is about to overtake it, or has done so and still
            # runs. So such a call loses patience first, and no other does until it has ended.
            patience = PATIENCE / 2 if may_overtake else PATIENCE
            left = patience - (anyio.current_time() - max(since, self._moved_at))
            if entry and may_overtake and (is_passed or left <= 0 or head == self._overtaken):
                self._overtakers = {**self._overtakers, call.key: call}
                self._overtaken = head
                self._queue.move_to_end(event, last=False)
            elif is_passed:
                self.done(head)
            elif head in self._expected or not self._queue[head]:  # it is on its way
                await self._sleep(event, patience)
            elif left > 0:
                await self._sleep(event, left)
            elif any(step.busy for step in self._overtakers.values() if step.is_running):
                since = None
            else:
                self._give_up(head, call if self._queue[event] and event.key == call.key else None)
        if event in self._queue:
            task, earlier = current_task(), self._last_task
            self._last_task = task
            if self._queue[event] or earlier not in (None, task):
                await let_others_run()

    async def wait_to_run(self, call: Call) -> None:
        """Wait until the code has heard of all that is on record, and so stands where it stood.

        Steps that have waited for that start in the order in which they came.
        """
        if inside := self.inside(call.key):  # but for what this step has to do again
            await self.wait_for(inside[0], call)
        elif self._recorded or (self._queue and next(iter(self._queue)).kind == "run"):
            await self.wait_in_line(call)

    async def wait_in_line(self, call: Call) -> None:
        self.add(event := Event(call.key, "run"))
        try:
            await self.wait_for(event, call)
        finally:
            self.done(event)

    def _was_passed(self, entry: Entry, call: Call) -> bool:
        return not (self._index.may_run_in_tasks(entry, call) or self._index.runs_beside(entry.key, call.key))

    def _give_up(self, head: Event, reader: Call | None) -> None:
        """Go on without an event that nobody has come for. An effect makes its own check as it starts."""
        moved_at, entry = self._moved_at, self._log.entries.get(head.key)
        if entry and self.on_waited_out:
            self.on_waited_out(reader, entry)
        self.done(head)
        self._moved_at = moved_at  # so that the next one that is missing costs no further wait

    async def _sleep(self, event: Event, seconds: float) -> None:
        self._waiters.setdefault(event, []).append(woken := anyio.Event())
        try:
            with anyio.move_on_after(seconds):
                await woken.wait()
        finally:
            if not woken.is_set():
                self._waiters[event].remove(woken)
                if not self._waiters[event]:
                    del self._waiters[event]

    def _wake(self, event: Event) -> None:
        for woken in self._waiters.pop(event, ()):
            woken.set()
