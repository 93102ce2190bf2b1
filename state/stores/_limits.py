"""Limits, counted in one table for every process on the store.

Each call under a limit is a row. It waits in its queue, which is a limit's name and a value of its `per`,
until its own worker grants it a share. The worker does that under a lock on the name, for those of its rows
that are near enough to the front. So the count is exact, and the order is that of asking, in any process.

A row counts only while its worker has a row too. A share therefore comes back just when that worker's
addresses do, and needs no renewal of its own. A share that has ended stays for a minute, with no worker, if
its limit counts starts.

A worker that leaves room at the front hints at those whose rows are there. A poll makes up for lost hints,
dead workers and the passing of the minute. It runs only while something here waits.
"""

from collections import Counter
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from time import monotonic

import anyio

from greenroom.runtime import AgentId, detach
from greenroom.runtime._internal import Future, logger
from greenroom.runtime.durable._internal import CONVERSATION, id_at, new_id

from .._errors import StoreError
from ..steps._ask import moment
from ..steps._limit import MINUTE, Claim, GiveBack
from ._database import Database, Statement

_POLL_SECONDS = 1.0
_SWEEP_SECONDS = 10.0
_IS_LIVE = "EXISTS (SELECT 1 FROM greenroom_workers WHERE greenroom_workers.id = {}.worker)"
_HAS_ENDED = f"NOT {_IS_LIVE.format('greenroom_shares')}"

END_SHARES = """
    UPDATE greenroom_shares SET worker = NULL
    WHERE worker = $1 AND NOT EXISTS (SELECT 1 FROM greenroom_workers WHERE id = $1)
"""
"""As a worker is cleared away. If it comes back under the same id, its old shares must not."""

# The update changes nothing, and PostgreSQL locks the row all the same.
_LOCK = """
    INSERT INTO greenroom_limits SELECT name FROM wanted WHERE true ORDER BY name
    ON CONFLICT (name) DO UPDATE SET name = excluded.name WHERE false
"""
_DELETE = "DELETE FROM greenroom_shares WHERE id IN (SELECT id FROM wanted)"
_SPEND = "UPDATE greenroom_shares SET worker = NULL, actor = '' WHERE id IN (SELECT id FROM wanted)"


@dataclass(slots=True, eq=False)
class _Row:
    claim: Claim
    address: str
    on_wait: Callable[[], None] | None
    id: str = field(default_factory=new_id)
    granted: Future[None] = field(default_factory=Future)
    has_to_wait: bool = False
    has_started: bool = False
    has_ended: bool = False


