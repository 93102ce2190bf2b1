"""A step that has ended does not run again. Its code sees what it saw then, in the order of the record."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import anyio

from greenroom.runtime._internal import cancellation, turn_local

from ._changes import redo_changes
from ._log import Entry, Event, Record

if TYPE_CHECKING:
    from ._step import Step

_SLACK = 60.0  # seconds, beyond twice as long as it took at first, for a step to be cancelled again

reply_listeners: ContextVar[tuple[Callable[[Any], None], ...]] = turn_local("greenroom.reply_listeners", ())
"""Told of each model reply inside a step that is read back, since that call is not even begun again."""


def report_replies(replies: Iterable[Any]) -> None:
    for reply in replies:
        for listen in reply_listeners.get():
            listen(reply)


async def read_back(step: Step, entry: Entry, ending: Record) -> None:
    """Until the step has ended again, in its turn. One that its code had cancelled does not return."""
    recorder = step.recorder
    recorder.index.claim_inside(step.key)
    recorder.read_back += 1
    recorder.wake()
    for event in recorder.order.inside(step.key):
        if event.kind == "callback":
            await recorder.policy.replay(recorder.log.events[event], entry)  # it waits for its turn itself
        else:
            await _play(step, event, recorder.log.events[event])
    await recorder.policy.replay(ending, entry)
    if entry.cancel:
        await _be_cancelled(step, entry.cancel)
    await _play(step, Event(step.key, "end"), ending)
    recorder.check()


async def _play(step: Step, event: Event, record: Record) -> None:
    """Let a recorded event of the step's, or of one within it, happen again in its turn."""
    recorder = step.recorder
    recorder.index.claim(event.key)
    await recorder.order.wait_for(event, step)
    if "changes" in record:
        await redo_changes(record, step, step.scope)
    recorder.order.done(event)


async def _be_cancelled(step: Step, record: Record) -> NoReturn:
    """The code never saw the step end. So it blocks, and whatever cancelled it then does so again."""
    recorder, event, edge = step.recorder, Event(step.key, "cancel"), step.scope.edge
    step.was_cancelled = True
    step.hold()
    try:
        if "by_token" in record:  # nothing here listens to that token, so its turn is the only sign
            await recorder.order.wait_for(event, step)
            raise cancellation()
        recorder.order.expect(event)
        if edge:
            edge.busy -= 1
            recorder.wake()
        try:
            await step.stoppable(anyio.sleep(2 * record["after"] + _SLACK))
        finally:
            if edge:
                edge.busy += 1
    finally:
        with anyio.CancelScope(shield=True):
            await redo_changes(record, step, step.scope)
        recorder.order.done(event)
    recorder.diverge(step.actor, f"{step.title} was cancelled, and is not today")
