"""How `actors` prints what a store holds."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from greenroom.state import (
    ActorCount,
    ActorSummary,
    RecordedMessage,
    StoredActor,
    StoredAsk,
    StoredDeadLetter,
    StoredValue,
)

from ._output import count, one_line, plain, say, say_table, without_empty

_WIDEST = 200  # characters of a value, outside JSON


def list_actors(found: Sequence[ActorSummary]) -> None:
    rows = [
        (
            one_line(str(each.id)),
            *map(str, (each.mail, each.schedules, each.dead_letters, each.status)),
            _time(each.since) if each.since else "",
            " ".join(f"{name}={value}" for name, value in each.fields.items()),
            _why(each),
        )
        for each in found
    ]
    heading = "ID", "MAIL", "SCHEDULES", "DEAD", "STATUS", "SINCE", "FIELDS", "WHY"
    say_table(without_empty([heading, *rows], keep=6))


def list_counts(counts: Sequence[ActorCount]) -> None:
    rows = [(one_line(each.type), each.status, f"{each.actors:,}", _time(each.since)) for each in counts]
    say_table([("TYPE", "STATUS", "ACTORS", "OLDEST"), *rows])


def list_asks(asks: Sequence[StoredAsk]) -> None:
    rows = [
        (each.id, one_line(str(each.actor)), _time(each.since), one_line(each.ask.prompt)) for each in asks
    ]
    say_table([("ID", "ACTOR", "SINCE", "ASK"), *rows])


def list_dead(letters: Sequence[StoredDeadLetter]) -> None:
    rows = [
        (each.id, one_line(str(each.recipient)), _time(each.at), each.message.title, _failure(each))
        for each in letters
    ]
    say_table([("ID", "ACTOR", "FAILED", "MESSAGE", "ERROR"), *rows])


def show(actor: StoredActor) -> None:
    if summary := actor.summary:
        since = f" since {_time(summary.since)}" if summary.since else ""
        say(f"Status: {summary.status}{since}{f': {why}' if (why := _why(summary)) else ''}")
    say(f"State: {json.dumps(plain(actor.state), indent=2, ensure_ascii=False)}")
    if actor.waiting:
        say(f"Waits for: {len(actor.waiting)}")
    for ask in actor.waiting:
        until = f"  until {_time(ask.expires)}" if ask.expires else ""
        say(f"  {ask.id}  {ask.kind}  {one_line(ask.prompt)}{until}")
    _heading("Mail", actor.mail, summary.mail if summary else 0)
    for each in actor.mail:
        say(f"  {each.id}  {_brief(each.message)}{'  (started)' if each.started else ''}")
    _heading("Schedules", actor.schedules, summary.schedules if summary else 0)
    for timer in actor.schedules:
        rule = f"  every {timer.every}" if timer.every else ""
        rule += f"  cron {timer.cron} in {timer.timezone or 'UTC'}" if timer.cron else ""
        say(f"  {timer.name or '(send_later)'}  {_time(timer.due)}{rule}  {_brief(timer.message)}")
    _heading("Messages", actor.messages, len(actor.messages) + actor.earlier_messages)
    for message in actor.messages:
        _show_message(message)
    _heading("Dead letters", actor.dead_letters, summary.dead_letters if summary else 0)
    for letter in actor.dead_letters:
        say(f"  {letter.id}  {_brief(letter.message)}  {_failure(letter)}")


def _heading(title: str, shown: Sequence[object], total: int) -> None:
    say(f"{title}: {len(shown)}{f' of {total:,}. --limit shows more' if total > len(shown) else ''}")


def _show_message(message: RecordedMessage) -> None:
    name, outcome = message.method or message.type or "?", message.error or message.reply
    title = f"{message.id}  {_time(message.started)}  {name}"
    title += f" ({one_line(message.message_id)})" if message.message_id else ""
    say(f"  {title}  {message.status}{f': {_brief(outcome)}' if outcome else ''}")
    for step in message.steps:
        for wait in step.waits:
            end = (
                "expired"
                if wait.expired
                else f"answered {_brief(wait.answer)}"
                if wait.answer is not None
                else "ended"
            )
            fate = f"{end} at {_time(wait.ended)}" if wait.ended else step.status
            say(f"    {_time(wait.started)}  {one_line(wait.ask.prompt)}  {fate}")
        if not (step.waits and step.kind == "input"):  # such a step is only its wait
            result = f": {_brief(step.error or step.result)}" if step.result is not None else ""
            say(f"    {_time(step.started)}  {step.kind} {one_line(step.name)}  {step.status}{result}")


def _why(summary: ActorSummary) -> str:
    parts = [f"{summary.title}, at the step {summary.step!r}" if summary.step else summary.title or ""]
    if summary.error:
        parts.append(_brief(summary.error))
    elif summary.limit:
        parts.append(f"Waiting for a share of the limit {summary.limit!r}")
    elif waits := summary.waiting:
        parts.append(waits[0].prompt + (f", and {count(len(waits) - 1, 'other wait')}" if waits[1:] else ""))
    until = f" (until {_time(summary.until)})" if summary.until else ""
    return one_line(": ".join(parts) + until)


def _failure(letter: StoredDeadLetter) -> str:
    return f"{'(parked) ' * letter.is_parked}{_brief(letter.error)}"


def _time(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}"


def _brief(value: Any) -> str:
    if isinstance(value, Exception):
        text = f"{type(value).__name__}: {value}"
    elif isinstance(value, StoredValue):
        is_plain = isinstance(value.data, str | int | float | None) or value.type in ("list", "dict")
        text = _brief(value.data) if is_plain else f"{value.type} {_brief(value.data)}"
        if value.type == "MethodCall":
            text = f"{value.title} {_brief(value.data['arguments'])}"
    else:
        text = json.dumps(plain(value), ensure_ascii=False)
    return one_line(text if len(text) <= _WIDEST else f"{text[:_WIDEST]}...")