class StoredShares:
    """What one worker holds and waits for. One task sends all its changes, a transaction at a time."""

    def __init__(self, database: Database, worker: str) -> None:
        self.on_held_back: Callable[[str, bool], None] | None = None
        """Told when an address begins to wait for shares, and when it has stopped."""
        self._database, self._worker = database, worker
        self._waiting: dict[str, _Row] = {}
        self._changed: dict[str, _Row] = {}  # the rows that are new, or have ended
        self._held_back = Counter[str]()
        self._is_hinted = self._is_listening = False
        self._news: Future[None] = Future()
        self._serving: anyio.CancelScope | None = None
        self._next_sweep = 0.0

    async def take(self, claim: Claim, address: str, on_wait: Callable[[], None] | None = None) -> GiveBack:
        """It waits through an outage. `on_wait` is called if there is no share at once."""
        row = _Row(claim, address, on_wait)
        self._waiting[row.id] = row
        self._send(row)
        try:
            await row.granted.get()
        except BaseException:
            self._end(row)
            raise
        row.has_started = True
        return partial(self._end, row)

    async def close(self) -> None:
        """Its rows end with the worker's."""
        if self._serving is not None:
            self._serving.cancel()
            self._serving = None
        self._fail_all(StoreError("The store or the runtime was closed while this waited for a limit"))
        self._changed.clear()
        if self._is_listening:
            self._is_listening = False
            await self._database.channel.stop(_listener(self._worker))

    def _end(self, row: _Row) -> None:
        if not row.has_ended:
            row.has_ended = True
            self._stop_waiting(row)
            self._send(row)

    def _stop_waiting(self, row: _Row) -> None:
        if self._waiting.pop(row.id, None) and row.has_to_wait:
            self._held_back[row.address] -= 1
            if not self._held_back[row.address]:
                del self._held_back[row.address]
                if self.on_held_back:
                    self.on_held_back(row.address, False)

    def _begin_waiting(self, row: _Row) -> None:
        row.has_to_wait = True
        self._held_back[row.address] += 1
        if self._held_back[row.address] == 1 and self.on_held_back:
            self.on_held_back(row.address, True)
        if row.on_wait:
            row.on_wait()

    def _fail_all(self, error: Exception) -> None:
        for row in list(self._waiting.values()):
            self._stop_waiting(row)
            row.granted.end(error=StoreError(str(error)))

    def _send(self, row: _Row) -> None:
        self._changed[row.id] = row
        self._news.end()
        if self._serving is None:
            self._serving = anyio.CancelScope()
            Context().run(detach, self._serve, self._serving)

    def _hear(self, hint: bytes) -> None:
        if hint == _HINT:  # a listener also gets what is sent to everyone
            self._is_hinted = True
            self._news.end()

    async def _serve(self, scope: anyio.CancelScope) -> None:
        next_poll, is_away = monotonic() + _POLL_SECONDS, False
        with scope:
            if not self._database.is_closed:
                self._is_listening = True
                await self._database.channel.listen(_listener(self._worker), self._hear)
            while self._waiting or self._changed:
                self._news = Future()
                try:
                    if monotonic() >= next_poll:
                        next_poll = monotonic() + _POLL_SECONDS
                        await self._find_lost_rows()
                    await self._settle()
                    await self._sweep()
                    is_away = False
                except Exception as error:  # any, or its waiters would be left with nobody to serve them
                    is_outage = isinstance(error, StoreError) and self._database.retry.is_outage(error)
                    if self._database.is_closed or not is_outage:
                        self._fail_all(error)
                        if self._database.is_closed:
                            break
                    if not is_away:
                        logger.warning("Cannot reach the store for a limit, and will keep trying: %s", error)
                    is_away = True
                    await anyio.sleep(_POLL_SECONDS)
                if self._waiting and not is_away:
                    with anyio.move_on_after(next_poll - monotonic()):
                        await self._news.settled()
            self._serving = None

    async def _find_lost_rows(self) -> None:
        """A worker that was taken for dead has lost its places, and asks again."""
        query = "SELECT id FROM greenroom_shares WHERE worker = $1"
        stored = {id for [id] in await self._database.fetch(query, self._worker)}
        self._changed |= {id: row for id, row in self._waiting.items() if id not in stored}
        self._is_hinted = True

    async def _settle(self) -> None:
        changed, self._changed = self._changed, {}
        is_hinted, self._is_hinted = self._is_hinted, False
        rows = [*(self._waiting.values() if is_hinted else ()), *changed.values()]
        if not (claims := {row.claim.queue: row.claim for row in rows}):
            return
        try:
            front = await self._database.write_once(*self._statements(list(changed.values()), claims))
        except BaseException:
            self._changed = changed | self._changed  # every statement is safe to repeat
            raise
        for id, worker, is_granted in front:
            if is_granted and (row := self._waiting.get(id)) and worker == self._worker:
                self._stop_waiting(row)
                row.granted.end()
        for worker in {worker for _, worker, is_granted in front if not is_granted}:
            self._database.channel.send(_listener(worker), _HINT, _listener(self._worker))
        for row in changed.values():
            if row.id in self._waiting and not row.has_to_wait:
                self._begin_waiting(row)

    def _statements(self, changed: list[_Row], claims: dict[tuple[str, str], Claim]) -> list[Statement]:
        """The last gives this worker's shares in these queues, and others' rows that could have one."""
        database, worker = self._database, self._worker
        statements = [database.with_rows("name", [[name] for name in {name for name, _ in claims}], _LOCK)]
        spent = {
            row.id for row in changed if row.has_ended and row.has_started and row.claim.limit.per_minute
        }
        for query, ids in (_SPEND, spent), (_DELETE, {row.id for row in changed if row.has_ended} - spent):
            if ids:
                statements.append(database.with_rows("id", [[id] for id in ids], query))
        if new := [
            [row.id, *_columns(row.claim), row.address, row.claim.what]
            for row in changed
            if not row.has_ended
        ]:
            add = f"""
                INSERT INTO greenroom_shares
                    (id, name, per, concurrent, per_minute, actor, what, worker, asked)
                SELECT id, name, per, CAST(concurrent AS BIGINT), CAST(per_minute AS BIGINT), actor, what, $8,
                    {database.NOW}
                FROM wanted WHERE true ON CONFLICT (id) DO UPDATE SET worker = $8, granted = NULL
            """
            columns = "id, name, per, concurrent, per_minute, actor, what"
            statements.append((*database.with_rows(columns, new, add), worker))
        front = self._front(max(_most(claim) for claim in claims.values()))
        grant = f"""
            UPDATE greenroom_shares SET granted = {database.NOW}
            WHERE number IN (SELECT number FROM ({front}) AS front WHERE worker = $5)
        """
        own = "t.name = wanted.name AND t.per = wanted.per AND t.granted IS NOT NULL AND t.worker = $5"
        report = f"""
            SELECT id, worker, 0 FROM ({front}) AS front WHERE worker <> $5
            UNION ALL SELECT id, worker, 1 FROM wanted
            {database.lookup("greenroom_shares", "own", own, "ORDER BY granted")}
        """
        queues, columns = list(map(_columns, claims.values())), "name, per, concurrent, per_minute"
        return [
            *statements,
            *((*database.with_rows(columns, queues, each), worker) for each in (grant, report)),
        ]

    def _front(self, most: int) -> str:
        """A query for the waiting rows that there is room for. It reads at most so many of each queue."""
        database = self._database
        count = "SELECT count(*) FROM greenroom_shares AS t WHERE t.name = wanted.name AND t.per = wanted.per"
        is_next = f"t.name = room.name AND t.per = room.per AND t.granted IS NULL AND {_IS_LIVE.format('t')}"
        first_rows = database.lookup("greenroom_shares", "next", is_next, f"ORDER BY number LIMIT {most}")
        # The inner LIMIT keeps either database from counting again for each waiting row.
        return f"""
            SELECT number, id, worker FROM (
                SELECT next.number, next.id, next.worker, free, starts,
                    row_number() OVER (PARTITION BY room.name, room.per ORDER BY next.number) AS place
                FROM (
                    SELECT name, per,
                        CASE WHEN concurrent IS NULL THEN {most} ELSE CAST(concurrent AS BIGINT)
                            - ({count} AND t.granted IS NOT NULL AND {_IS_LIVE.format("t")}) END AS free,
                        CASE WHEN per_minute IS NULL THEN {most} ELSE CAST(per_minute AS BIGINT)
                            - ({count} AND t.granted > {database.NOW} - {MINUTE}) END AS starts
                    FROM wanted LIMIT 1000000000
                ) AS room {first_rows}
                WHERE free > 0 AND starts > 0
            ) AS placed WHERE place <= free AND place <= starts
        """

    async def _sweep(self) -> None:
        if monotonic() >= self._next_sweep:
            self._next_sweep = monotonic() + _SWEEP_SECONDS
            await clear_ended_shares(self._database)


