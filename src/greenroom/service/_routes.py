"""The HTTP API."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import anyio.to_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response

from greenroom.agents.messages import BaseChatMessage, MultiModalMessage, TextMessage
from greenroom.agents.models import Image
from greenroom.state import (
    ConversationSummary,
    DamagedJournalError,
    DivergenceError,
    Status,
    UnknownConversationError,
)
from greenroom.teams import AgentError, SpeakerError, TeamHost, replay
from greenroom.teams._internal import CURSOR, request_id

from . import _shapes as shapes
from ._access import ANY_OWNER, Access, Action
from ._backend import Backend
from ._errors import logger, redact_error
from ._events import EventStream, encoded
from ._guard import SLASH
from ._shapes import Name, Reply

T = TypeVar("T")

_PROBE_SECONDS = 2
_SCAN = 500  # conversations that a listing reads at a time, once `authorize` has passed over some


@dataclass(slots=True)
class Visit:
    """One request's access to the service."""

    backend: Backend
    host: TeamHost
    """Use it and its store for a conversation whose owner `access` has checked."""
    access: Access

    async def summary(self, id: str, status: int = 200) -> Reply:
        return Reply(shapes.summary_of(await self.host.get(id)), status)

    async def conversations(
        self, after: str, size: int, contains: str = "", **filters: Any
    ) -> AsyncGenerator[ConversationSummary, None]:
        """Those that it may read. `size` is how many its caller expects to need."""
        filters["owner"] = filters.get("owner") or self.access.named_owner
        sees_all = self.access.owner is ANY_OWNER and not self.access.asks_about_each
        while True:
            try:
                page = await self.backend.store.conversations(**filters, after=after, limit=size)
            except ValueError as error:
                raise HTTPException(422, str(error)) from None
            for each in page:
                if contains and contains.casefold() not in each.id.casefold():
                    continue
                if sees_all or await self.access.may_list(each.id, each.owner):
                    yield each
            if len(page) < size:
                return
            after, size = page[-1].cursor, _SCAN


async def first(items: AsyncGenerator[T, None], limit: int) -> tuple[list[T], bool]:
    """So many, and whether there are more."""
    found: list[T] = []
    async with aclosing(items):
        async for each in items:
            if len(found) == limit:
                return found, True
            found.append(each)
    return found, False


async def _visit(request: Request) -> Visit:
    visit: Visit = await request.app._visit(request)
    if request.method != "GET" and not visit.backend.is_writable:
        raise HTTPException(403, "This server has no team and no actors, so it is a read-only viewer")
    return visit


Here = Annotated[Visit, Depends(_visit)]
After = Annotated[str, Query(max_length=250, pattern=r"^[^\x00]*$")]
PathName = Annotated[str, Path(min_length=1, max_length=200)]
Where = Annotated[tuple[Name, ...], Query(max_length=20, description="FIELD=VALUE. Repeat it for more.")]


