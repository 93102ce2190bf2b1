"""Seeing and mending the durable actors of a store, with no runtime and none of their code."""

import time
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any

from greenroom.runtime import AgentId
from greenroom.runtime._internal import unpack_to_show
from greenroom.runtime.durable._internal import (
    ASKING,
    AT_ONCE,
    DAMAGED,
    DEAD,
    DIVERGED,
    FAILED,
    FIRST,
    GIVEN_UP,
    MARKER,
    SCHEDULE,
    Mail,
    MailChange,
    Marker,
    Stored,
    address_of,
    encode_error,
    id_at,
    load_dead,
    news,
    retry_news,
    status_part,
    waiting,
)

from .._errors import Cancelled, NotWaitingError, StoreError
from ..journal._answers import ask_of
from ..steps._news import answer_part
from ..steps._waits import OF_PEOPLE
from . import _actor_search
from ._actor_commands import current_letter
from ._actor_records import asks_of, marker_to_show, summarize, timeline
from ._actor_search import STATUSES, Search, actor_rows, matches
from ._actor_views import (
    ActorCount,
    ActorSummary,
    StoredActor,
    StoredAsk,
    StoredDeadLetter,
    StoredSchedule,
    WaitingMessage,
    date_of,
    id_of,
    stored_dead_letter,
    stored_value,
)
from ._commits import PUT_MAIL, put_mail_if
from ._database import Database, Rows, Statement
from ._erasing import erase, erase_if_finished
from ._labels import addresses_of, indexes
from ._storage import DISCARD_DEAD, MAIL_FIELDS, DatabaseStorage
from ._upgrades import VERSION

Where = Mapping[str, object] | None
Statuses = str | Iterable[str] | None
Target = AgentId | ActorSummary | StoredDeadLetter

_ALL = 2**62
_PAGE = 500
_REMOVE = "DELETE FROM greenroom_durable_records WHERE actor = $1 AND letter = $2 AND part = $3"
# With the lock, whoever erases or discards a dead letter comes wholly before its retry or wholly after.
_LOCK = "UPDATE greenroom_durable_records SET sender = sender WHERE actor = $1 AND letter = $2 AND part = $3"
_PUT_IF_STILL_DEAD = put_mail_if(
    "(SELECT data = $13 FROM greenroom_durable_records WHERE actor = $10 AND letter = $11 AND part = $12)"
)