async def clear_ended_shares(database: Database) -> None:
    """Those that no longer count. Each names a tenant, so none may be left until its limit is next used."""
    rows = f"greenroom_shares WHERE {_HAS_ENDED} AND coalesce(granted, 0) < {database.NOW} - {MINUTE}"
    if await database.fetch(f"SELECT 1 FROM {rows} LIMIT 1"):
        await database.write_once((f"DELETE FROM {rows}",))


async def erase_shares(database: Database, owner: str) -> None:
    """Those that were counted for an owner, and have ended."""
    await database.write((f"DELETE FROM greenroom_shares WHERE per = $1 AND {_HAS_ENDED}", owner))
    await database.scrub()


_HINT = b"room"


def _listener(worker: str) -> str:
    """On the channel, where the worker's own id is its engine's."""
    return f"~{worker[1:]}"


def _columns(claim: Claim) -> list[str | None]:
    counts = claim.limit.concurrent, claim.limit.per_minute
    return [*claim.queue, *(None if count is None else str(count) for count in counts)]


def _most(claim: Claim) -> int:
    return min(count for count in (claim.limit.concurrent, claim.limit.per_minute) if count)


# For an operator


@dataclass(frozen=True, slots=True)
class Share:
    """A call that holds a share of a limit, or waits for one."""

    actor: AgentId | None
    conversation: str | None
    what: str
    """The name of the step, the tool or the model, or `run` for a hosted run."""
    worker: str
    since: datetime


@dataclass(frozen=True, slots=True)
class LimitUse:
    """A limit for one value of its `per`, with the numbers that its latest call gave."""

    name: str
    per: str | None
    concurrent: int | None
    per_minute: int | None
    started: int
    """How many calls count against `per_minute` now."""
    holders: list[Share]
    waiters: list[Share]
    """In the order in which they will start."""


async def limits_in_use(database: Database, name: str | None) -> list[LimitUse]:
    query = f"""
        SELECT name, per, concurrent, per_minute, actor, what, worker, asked, granted, is_live, is_recent
        FROM (
            SELECT *, {_IS_LIVE.format("t")} AS is_live,
                per_minute IS NOT NULL AND coalesce(granted, 0) > {database.NOW} - {MINUTE} AS is_recent
            FROM greenroom_shares AS t WHERE name = $1 OR $1 = ''
        ) AS shares WHERE is_live OR is_recent ORDER BY name, per, number
    """
    uses: dict[tuple[str, str], LimitUse] = {}
    for row in await database.fetch(query, name or ""):
        limit, per, concurrent, per_minute, address, what, worker, asked, granted, is_live, is_recent = row
        use = uses.get((limit, per)) or LimitUse(limit, per, None, None, 0, [], [])
        use = uses[limit, per] = LimitUse(
            limit, per or None, concurrent, per_minute, use.started + is_recent, use.holders, use.waiters
        )
        if is_live:
            conversation = address[1:] if address.startswith(CONVERSATION) else None
            actor = None if conversation else id_at(address)
            share = Share(actor, conversation, what, worker, moment(granted or asked))
            (use.holders if granted else use.waiters).append(share)
    return list(uses.values())
