"""Waiting in a handler or a turn, with no process held, and what such code may ask about its own run."""

from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import anyio

from .._errors import ConversationError, note_outcome
from ._ask import Approval, moment, seconds
from ._scope import Scope
from ._step import Step
from ._values import is_plain_input

T = TypeVar("T")

READING = "reading: "  # before the name of a choice that `as_first_read` has recorded
MAX_SIGNALS = 1000
"""That are kept for an actor or a conversation which does not wait for them yet."""


async def wait_for(name: str, *, timeout: float | timedelta | None = None) -> Any:
    """The value of the next signal called `name`, or `TimeoutError` after `timeout`.

    The handler or the turn runs again from its start when the wait ends, so a tool that waits must be a
    `@workflow`.
    """
    patience = seconds(timeout, "timeout")
    checked_signal(name, None)
    if (step := Step.begin("input", f"signal {name}", list)) is None:
        raise ConversationError(f"Only a Conversation or a durable actor can wait for the signal {name!r}")
    outcome = await _wait(step, name, patience)
    if outcome.get("expired"):
        raise note_outcome(TimeoutError(f"The signal {name!r} did not come in time"), is_unknown=False)
    return outcome["value"]


async def wait_for_approval(prompt: str, *, timeout: float | timedelta | None = None) -> Approval:
    """Put a question in the inbox, and give a person's yes or no, or raise `TimeoutError` after `timeout`.

    The answer is true for a yes, and says who gave it and why. The wait is like that of `wait_for`.
    """
    patience = seconds(timeout, "timeout")
    if not (isinstance(prompt, str) and prompt.strip()):
        raise ValueError(f"An approval's prompt is text that says what is to be approved, not {prompt!r:.80}")
    # The prompt identifies the step, so that a yes to one question is never taken for a yes to another.
    if (step := Step.begin("input", "approval", lambda: [prompt])) is None:
        raise ConversationError(f"Only a Conversation or a durable actor can wait for approval: {prompt}")
    if recorded := await step.recall():
        [outcome] = recorded
    else:
        step.details = {"expires": None if patience is None else step.recorder.policy.now() + patience}
        await step.ask("approval", prompt)
        assert step.entry is not None
        ask = step.entry.asks["approval"]
        outcome = {name: ask[name] for name in ("answer", "approval", "expired") if name in ask}
        await step.commit(outcome)
    if "expired" in outcome:
        raise note_outcome(TimeoutError(f"Nobody answered in time: {prompt}"), is_unknown=False)
    return Approval.from_record(outcome)


async def sleep(duration: float | timedelta) -> None:
    """Wait for so long, as `wait_for` does. Outside a durable handler or a recorded turn it only sleeps."""
    if (length := seconds(duration, "duration")) is None:
        raise TypeError("A duration is a timedelta or a number of seconds")
    step = Step.begin("input", "sleep", list)
    await (_wait(step, None, length) if step else anyio.sleep(length))


async def sleep_before_retry(length: float, title: str, error: Exception) -> None:
    """A sleep that tells an operator why, and that their retry ends early."""
    step = Step.begin("input", "sleep", list)
    assert step is not None
    step.recorder.retrying[step.key] = error
    step.details = {"retries_asked": step.recorder.policy.retries_asked}
    # Not the error's text, which a host keeps from those who can read its asks.
    await _wait(step, None, length, f"Trying {title} again in {length:.0f} s, after {type(error).__name__}")


async def _wait(step: Step, name: str | None, patience: float | None, prompt: str = "") -> Any:
    step.length = None if name else patience
    if recorded := await step.recall():
        return recorded[0]
    step.refuse_wait_in_step()  # also if the signal has come, so that the first test shows it
    policy, ask = step.recorder.policy, step.entry.asks.get("signal", {}) if step.entry else {}
    # A wait of an earlier format does not block, and so has no turn at which to take its signal.
    takes_it_now = name and "answer" not in ask and not policy.blocks_for(step, "signal")
    if takes_it_now and name and (early := policy.kept_signal(name)):
        outcome = {"value": early["value"], "signal": early["id"]}
    else:
        expires = None if patience is None else policy.now() + patience
        step.details = {**step.details, "signal": name, "expires": expires}
        prompt = prompt or (f"Waiting for the signal {name!r}" if name else f"Sleeping for {patience:g} s")
        value = await step.ask("signal", prompt)
        assert step.entry is not None
        outcome = {"value": value, "expired": "expired" in step.entry.asks["signal"]}
    await step.commit(outcome)
    return outcome


def checked_signal(name: str, value: Any) -> Any:
    """A signal's value, if it may be sent."""
    if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        raise ValueError(f"A signal's name is 1 to 200 printable characters, not {name!r:.80}")
    if not is_plain_input(value, "A signal's value"):
        raise ValueError(f"A signal's value is plain data, not {type(value).__name__}")
    return value


def now() -> datetime:
    """The time in UTC by the runtime's clock. Each run of a handler or a turn gets what the first got."""
    if (step := Step.begin("choice", "now", list)) is None:
        return datetime.now(UTC)
    return moment(_chosen(step, step.recorder.policy.now()))


async def patched(name: str) -> bool:
    """True for a handler or a turn that gets here for the first time, and false for one already past it."""
    if (step := Step.begin("choice", f"patched {name}", list)) is None:
        return True
    index = step.recorder.index
    if earlier := next((e for e in index.log.entries.values() if e.name == step.name and e.outcome), None):
        assert earlier.outcome is not None
        return bool(_chosen(step, earlier.outcome["value"]))
    # Whatever is on record and has not been reached lies ahead, unless it is another task's.
    ahead = (entry for entry in index.left_over() if not index.runs_beside(entry.key, step.key))
    return bool(_chosen(step, next(ahead, None) is None))


def as_first_read(name: str, today: T, *, unless: object = ...) -> T:
    """For what the clock or another task tells a team that runs within a handler or a turn.

    That code may run again after the team has ended, and must then get what it got the first time. A value
    that is `unless` is not recorded. A conversation's own team needs none, since it commits its stops.
    """
    scope = Scope.current()
    return today if scope is None or scope.edge is None else recorded_reading(name, today, unless=unless)


def recorded_reading(name: str, today: T, *, unless: object = ...) -> T:
    """The same for any team, and for what happens in the middle of a turn."""
    if (step := Step.begin("choice", READING + name, list)) is None or (today is unless and not step.entry):
        return today
    value: T = _chosen(step, today)
    return value


def _chosen(step: Step, today: Any) -> Any:
    step.pass_by()
    if (entry := step.entry) and entry.outcome:
        return entry.outcome["value"]
    if step.recorder.policy.is_live:
        step.recorder.note_outcome(step, {"value": today})
    return today