def labels_in(where: Iterable[str]) -> dict[str, str]:
    pairs = [each.partition("=") for each in where]
    if not all(name and sign for name, sign, _ in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise HTTPException(422, "where: must be FIELD=VALUE, with each field once")
    return {name: value for name, _, value in pairs}


def _decoded(name: str, what: str) -> str:
    if not (name := name.replace(SLASH, "/")).isprintable():
        raise HTTPException(422, f"path.{what}: must be printable characters")
    return name


def _id_for(action: Action, *, may_be_new: bool = False) -> Callable[..., Awaitable[str]]:
    async def permitted(id: PathName, here: Here) -> str:
        await here.access.require(id := _decoded(id, "id"), action, may_be_new=may_be_new)
        return id

    return permitted


Id = Annotated[str, Depends(_id_for("read"))]

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
_ONE = "/conversations/{id:path}"  # an id may hold a slash


@router.get("/health")
async def health() -> dict[str, str]:
    """200 while the process answers. A restart would not bring a store back, so this does not look at it."""
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """200 while the store answers and the server is not shutting down, and otherwise 503."""
    with anyio.move_on_after(_PROBE_SECONDS):
        backend: Backend = await request.app._backend()
        backend.require_open()
        await backend.store.conversations(limit=1)
        return {"status": "ready"}
    raise HTTPException(503, "The store does not answer", {"Retry-After": "5"})


@router.get("/teams")
async def teams(here: Here) -> list[str]:
    """The teams that are served. A viewer has none."""
    return here.host.teams


@router.get("/conversations", response_model=shapes.Listing)
async def conversations(
    here: Here,
    status: Status | None = None,
    owner: Name | None = None,
    team: Name | None = None,
    where: Where = (),
    contains: Annotated[str, Query(max_length=200, description="Part of the id, in any case.")] = "",
    order: Literal["id", "newest"] = "id",
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Reply:
    """In order of id, or of latest activity. For the next page, pass `next` as `after`."""
    filters = {
        "status": status,
        "owner": owner,
        "team": team,
        "where": labels_in(where),
        "newest": order == "newest",
    }
    found, has_more = await first(here.conversations(after, limit + 1, contains, **filters), limit)
    entries = [await _entry(here, each) for each in found]
    return Reply({"conversations": entries, "next": found[-1].cursor if has_more else None})


async def _entry(here: Visit, listed: ConversationSummary) -> dict[str, Any]:
    reason = listed.reason if listed.status == "waiting" else None
    if listed.status in ("failed", "retrying"):  # the listing has the error's text, and not its class
        with suppress(UnknownConversationError, DamagedJournalError):
            overview = await here.backend.store.overview(listed.id)
            reason = shapes.reason_of(overview) if overview.owner == listed.owner else None
    names = "id", "status", "turns", "updated", "owner", "parent", "labels"
    return {"team": listed.label, "reason": reason} | {name: getattr(listed, name) for name in names}


@router.post(f"{_ONE}/runs", status_code=202)
async def start_run(
    id: Annotated[str, Depends(_id_for("send", may_be_new=True))],
    here: Here,
    body: shapes.RunBody,
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> shapes.Accepted:
    """Start a run apart from this connection. The reply comes once the task is committed."""
    host, access = here.host, here.access
    if not host.teams:
        raise HTTPException(409, "This server has no team")
    if body.team is not None and body.team not in host.teams:
        raise HTTPException(422, f"team: must be one of {host.teams}")
    if isinstance(body.task, str) and not body.task.strip():
        raise HTTPException(422, "task: must be more than spaces")
    if body.labels:
        if body.task is None:
            raise HTTPException(422, "labels are set with a task, so they need one")
        await access.require(id, "label", may_be_new=True)
    if body.task is not None and body.as_of is not None:
        raise HTTPException(422, "as_of is for carrying on, so it takes no task")
    if body.task is None and idempotency_key is not None:
        raise HTTPException(422, "An Idempotency-Key is stored with a task, so it needs one")
    if body.if_busy == "interrupt":
        await access.require(id, "cancel", may_be_new=True)
    try:
        overview = await host.store.overview(id)
    except UnknownConversationError:
        _require_addressable(id)
        if body.team is None and len(host.teams) > 1:
            raise HTTPException(422, f"team: must be one of {host.teams}") from None
        if body.task is None:
            raise HTTPException(
                404, "There is no such conversation to carry on. A new one needs a task."
            ) from None
        label = body.team or host.teams[0]
    else:
        label = overview.label
        if access.owner not in (ANY_OWNER, overview.owner):
            raise UnknownConversationError(f"There is no conversation {id!r}")
        if body.new and not await _has_taken(here, id, idempotency_key):
            raise HTTPException(409, f"There is a conversation {id!r} already")
    if body.team not in (None, here.backend.parts.factories.find(label)):
        raise HTTPException(409, f"The conversation belongs to the team {label!r}")
    if not here.backend.parts.is_running(id):
        here.backend.require_room()
    if body.task is None:
        await host.carry_on(id, as_of=body.as_of)
    else:
        about: dict[str, Any] = {
            "team": body.team,
            "owner": access.sender,
            "labels": body.labels,
            "context": await access.context(),
        }
        await host.send(id, _task(body.task), **about, if_busy=body.if_busy, idempotency_key=idempotency_key)
    return {"id": id}


async def _has_taken(here: Here, id: str, key: str | None) -> bool:
    """Whether this is a repeat of the request that made the conversation, whose reply may have been lost."""
    if key is None:
        return False
    reading, request = await here.backend.parts.readings.get(id), request_id(id, key)
    return request in reading.recording._head.requests or any(
        each.id == request for each in reading.inbox.items
    )


def _require_addressable(id: str) -> None:
    if id in (".", "..") or not id.strip():
        raise HTTPException(422, f"{id!r} can't be an id, since no link could lead to it")


async def _require_unchanged(here: Here, id: str, as_of: str | None) -> None:
    if as_of is not None and (await here.host.get(id)).as_of != as_of:
        raise HTTPException(409, "Nothing was done, since the conversation has moved on after you looked.")


def _task(task: str | list[str | shapes.Picture]) -> BaseChatMessage:
    if isinstance(task, str):
        return TextMessage(source="user", content=task)
    try:
        parts = [part if isinstance(part, str) else Image.from_base64(part.image) for part in task]
    except ValueError as error:
        raise HTTPException(422, f"task: {error}") from None
    return MultiModalMessage(source="user", content=parts)


@router.post(f"{_ONE}/signals/{{name}}", status_code=202)
async def signal(
    id: Annotated[str, Depends(_id_for("signal"))],
    name: PathName,
    here: Here,
    body: shapes.SignalBody | None = None,
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> shapes.Accepted:
    """Deliver a signal to a tool that waits for it, or will."""
    name, ask = _decoded(name, "name"), body.ask if body else None
    if ask is not None:
        waits = [(each.id, each.signal) for each in (await here.host.store.overview(id)).waiting]
        if (ask, name) not in waits:
            raise HTTPException(409, "Nothing was done, since that wait has ended.")
    try:
        await here.host.signal(id, name, body and body.value, idempotency_key=idempotency_key or ask)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return {"id": id}


@router.post(f"{_ONE}/cancel", response_model=shapes.Summary)
async def cancel(
    id: Annotated[str, Depends(_id_for("cancel"))], here: Here, body: shapes.CancelBody | None = None
) -> Reply:
    """Stop the run, and give up the open turn and its asks. Their effects are not undone."""
    await here.host.cancel(id, as_of=body.as_of if body else None)
    return await here.summary(id)


@router.post(f"{_ONE}/queue/{{task}}/remove", response_model=shapes.Summary)
async def remove_queued(id: Annotated[str, Depends(_id_for("cancel"))], task: PathName, here: Here) -> Reply:
    """Remove a task that has yet to start, by its id in the timeline's `queued`."""
    await here.host.withdraw(id, task)
    return await here.summary(id)


@router.post(f"{_ONE}/fork", status_code=201, response_model=shapes.Summary)
async def fork(id: Annotated[str, Depends(_id_for("fork"))], here: Here, body: shapes.ForkBody) -> Reply:
    """Start a new conversation from just after a turn."""
    if not await here.access.is_authorized(body.to, "fork"):
        raise HTTPException(403, f"You may not create the conversation {body.to!r}")
    _require_addressable(body.to)
    await here.access.require(id, "fork")  # again, as the last thing before the fork
    await _require_unchanged(here, id, body.as_of)
    await here.host.store.fork(id, body.turn, to=body.to)
    return await here.summary(body.to, 201)


@router.post(f"{_ONE}/replay", response_model=shapes.Verdict)
async def replay_conversation(
    id: Annotated[str, Depends(_id_for("replay"))], here: Here, body: shapes.ReplayBody | None = None
) -> Reply:
    """Run today's team on the record, with no model, tool or person, and say where it diverges."""
    verdict = shapes.Verdict(same=False, turn=None, actor=None, difference=None)
    recording = await here.host.store.read(id)
    try:
        async with here.backend.spare_team(recording) as team:
            result = await replay(
                team,
                recording,
                until=body.until if body else None,
                factory=here.backend.factory_of(recording),
            )
        verdict["same"] = True
        verdict["checked"] = {
            "turns": result.turns,
            "steps": result.steps,
            "open_turn": result.open_turn,
            "model_changes": [change.actor for change in result.model_changes],
        }
    except DivergenceError as error:
        verdict.update({"turn": error.turn, "actor": error.actor, "difference": error.difference})
    except (AgentError, SpeakerError) as error:
        logger.error("The replay of %r failed", id, exc_info=error)
        verdict["difference"] = redact_error(error)
    return Reply(verdict)


@router.get(
    f"{_ONE}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}}
)
async def events(
    id: Id,
    here: Here,
    follow: Annotated[bool, Query(description="If false, end as soon as no run is going.")] = True,
    last_event_id: Annotated[str, Header(pattern=CURSOR)] = "0",
) -> Response:
    """The history, then live messages and tokens."""
    try:
        return EventStream(here.backend, encoded(await here.backend.parts.batches(id, last_event_id, follow)))
    except ValueError as error:
        raise HTTPException(409, str(error).replace("The cursor", "Last-Event-ID")) from None


@router.get(f"{_ONE}/state", response_model=dict[str, Any])
async def state(id: Id, here: Here, turn: shapes.Turn | None = None) -> Response:
    """The whole `TeamState` just after a turn, by default the latest."""
    whole, _ = await (await here.backend.parts.readings.get(id)).moment(turn)
    if not whole:
        raise HTTPException(404, "A saved state holds its actors only as they were at its end")
    return await anyio.to_thread.run_sync(Reply, whole)


@router.get(f"{_ONE}/labels")
async def labels(id: Id, here: Here) -> dict[str, str]:
    """What `where` finds it by."""
    await here.host.store.overview(id)
    return await here.host.store.labels(id)


@router.post(f"{_ONE}/labels")
async def label(
    id: Annotated[str, Depends(_id_for("label"))], here: Here, body: dict[Name, Name | None]
) -> dict[str, str]:
    """Set labels, and give all that it then has. A null removes one, and others stay."""
    try:
        await here.host.store.label(id, body)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return await here.host.store.labels(id)


@router.get(f"{_ONE}/forks")
async def forks(id: Id, here: Here) -> shapes.Forks:
    """All that descend from it, and so hold a copy of its text. Those you may not read are only counted."""
    store = here.host.store
    await store.overview(id)
    ids, seen = (await store.family(id))[1:], []
    for each in ids:
        with suppress(UnknownConversationError):
            await here.access.require(each, "read")
            seen.append(each)
    return {"forks": seen, "others": len(ids) - len(seen)}


@router.get(_ONE, response_model=shapes.Summary)
async def conversation(id: Id, here: Here) -> Reply:
    """Status, open asks and usage."""
    return await here.summary(id)


@router.delete(_ONE, status_code=204)
async def delete(
    id: Annotated[str, Depends(_id_for("delete"))], here: Here, forks: bool = False, as_of: shapes.AsOf = None
) -> None:
    """Erase a conversation that is not running and, with `forks`, all that descend from it."""
    await _require_unchanged(here, id, as_of)
    for each in reversed(await here.host.store.family(id)) if forks else ():
        await here.access.require(each, "delete")
    await here.host.delete(id, forks=forks)
