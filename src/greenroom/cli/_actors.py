"""`actors`: finding and mending durable actors."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from click import IntRange, argument, option

from greenroom.runtime import AgentId
from greenroom.state import (
    ActorSummary,
    AlreadyAnsweredError,
    NotWaitingError,
    Store,
    StoredActor,
    open_store,
)

from . import _options as options
from ._actor_text import list_actors, list_asks, list_counts, list_dead, show
from ._asks import parse_answer
from ._options import read_signal, read_where
from ._output import count, note, one_line, plain, say, say_json

T = TypeVar("T")
Search = dict[str, Any]

_STATUS_HELP = (
    "parked, retrying, waiting, running, queued, dead, idle, or stuck for the three that have failed."
)


@argument("name", required=False, metavar="[TYPE[/KEY]]", help="One type, or one actor.")
@option("--status", multiple=True, metavar="STATUS", help=_STATUS_HELP)
@options.where
@option("--counts", is_flag=True, help="Count them by type and status.")
@option("--dead", is_flag=True, help="List dead letters.")
@option("--asks", is_flag=True, help="List what waits for a person.")
@option("--retry", metavar="WHAT", help="A message's id, TYPE/KEY, or `all`.")
@option("--cancel", is_flag=True, help="Cancel the current message.")
@option("--give-up", is_flag=True, help="End a stuck or waiting message, with no code run.")
@options.signal
@option("--answer", metavar="ASK=ANSWER", help="By its id or its tool. Text, or yes or no.")
@option("--delete", is_flag=True, help="Delete the actor with all its records.")
@option("--all", "every", is_flag=True, help="Act on every actor that matches.")
@option(
    "--nats",
    show_envvar=True,
    envvar="GREENROOM_NATS",
    metavar="URL",
    help="Have --delete wait for a running handler.",
)
@option("--limit", type=IntRange(1), default=1_000, metavar="N", help="List at most so many of each kind.")
@options.store
@options.as_json
async def actors(
    name: str | None,
    status: Sequence[str],
    where: Sequence[str],
    counts: bool,
    dead: bool,
    asks: bool,
    retry: str | None,
    cancel: bool,
    give_up: bool,
    signal: str | None,
    answer: str | None,
    delete: bool,
    every: bool,
    nats: str | None,
    limit: int,
    location: str,
    as_json: bool,
) -> None:
    """Find a store's durable actors, see why one stands where it does, and set it going or end its work."""
    if retry and "/" in retry and name is None:
        name, retry = retry, "all"
    id = AgentId.from_str(name) if name and "/" in name else None
    search: Search = {"type": name, "where": read_where(where), "status": status or None}
    modes = {
        "counts": counts,
        "dead": dead,
        "asks": asks,
        "cancel": cancel,
        "give-up": give_up,
        "delete": delete,
    }
    modes |= {"retry": retry is not None, "signal": signal is not None, "answer": answer is not None}
    if len(given := [f"--{mode}" for mode, is_given in modes.items() if is_given]) > 1:
        raise ValueError(f"Give only one of {' and '.join(given)}")
    if (status or where) and (id or dead or asks or (counts and where) or retry not in (None, "all")):
        raise ValueError(f"{'--where' if where else '--status'} does not go with {name if id else given[0]}")
    async with open_store(location, create=False) as store:
        actions: dict[str, tuple[str, Callable[[Any], Awaitable[object]]]] = {
            "--cancel": ("Cancelled the message of", store.actors.cancel),
            "--give-up": ("Gave up the message of", store.actors.give_up),
            "--signal": ("Signalled", partial(_signal, store, signal or "")),
            "--answer": ("Answered", partial(_answer, store, answer or "")),
            "--delete": ("Deleted", partial(_delete, store, nats)),
        }
        if retry is not None:
            await _retry(store, id, search, retry)
        elif given and given[0] in actions:
            if id is None and not (every and (name or status or where)):
                raise ValueError(f"{given[0]} needs one actor, as TYPE/KEY, or a search and --all")
            await _act(store, id, search, *actions[given[0]])
        elif counts:
            found = [
                each
                for each in await store.actors.counts(status=search["status"])
                if name in (None, each.type)
            ]
            _list(found, list_counts, as_json)
        elif dead:
            letters = await store.actors.dead_letters(id, type=name, limit=limit + 1)
            _list(letters[-limit:], list_dead, as_json, has_more=len(letters) > limit)
        elif asks:
            open_asks = [
                each for each in await store.actors.asks(id) if id or name in (None, each.actor.type)
            ]
            _list(open_asks[:limit], list_asks, as_json, has_more=len(open_asks) > limit)
        elif id is None:
            summaries = await store.actors.summaries(**search, limit=limit + 1)
            _list(summaries[:limit], list_actors, as_json, has_more=len(summaries) > limit)
        else:
            actor = await _read(store, id, limit)
            say_json(plain(actor)) if as_json else show(actor)


