"""A message that a turn sends to an actor outside its team is a step, and that actor inherits nothing."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel

from greenroom.runtime import CancellationToken, DefaultTopicId, SerializationError, TopicId
from greenroom.runtime._internal import EffectKey, Outgoing, decode_value, encode_value, logger, outside_turn

from ._scope import Scope
from ._step import Step
from ._values import describe


class StepOutbox:
    async def send(self, outgoing: Outgoing, send: Callable[[str | None], Awaitable[Any]]) -> Any:
        if Scope.is_positional():
            if not _is_private(outgoing):
                _announce(outgoing)
            return await send(None)
        if _is_private(outgoing):
            with _without_key():
                return await send(None)
        step = _begin(outgoing)
        recorded = step and await step.recall()
        if recorded and recorded[0] is not None:
            return decode_value(outgoing.codec, recorded[0])
        key = step.entry.effect_key if step and step.entry else None  # if its reply went unrecorded
        if step and not recorded:
            key = await step.start()

        async def leave() -> Any:
            with outside_turn():
                return await send(key and EffectKey(key))

        if step is None or recorded:
            _announce(outgoing)
            return await leave()
        reply = await step.attempt(leave)
        await step.commit(_encoded(outgoing, reply))
        return reply

    def schedule(self, outgoing: Outgoing, start: Callable[[], CancellationToken]) -> CancellationToken:
        step = None if _is_private(outgoing) else _begin(outgoing)
        if step and step.entry:
            return CancellationToken()
        if step:
            step.recorder.note_start(step)
        elif not _is_private(outgoing):
            _announce(outgoing)
        with outside_turn():
            timer = start()
        if step:
            step.recorder.note_outcome(step, {"value": None})
        return timer


Scope.outbox = StepOutbox()


def _is_private(outgoing: Outgoing) -> bool:
    """A runtime that the turn made ends with it, so a second try needs its actors to run again."""
    scope = Scope.current()
    return scope is not None and outgoing.origin is scope.recorder


def _announce(outgoing: Outgoing) -> None:
    Scope.announce(f"{outgoing.verb} {outgoing.to}", [type(outgoing.message).__name__])


def _without_key() -> Scope:
    scope = Scope.child(of="message")
    scope.effect_key = None
    return scope


def _begin(outgoing: Outgoing) -> Step | None:
    message = outgoing.message
    if Scope.current() is None or Scope.is_positional() or _encoded(outgoing, message) is None:
        return None
    # A default, such as a new id or the time, differs on each try.
    given = message.model_dump(exclude_unset=True) if isinstance(message, BaseModel) else message
    to = outgoing.to
    # In a team, the default source is the team's id, which is new in each process.
    is_default = isinstance(to, TopicId) and to.source == DefaultTopicId().source
    name = f"{outgoing.verb} {to.type if is_default else to}"
    return Step.begin("message", name, lambda: [type(message).__name__, describe(given)])


def _encoded(outgoing: Outgoing, value: Any) -> bytes | None:
    try:
        return encode_value(outgoing.codec, value)
    except SerializationError as error:
        logger.warning("A message to %s goes unrecorded, so it may be sent again. %s", outgoing.to, error)
        return None
