"""A message that a turn sends to an actor outside its team is a step, and that actor inherits nothing."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from uuid import uuid4

from greenroom.runtime import CancellationToken, DefaultTopicId, SerializationError, TopicId
from greenroom.runtime._internal import (
    CalleeWaits,
    EffectKey,
    Outgoing,
    Timer,
    WaitingKey,
    decode_value,
    encode_value,
    outside_turn,
)

from ._functions import idempotency_key
from ._scope import Scope
from ._step import Step
from ._values import Arguments


class StepOutbox:
    async def send(self, outgoing: Outgoing, send: Callable[[str | None], Awaitable[Any]]) -> Any:
        if Scope.lacks("message"):
            if not _is_private(outgoing):
                _announce(outgoing)
            return await send(None)
        if _is_private(outgoing):
            with _without_key():
                return await send(None)

        async def leave(key: str | None) -> Any:
            with outside_turn():
                return await send(key and key_class(key))

        key_class = EffectKey
        if (step := _begin(outgoing)) is None:
            return await leave(None)
        if step.recorder.policy.takes_replies and step.may_wait:
            key_class = WaitingKey
        if (entry := step.entry) and entry.outcome and entry.outcome.get("value", b"") is None:
            await step.recall()  # release 0.2.0 could not record the reply, and asked again under the key
            _announce(outgoing)
            return await leave(entry.effect_key)
        dump, load = partial(encode_value, outgoing.codec), partial(decode_value, outgoing.codec)
        if not (entry and "reply" in entry.asks):
            try:
                return await step.run(lambda: leave(idempotency_key()), dump, load)
            except CalleeWaits as callee:
                expires = None if callee.timeout is None else step.recorder.policy.now() + callee.timeout
                step.details = {"from": callee.address, "request": callee.name, "expires": expires}
        elif recorded := await step.recall():
            return load(recorded[0])
        return await _reply_from_inbox(step, outgoing)

    def schedule(self, outgoing: Outgoing, timer: Timer) -> CancellationToken:
        if (step := None if _is_private(outgoing) else _begin(outgoing)) is None:
            if not _is_private(outgoing):
                _announce(outgoing)
            with outside_turn():
                return timer.start(uuid4().hex)
        step.pass_by()
        recorder, entry = step.recorder, step.entry
        if entry and not (recorder.policy.is_real and entry.effect_key):
            return CancellationToken()
        if entry and entry.outcome:
            token, due = timer.find(entry.effect_key or ""), entry.outcome.get("due", 0)
        else:
            step.scope.refuse_stray(step.title)
            key, due = recorder.note_start(step), timer.now() + timer.delay
            with outside_turn():
                token = timer.start(key)
            recorder.note_outcome(step, {"value": None, "due": due})

        def take_back() -> None:
            """Should this try fail, the next must set the timer again, unless it has fired."""
            if timer.now() < due:
                recorder.held[step.key] = step

        token.add_callback(take_back)
        return token


Scope.outbox = StepOutbox()


async def _reply_from_inbox(step: Step, outgoing: Outgoing) -> Any:
    """The recipient waits, so its sender waits too."""
    from greenroom.runtime.durable._internal import result_of  # a program with no store does not load it

    outcome = await step.ask("reply", f"Waiting for the reply of {outgoing.to}")
    try:
        if outcome is False:
            raise TimeoutError(f"{outgoing.to} did not reply in time")
        reply = result_of(outgoing.codec, outcome)
    except Exception as error:
        await step.fail(error)
        raise
    await step.commit(outcome)
    return reply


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
    if (scope := Scope.current()) is None or Scope.lacks("message"):
        return None
    message, to = outgoing.message, outgoing.to
    try:
        encode_value(outgoing.codec, message)
    except SerializationError:
        if not Scope.lacks("whole values"):
            raise
        _announce(outgoing)
        return None
    # In a team, the default source is the team's id, which is new in each process.
    is_default = isinstance(to, TopicId) and to.source == DefaultTopicId().source
    name = f"{outgoing.verb} {to.type if is_default else to}"
    given = Arguments([message], scope, given_only=True)
    return Step.begin(
        "message", name, lambda: [type(message).__name__, *given.describe()], known_by=given.identify
    )
