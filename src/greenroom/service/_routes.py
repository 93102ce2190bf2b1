"""The HTTP API."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any

import anyio.to_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response

from greenroom.state import ConversationSummary, DivergenceError, Status, UnknownConversationError
from greenroom.teams import AgentError, SpeakerError, replay

from . import _shapes as shapes
from ._admission import task_message
from ._backend import Backend, Runner
from ._errors import logger, redact, too_many
from ._events import EVENT_ID, EventStream
from ._local import patiently
from ._shapes import Name, Reply
from ._views import glance, render

Authorize = Callable[[Request, str], bool | Awaitable[bool]]

_SCAN = 500  # conversations that a listing reads at a time


@dataclass(slots=True)
class Visit:
    """One request's access to the service."""

    request: Request
    backend: Backend
    runner: Runner
    authorize: Authorize | None

    async def may_use(self, id: str) -> bool:
        verdict = self.authorize is None or self.authorize(self.request, id)
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    async def summary(self, id: str, status: int = 200) -> Reply:
        return Reply((await self.backend.readings.get(id)).summary, status)


async def _visit(request: Request) -> Visit:
    visit: Visit = await request.app._visit(request)
    if request.method != "GET" and not visit.backend.teams.names:
        raise HTTPException(403, "This server has no team, so it is a read-only viewer")
    return visit


Here = Annotated[Visit, Depends(_visit)]


async def _permitted(id: Annotated[Name, Path()], here: Here) -> str:
    if not await here.may_use(id):  # the same reply as if it did not exist
        raise UnknownConversationError(f"There is no conversation {id!r}")
    return id


Id = Annotated[str, Depends(_permitted)]

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
_ONE = "/conversations/{id:path}"  # an id may hold a slash


@router.get("/health")
async def health(here: Here) -> dict[str, str]:
    """200 while the store answers."""
    await here.backend.store.conversations(limit=1)
    return {"status": "ok"}


@router.get("/teams")
async def teams(here: Here) -> list[str]:
    """The teams that are served. A viewer has none."""
    return here.backend.teams.names