def _list(
    found: Sequence[T], table: Callable[[Sequence[T]], None], as_json: bool, *, has_more: bool = False
) -> None:
    say_json(plain(found)) if as_json else table(found)
    if has_more:
        note(f"There are more than these {len(found):,}. --limit shows more.")


async def _read(store: Store, id: AgentId, limit: int) -> StoredActor:
    actor = await store.actors.read(id, limit=limit)
    if actor.state is None and not (actor.summary or actor.messages):
        raise ValueError(f"The store has nothing of an actor {str(id)!r}")
    return actor


async def _retry(store: Store, id: AgentId | None, search: Search, wanted: str) -> None:
    queued = 0
    if id or wanted != "all":
        letters = await store.actors.dead_letters(id, type=search["type"])
        for letter in (each for each in letters if wanted in ("all", each.id)):
            queued += await store.actors.retry(letter)
        if id and not queued:  # it may be waiting for its next try
            queued += await store.actors.retry(id, message=None if wanted == "all" else wanted)
        if not queued and wanted != "all":
            raise ValueError(
                f"There is no dead letter {wanted!r}. --dead lists them. --retry also takes TYPE/KEY"
            )
    else:
        statuses = search["status"] or ["parked", "dead"]
        # A parked actor may have dead letters too, and a search gives each actor once.
        for status in [*statuses, *["dead"] * ("stuck" in statuses)]:
            async for each in store.actors.find(type=search["type"], where=search["where"], status=status):
                if await store.actors.retry(each):
                    queued += each.dead_letters if each.status == "dead" else 1
    say(f"Queued {count(queued, 'dead letter' if not search['status'] else 'message')} again.")


async def _act(
    store: Store, id: AgentId | None, search: Search, done: str, action: Callable[[Any], Awaitable[object]]
) -> None:
    if id:
        await _read(store, id, 1)
        try:
            await action(id)
        except NotWaitingError as error:
            raise ValueError(str(error)) from None
        return say(one_line(f"{done} {id}."))
    acted = 0
    async for each in store.actors.find(**search):
        try:
            await action(each)
            acted += 1
        except (AlreadyAnsweredError, NotWaitingError, ValueError) as error:
            note(one_line(f"Passed over {each.id}: {error}"))
    return say(f"{done} {count(acted, 'actor')}.")


def _id_of(target: AgentId | ActorSummary) -> AgentId:
    return target.id if isinstance(target, ActorSummary) else target


async def _signal(store: Store, given: str, target: AgentId | ActorSummary) -> None:
    await store.actors.signal(target, *read_signal(given))


async def _answer(store: Store, given: str, target: AgentId | ActorSummary) -> None:
    """An ask's id is its actor's own. To answer many, name the tool that they ask about."""
    name, has_answer, text = given.partition("=")
    id = _id_of(target)
    asks = [each.ask for each in await store.actors.asks(id)]
    if not (has_answer and (chosen := [ask for ask in asks if name in (ask.id, ask.tool)])):
        waits = ", ".join(ask.id for ask in asks) or "none"
        raise ValueError(
            f"--answer takes an open ask of {id} or its tool, = and the answer. Its asks: {waits}"
        )
    for ask in chosen:
        await store.actors.answer(id, ask.id, parse_answer(ask, text))


async def _delete(store: Store, nats: str | None, target: AgentId | ActorSummary) -> None:
    if nats is None:
        await store.actors.delete(_id_of(target))
    else:
        from greenroom.runtime.cluster import NatsRuntime

        async with NatsRuntime(nats, store=store) as runtime:
            await runtime.delete_actor(_id_of(target))
