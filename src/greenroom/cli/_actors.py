"""`actors`."""

import json
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Annotated, Any

from typer import Argument, Option

from greenroom.runtime import AgentId
from greenroom.state import NotWaitingError, Store, StoredActor, StoredDeadLetter, StoredValue, open_store

from ._options import DEFAULT_STORE, AsJson, Location
from ._output import count, one_line, say, say_json, say_table

_WIDEST = 200  # characters of a value, outside JSON


async def actors(
    name: Annotated[str | None, Argument(metavar="[TYPE[/KEY]]", help="One type, or one actor.")] = None,
    dead: Annotated[bool, Option("--dead", help="List dead letters.")] = False,
    retry: Annotated[str | None, Option(metavar="ID", help="Retry a dead letter, or `all`.")] = None,
    delete: Annotated[bool, Option("--delete", help="Delete the actor with all its records.")] = False,
    give_up: Annotated[
        bool, Option("--give-up", help="End the message that the actor is parked on, or waits in.")
    ] = False,
    nats: Annotated[
        str | None, Option(envvar="GREENROOM_NATS", metavar="URL", help="For --delete on a cluster.")
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="At most so many of each kind.")] = 1_000,
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List a store's durable actors, or show one: its state, waits, mail, schedules and recorded messages."""
    id = AgentId.from_str(name) if name and "/" in name else None
    if dead + (retry is not None) + delete + give_up > 1:
        raise ValueError("Give only one of --dead, --retry, --give-up and --delete")
    if (delete or give_up) and id is None:
        raise ValueError(f"{'--delete' if delete else '--give-up'} needs one actor, as TYPE/KEY")
    async with open_store(location, create=False) as store:
        if dead or retry is not None:
            letters = await store.actors.dead_letters(id, limit=limit)
            letters = [each for each in letters if id or name in (None, each.recipient.type)]
            if retry is not None:
                return await _retry(store, letters, retry)
            return say_json(_plain(letters)) if as_json else _list_dead(letters)
        if id is None:
            found = await store.actors.summaries(type=name, limit=limit)
            rows = [(one_line(str(a.id)), str(a.mail), str(a.schedules), str(a.dead_letters)) for a in found]
            return (
                say_json(_plain(found))
                if as_json
                else say_table([("ID", "MAIL", "SCHEDULES", "DEAD"), *rows])
            )
        actor = await store.actors.read(id, limit=limit)
        if actor.state is None and not (actor.mail or actor.schedules or actor.messages):
            raise ValueError(f"The store has nothing of an actor {name!r}")
        if give_up:
            return await _give_up(store, id)
        if delete:
            return await _delete(store, id, nats)
        return say_json(_plain(actor)) if as_json else _show(actor)


async def _retry(store: Store, letters: Sequence[StoredDeadLetter], wanted: str) -> None:
    chosen = [each for each in letters if wanted in ("all", each.id)]
    if not chosen and wanted != "all":
        raise ValueError(f"There is no dead letter {wanted!r}")
    say(f"Queued {count(sum([await store.actors.retry(each) for each in chosen]), 'dead letter')} again.")


async def _give_up(store: Store, id: AgentId) -> None:
    try:
        await store.actors.give_up(id)
    except NotWaitingError as error:
        raise ValueError(str(error)) from None
    say(one_line(f"Gave up the message of {id}. It goes on to its next once a worker has it."))


async def _delete(store: Store, id: AgentId, nats: str | None) -> None:
    if nats is None:
        await store.actors.delete(id)
    else:
        from greenroom.runtime.cluster import NatsRuntime

        async with NatsRuntime(nats, store=store) as runtime:
            await runtime.delete_actor(id)
    say(f"Deleted {id}.")


def _list_dead(letters: Sequence[StoredDeadLetter]) -> None:
    rows = [
        (each.id, one_line(str(each.recipient)), _time(each.at), each.message.type, _failure(each))
        for each in letters
    ]
    say_table([("ID", "ACTOR", "FAILED", "MESSAGE", "ERROR"), *rows])


def _show(actor: StoredActor) -> None:
    say(f"State: {json.dumps(_plain(actor.state), indent=2, ensure_ascii=False)}")
    if actor.waiting:
        say(f"Waits for: {len(actor.waiting)}")
    for ask in actor.waiting:
        until = f"  until {_time(ask.expires)}" if ask.expires else ""
        say(f"  {ask.id}  {ask.kind}  {one_line(ask.prompt)}{until}")
    say(f"Mail: {len(actor.mail)}")
    for each in actor.mail:
        say(f"  {each.id}  {_brief(each.message)}{'  (started)' if each.started else ''}")
    say(f"Schedules: {len(actor.schedules)}")
    for timer in actor.schedules:
        rule = f"  every {timer.every}" if timer.every else ""
        rule += f"  cron {timer.cron} in {timer.timezone or 'UTC'}" if timer.cron else ""
        say(f"  {timer.name or '(send_later)'}  {_time(timer.due)}{rule}  {_brief(timer.message)}")
    say(f"Messages: {len(actor.messages)}")
    for message in actor.messages:
        title = f"{one_line(message.message_id or message.id)}  {_time(message.at)}  {message.type or '?'}"
        outcome = message.error or message.reply
        say(f"  {title}  {message.status}{f': {_brief(outcome)}' if outcome else ''}")
        for step in message.steps:
            result = f": {_brief(step.result)}" if step.result is not None else ""
            say(f"    {step.kind} {one_line(step.name)}  {step.status}{result}")
    say(f"Dead letters: {len(actor.dead_letters)}")
    for letter in actor.dead_letters:
        say(f"  {letter.id}  {_brief(letter.message)}  {_failure(letter)}")


def _failure(letter: StoredDeadLetter) -> str:
    return f"{'(parked) ' * letter.is_parked}{_brief(letter.error)}"


def _time(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}"


def _brief(value: Any) -> str:
    if isinstance(value, Exception):
        text = f"{type(value).__name__}: {value}"
    elif isinstance(value, StoredValue):
        text = f"{value.type} {_brief(value.data)}"
    else:
        text = json.dumps(_plain(value), ensure_ascii=False)
    return one_line(text if len(text) <= _WIDEST else f"{text[:_WIDEST]}...")


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, Exception):
        return {"type": type(value).__name__, "text": str(value)}
    if is_dataclass(value) and not isinstance(value, AgentId):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, datetime):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)