@router.get("/conversations", response_model=shapes.Listing)
async def conversations(
    here: Here,
    status: Status | None = None,
    after: Name | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Reply:
    """In order of id. For the next page, pass `next` as `after`."""
    found: list[ConversationSummary] = []
    while len(found) <= limit:
        page = await here.backend.store.conversations(status=status, after=after or "", limit=_SCAN)
        found += [each for each in page if await here.may_use(each.id)]
        if len(page) < _SCAN:
            break
        after = page[-1].id
    entries = [
        {"id": c.id, "team": c.label, "status": c.status, "turns": c.turns, "updated": c.updated}
        for c in found[:limit]
    ]
    return Reply({"conversations": entries, "next": found[limit - 1].id if len(found) > limit else None})


@router.post(f"{_ONE}/runs", status_code=202)
async def start_run(
    id: Id, here: Here, body: shapes.RunBody, idempotency_key: Annotated[Name | None, Header()] = None
) -> shapes.Accepted:
    """Start a run apart from this connection. The reply comes once the task is committed."""
    teams, team = here.backend.teams, body.team
    if team is None and (reading := await here.backend.readings.find(id)):
        team = teams.require(reading.summary["team"])
    if team is None and len(teams.names) == 1:
        [team] = teams.names
    if team is None or team not in teams.names:
        raise HTTPException(422, f"team: must be one of {teams.names}")
    if body.task is None and idempotency_key is not None:
        raise HTTPException(422, "An Idempotency-Key is stored with a task, so it needs one")
    task = None if body.task is None else task_message(id, body.task, idempotency_key)
    await here.runner.start(id, team, task)
    return {"id": id}


@router.post(f"{_ONE}/answers/{{ask}}", status_code=202)
async def answer(id: Id, ask: Name, here: Here, body: shapes.AnswerBody) -> shapes.Accepted:
    """Answer an ask. The run carries on once every ask has its answer."""
    await here.runner.answer(id, ask, body.answer)
    return {"id": id}


@router.post(f"{_ONE}/cancel", response_model=shapes.Summary)
async def cancel(id: Id, here: Here) -> Reply:
    """Stop the run, and give up the open turn and its asks. Their effects are not undone."""
    await here.runner.cancel(id)
    return await here.summary(id)


@router.post(f"{_ONE}/fork", status_code=201, response_model=shapes.Summary)
async def fork(id: Id, here: Here, body: shapes.ForkBody) -> Reply:
    """Start a new conversation from just after a turn."""
    if not await here.may_use(body.to):
        raise HTTPException(403, f"You may not create the conversation {body.to!r}")
    await here.backend.store.fork(id, body.turn, to=body.to)
    return await here.summary(body.to, 201)


@router.post(f"{_ONE}/replay", response_model=shapes.Verdict)
async def replay_conversation(id: Id, here: Here, body: shapes.ReplayBody | None = None) -> Reply:
    """Run today's team on the record, with no model, tool or person, and say where it diverges."""
    backend = here.backend
    if backend.replays >= backend.limits.replays:
        raise too_many("replays", backend.limits.replays)
    verdict = shapes.Verdict(same=False, turn=None, actor=None, difference=None)
    backend.replays += 1
    try:
        recording = await backend.store.read(id)
        async with await backend.teams.build(backend.teams.require(recording.label)) as team:
            await replay(team, recording, until=body.until if body else None)
        verdict["same"] = True
    except DivergenceError as error:
        verdict.update({"turn": error.turn, "actor": error.actor, "difference": error.difference})
    except (AgentError, SpeakerError) as error:
        logger.error("The replay of %r failed", id, exc_info=error)
        verdict["difference"] = redact(str(error))
    finally:
        backend.replays -= 1
    return Reply(verdict)


@router.get(
    f"{_ONE}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}}
)
async def events(
    id: Id,
    here: Here,
    follow: Annotated[bool, Query(description="If false, end as soon as no run is going.")] = True,
    last_event_id: Annotated[str, Header(pattern=EVENT_ID)] = "0",
) -> Response:
    """The history, then live messages and tokens."""
    return EventStream(here.backend, await here.backend.readings.get(id), last_event_id, follow)


@router.get(f"{_ONE}/state", response_model=dict[str, Any])
async def state(id: Id, here: Here, turn: shapes.Turn | None = None) -> Response:
    """The whole `TeamState` just after a turn, by default the latest."""
    whole, _ = await (await here.backend.readings.get(id)).moment(turn)
    if not whole:
        raise HTTPException(404, "A saved state holds its actors only as they were at its end")
    return await anyio.to_thread.run_sync(Reply, whole)


@router.get(f"{_ONE}/actors", response_model=dict[str, Any])
async def actors(id: Id, here: Here, turn: shapes.Turn | None = None) -> Reply:
    """The next speaker and each actor's state after a turn, with long lists and texts cut short."""
    return Reply(glance(*await (await here.backend.readings.get(id)).moment(turn)))


@router.get(f"{_ONE}/markdown", response_model=list[list[str | None]])
async def markdown(
    id: Id,
    here: Here,
    start: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 100,
) -> Reply:
    """The text of messages as safe HTML, counting from 0."""
    transcript = (await here.backend.readings.get(id)).recording.transcript
    return Reply(await anyio.to_thread.run_sync(render, transcript[start : start + limit]))


@router.get(_ONE, response_model=shapes.Summary)
async def conversation(id: Id, here: Here) -> Reply:
    """Status, open asks and usage."""
    return await here.summary(id)


@router.delete(_ONE, status_code=204)
async def delete(id: Id, here: Here) -> None:
    """Delete a conversation that is not running. Its forks are not affected."""
    backend = here.backend

    async def attempt() -> None:
        if (
            await backend.store.is_open(id)
            and (await backend.readings.get(id)).summary["status"] == "running"
        ):
            raise HTTPException(409, "The conversation is running. Cancel it first.")
        await backend.store.delete(id)

    await patiently(attempt)
    backend.feed.poke(id)