class StoredActors:
    """A store's `actors`. Reading takes no lock, and sees what is committed.

    A search takes a `type`, values of indexed fields as `where`, and one `status` or several. The status
    `stuck` stands for `parked`, `retrying` and `dead`.

    An action takes an actor's id, or what a listing gave. It then applies to the message that the listing
    showed, or that `message` names, and is refused if the actor has moved on from that.
    """

    def __init__(self, database: Database, storage: DatabaseStorage) -> None:
        self._database, self._storage = database, storage

    # Finding

    async def summaries(
        self,
        *,
        type: str | None = None,
        where: Where = None,
        status: Statuses = None,
        after: AgentId | None = None,
        limit: int | None = None,
    ) -> list[ActorSummary]:
        """Those that match, in a fixed order. `after` is the last id of the page before."""
        return [each async for each in self._find(Search.of(type, where, status), after, limit)]

    def find(
        self, *, type: str | None = None, where: Where = None, status: Statuses = None
    ) -> AsyncIterator[ActorSummary]:
        """All that match, read a page at a time. It is safe to act on each as it comes."""
        return self._find(Search.of(type, where, status), None, None)

    async def _find(
        self, search: Search, after: AgentId | None, limit: int | None
    ) -> AsyncIterator[ActorSummary]:
        await self._require_current()
        last, wanted = address_of(after) if after else "", _checked(limit)
        while wanted != 0:  # a page that is short would be taken for the last
            gone = 0
            async for page in matches(self._database, search, last, wanted):
                summaries = await summarize(self._database, page, search)
                gone, last = gone + len(page) - len(summaries), page[-1][0].address if page else last
                for each in summaries:
                    yield each
            wanted = gone if wanted else 0

    async def count(
        self,
        *,
        type: str | None = None,
        where: Where = None,
        status: Statuses = None,
        up_to: int | None = None,
    ) -> int:
        """How many match. The cost grows with that number, unless counting stops at `up_to`."""
        await self._require_current()
        search = Search.of(type, where, status)
        if up_to is None:
            return await _actor_search.count(self._database, search)
        return sum([len(page) async for page in matches(self._database, search, "", _checked(up_to))])

    async def counts(self, *, status: Statuses = None) -> list[ActorCount]:
        """For each type, how many have each status but `idle`."""
        await self._require_current()
        return await _actor_search.counts(self._database, Search.of(None, None, status).statuses or STATUSES)

    async def indexed(self) -> dict[str, list[str]]:
        """The indexed fields of each type that has any."""
        return {type: list(index.fields) for type, index in (await indexes(self._database)).items()}

    async def read(self, id: AgentId, *, limit: int = 100) -> StoredActor:
        """One actor, with at most `limit` of each kind of record. An id that was never used has none."""
        await self._require_current()
        _checked(limit)
        address, database = address_of(id), self._database
        state, marker = await self._storage.state(address), await self._marker(address)
        mail = map(Stored.load, await self._storage.mail(address, limit, timers=False))
        timers = map(Stored.load, await self._storage.mail(address, limit, timers=True))
        messages, earlier = await timeline(database, address, limit)
        anyone = Search.of(None, None, None)
        found = anyone.among(await actor_rows(database, [address]))
        return StoredActor(
            id,
            None if state is None else unpack_to_show(state),
            [_waiting(each, marker) for each in mail],
            [_schedule(each) for each in timers],
            messages,
            await self.dead_letters(id, limit=limit),
            list(map(ask_of, asks_of(marker))) if marker else [],
            next(iter(await summarize(database, found, anyone)), None),
            earlier,
        )

    async def dead_letters(
        self, id: AgentId | None = None, *, type: str | None = None, limit: int | None = None
    ) -> list[StoredDeadLetter]:
        """Those of one actor, of one type or of all, oldest first. With a `limit`, only the latest."""
        await self._require_current()
        most = _ALL if limit is None else _checked(limit) or 0
        first, last = (address_of(id), address_of(id)) if id else addresses_of(type)
        found = await self._storage.dead_letters(most, *((first, last) if id or type else ()))
        dead = [stored_dead_letter(*load_dead(to, letter, data), at) for to, letter, at, data in found]
        parked = f"name = '{MARKER}' AND type IN ('{FAILED}', '{DIVERGED}') AND actor >= $1 AND actor <= $2"
        for marker in map(marker_to_show, await self._storage.mail_where(parked, first, last)):
            dead.append(
                stored_dead_letter(marker.letter, marker.pause.error or b"", marker.since, is_parked=True)
            )
        return sorted(dead, key=attrgetter("at"))[max(len(dead) - most, 0) :]

    async def asks(
        self,
        id: AgentId | None = None,
        *,
        where: Where = None,
        newest: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[StoredAsk]:
        """What actors wait for a person to answer, oldest first unless `newest`.

        `limit` counts actors, so that none has its asks split. `after` is the `cursor` of a page's last.
        """
        if await self._database.version() < VERSION:
            return []
        if after and not (after.isascii() and after.isdigit() and len(after) < 19):
            raise ValueError(f"after is the cursor of an earlier page, not {after!r:.80}")
        addresses = [address_of(id)] if id else None
        if where:
            pages = matches(self._database, Search.of(None, where, "waiting"), "", None)
            addresses = [
                a async for page in pages for each, _ in page if (a := each.address) in (addresses or [a])
            ]
        asks: list[StoredAsk] = []
        number, wanted = (
            int(after) if after else _ALL * newest,
            _ALL if limit is None else _checked(limit) or 0,
        )
        while rows := await self._asking(addresses, newest, number, size := min(wanted, _PAGE)):
            page = await self._unanswered({row[0]: Mail._make(row[1:]) for row in rows})
            asks += page
            if len(rows) < size:
                break
            number, wanted = rows[-1][0], wanted - len({each.cursor for each in page})
        return asks

    async def _asking(self, addresses: list[str] | None, newest: bool, after: int, limit: int) -> Rows:
        """A page of the markers of actors that wait for a person, each after its number."""
        database, fields = self._database, f"SELECT number, found.{MAIL_FIELDS}"
        page = f"number {'<' if newest else '>'} $2 ORDER BY number {'DESC' * newest} LIMIT $3"
        if addresses is None:
            asking = f"greenroom_durable_mail AS found WHERE type = $1 AND due = {FIRST}"
            return await database.fetch(f"{fields} FROM {asking} AND {page}", ASKING, after, limit)
        markers = database.lookup(
            "greenroom_durable_mail", "found", f"t.actor = wanted.actor AND t.name = '{MARKER}'"
        )
        query = database.with_rows(
            "actor", [[each] for each in addresses], f"{fields} FROM wanted {markers} WHERE {page}"
        )
        return await database.fetch(*query, after, limit) if addresses else []

    async def _unanswered(self, markers: Mapping[int, Mail]) -> list[StoredAsk]:
        """An answer is mail until a worker has taken it."""
        asks = {
            news(mail.address, mail.letter, answer_part(ask))[:2]: StoredAsk(
                id_at(mail.address), ask_of(ask), date_of(marker.since), str(number)
            )
            for number, mail in markers.items()
            for marker in [marker_to_show(mail)]
            for ask in asks_of(marker)
            if ask["ask"] in OF_PEOPLE
        }
        answered = await self._storage.among_mail(list(asks))
        return [ask for name, ask in asks.items() if name not in answered]

    # Mending

    async def retry(
        self, target: Target, *, message: str | None = None, since: datetime | None = None
    ) -> bool:
        """Run a failed message again, with its finished steps read back. False if there is none to retry.

        It is one that has parked its actor, that waits for its next try, or that is a dead letter.
        A failure that came after `since`, or after the one that a listing showed, is left alone.
        """
        if not isinstance(target, AgentId):
            since = since or (target.since if isinstance(target, ActorSummary) else target.at)
        marker, dead = await self._failures(target, message, since)
        if marker and (marker.pause.error or marker.pause.retrying):
            await self._tell(marker, retry_news(marker.letter.to, marker.letter.id))
        elif not dead:
            return False
        statements: list[Statement] = []
        for key, data in dead.items():
            again = waiting(load_dead(*key[:2], data)[0].retried())
            statements += (
                (_LOCK, *key),
                (_PUT_IF_STILL_DEAD, *_put(again)[1:], *key, data),
                (DISCARD_DEAD, *key[:2], data),
            )
        if statements:
            await self._database.write(*statements)
        return True

    async def give_up(self, target: Target, *, message: str | None = None) -> None:
        """End the message that an actor is parked on or waits in, or else discard its dead letters.

        The state stays as of the message's last wait, and none of its code runs again.
        """
        id, message = _aim_at_message(target, message)
        marker, dead = await self._failures(target, message, None)
        if marker:
            outcome = marker.pause.error or encode_error(Cancelled("The message was given up"))
            await self._tell(marker, news(marker.letter.to, marker.letter.id, GIVEN_UP, outcome))
        elif dead:
            await self._database.write(*((DISCARD_DEAD, *key[:2], data) for key, data in dead.items()))
        else:
            raise _moved_on(id) if message else NotWaitingError(f"{id} is neither parked nor waiting")

    async def cancel(self, target: Target, *, message: str | None = None) -> None:
        """Raise `Cancelled` in the actor's current message, which may then undo its work."""
        id, message = _aim_at_message(target, message)
        letter = current_letter(await self._storage.head(address_of(id), time.time()))
        if message and (letter and letter.id) != message:
            raise _moved_on(id)
        await self._database.write(_put(await self._storage.commands.cancel(address_of(id), letter)))

    async def signal(
        self,
        target: Target,
        name: str,
        value: Any = None,
        *,
        message: str | None = None,
        message_id: str | None = None,
    ) -> None:
        """Send a signal, as `runtime.signal` does. `message_id` is the signal's own."""
        id, message = _aim(target, message)
        address, commands = address_of(id), self._storage.commands
        if message:
            letter = current_letter(await self._storage.head(address, AT_ONCE))
            if letter is None or letter.id != message:
                raise _moved_on(id)
        key = None if message_id is None else f"{name} {message_id}"
        await self._database.write(_put(await commands.signal(address, name, value, time.time(), key, False)))

    async def answer(self, id: AgentId, ask_id: str, value: Any) -> None:
        """Answer one of its asks, as `runtime.answer` does."""
        await self._storage.commands.answer(address_of(id), ask_id, value, time.time())

    async def _failures(
        self, target: Target, message: str | None, since: datetime | None
    ) -> tuple[Marker | None, dict[tuple[str, str, str], bytes]]:
        """The pause and the dead letters that an action is meant for."""
        await self._require_current()
        id, message = _aim(target, message)
        address = address_of(id)
        marker = await self._marker(address)
        if isinstance(target, ActorSummary) and target.status == "dead":  # it stands for all that were dead
            marker, message, since = None, None, target.since

        def is_meant(letter: str, at: float) -> bool:
            return message in (None, letter) and not (since and date_of(at) > since)

        query = """
            SELECT letter, written, data FROM greenroom_durable_records WHERE actor = $1 AND part = 'dead'
        """
        one = (message if message.isprintable() else "",) if message else ()
        dead = await self._database.fetch(
            f"{query} {'AND letter = $2' * len(one)} ORDER BY written + 0", address, *one
        )
        return (
            marker if marker and is_meant(marker.letter.id, marker.since) else None,
            {(address, letter, DEAD): data for letter, at, data in dead if is_meant(letter, at)},
        )

    async def _marker(self, address: str) -> Marker | None:
        mail = await self._storage.named(address, MARKER)
        return mail and marker_to_show(mail)

    async def _tell(self, marker: Marker, word: MailChange) -> None:
        if marker.pause.error == DAMAGED:  # no worker could act on it
            raise StoreError(f"The record of where {marker.letter.recipient} stands is damaged")
        # The old error goes at once, or whoever attaches to the call next would take it for the outcome.
        letter = marker.letter
        await self._database.write(_put(word), (_REMOVE, letter.to, letter.id, status_part(letter)))

    # Cleaning up

    async def delete(self, id: AgentId, *, sent: bool = False) -> None:
        """Delete an actor's state, mail, schedules and records now. A handler that is running can't commit.

        With `sent`, the mail, schedules and dead letters that it has sent to others go too.
        """
        await erase(self._database, {address_of(id): None}, sent=sent)

    async def delete_all(
        self, *, type: str | None = None, where: Mapping[str, object], sent: bool = False
    ) -> list[AgentId]:
        """Delete the actors that have these values in their indexed fields, and give their ids."""
        if not where:
            raise ValueError("delete_all needs a value of at least one indexed field")
        deleted = []
        async for page in matches(self._database, Search.of(type, where, None), "", None):
            if page:
                deleted += await erase(self._database, {each.address: None for each, _ in page}, sent=sent)
        return list(map(id_at, sorted(deleted)))

    async def prune(self, older_than: timedelta, *, type: str, where: Where = None) -> list[AgentId]:
        """Delete a type's actors that have been idle for so long and have no work left. Gives their ids.

        One stays while it has mail, a schedule or a dead letter, while a worker holds it, and while a
        handler that has called it may yet ask for the reply.
        """
        await self._database.write(("SELECT 1",))  # which upgrades it
        cutoff, pruned = time.time() - older_than.total_seconds(), []
        async for addresses in _actor_search.candidates(self._database, Search.of(type, where, None)):
            pruned += await erase_if_finished(self._database, addresses, cutoff)
        return list(map(id_at, sorted(pruned)))

    async def _require_current(self) -> None:
        if await self._database.version() < 2:
            raise StoreError(
                "The store is as an older release left it. Its first write by this one upgrades it."
            )


def _checked(limit: int | None) -> int | None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise ValueError(f"A limit is a whole number from 0 up, not {limit!r:.80}")
    return limit


def _aim(target: Target, message: str | None) -> tuple[AgentId, str | None]:
    if isinstance(target, ActorSummary):
        return target.id, message or target.message
    return (target.recipient, target.id) if isinstance(target, StoredDeadLetter) else (target, message)


def _aim_at_message(target: Target, message: str | None) -> tuple[AgentId, str | None]:
    """A summary that showed none must not stand for a message that has come since."""
    id, message = _aim(target, message)
    if message is None and isinstance(target, ActorSummary):
        raise NotWaitingError(f"{id} had no message when it was listed")
    return id, message


def _moved_on(id: AgentId) -> NotWaitingError:
    return NotWaitingError(f"{id} has moved on from that message")


def _put(change: MailChange) -> Statement:
    assert change.mail is not None
    return (PUT_MAIL, *change.mail, time.time())


def _waiting(stored: Stored, marker: Marker | None) -> WaitingMessage:
    letter, is_paused = stored.letter, marker is not None and marker.name == stored.mail.name
    return WaitingMessage(
        letter.id, stored_value(letter.body), id_of(letter.sender), is_paused or bool(stored.mail.started)
    )


def _schedule(stored: Stored) -> StoredSchedule:
    name = stored.mail.name.removeprefix(SCHEDULE) if stored.mail.name.startswith(SCHEDULE) else None
    every, cron, timezone = stored.when[1:4] if stored.when else (None, None, None)
    period = None if every is None else timedelta(seconds=every)
    return StoredSchedule(
        name,
        stored_value(stored.letter.body),
        date_of(stored.when.due if stored.when else stored.mail.due),
        period,
        cron,
        timezone,
    )
