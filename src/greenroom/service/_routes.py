"""The HTTP API."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import anyio.to_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response

from greenroom.agents.messages import BaseChatMessage, MultiModalMessage, TextMessage
from greenroom.agents.models import Image
from greenroom.state import Approval, ConversationSummary, DivergenceError, Status, UnknownConversationError
from greenroom.teams import AgentError, SpeakerError, replay
from greenroom.teams._internal import CURSOR

from . import _shapes as shapes
from ._access import Access, Action
from ._backend import Backend
from ._errors import logger, redact_error
from ._events import EventStream, encoded
from ._guard import SLASH
from ._shapes import Name, Reply

_SCAN = 500  # conversations that a listing reads at a time, once `authorize` has passed over some


@dataclass(slots=True)
class Visit:
    """One request's access to the service."""

    backend: Backend
    access: Access

    async def summary(self, id: str, status: int = 200) -> Reply:
        return Reply(shapes.summary_of(await self.backend.host.get(id)), status)

    async def listing(
        self, after: str, limit: int, contains: str, filters: dict[str, Any]
    ) -> tuple[list[ConversationSummary], str | None]:
        """A page of the conversations that it may read, and the cursor of the next."""
        found: list[ConversationSummary] = []
        filters = filters | {"owner": filters.get("owner") or self.access.named_owner}
        size = limit + 1
        while len(found) <= limit:
            try:
                page = await self.backend.store.conversations(**filters, after=after, limit=size)
            except ValueError as error:
                raise HTTPException(422, str(error)) from None
            matches = (each for each in page if contains.casefold() in each.id.casefold())
            found += [each for each in matches if await self.access.may_list(each.id, each.owner)]
            if len(page) < size:
                break
            after, size = page[-1].cursor, _SCAN
        return found[:limit], found[limit - 1].cursor if len(found) > limit else None


async def _visit(request: Request) -> Visit:
    visit: Visit = await request.app._visit(request)
    if request.method != "GET" and not visit.backend.host.teams:
        raise HTTPException(403, "This server has no team, so it is a read-only viewer")
    return visit


Here = Annotated[Visit, Depends(_visit)]
After = Annotated[str, Query(max_length=250, pattern=r"^[^\x00]*$")]
PathName = Annotated[str, Path(min_length=1, max_length=200)]


def _decoded(name: str, what: str) -> str:
    if not (name := name.replace(SLASH, "/")).isprintable():
        raise HTTPException(422, f"path.{what}: must be printable characters")
    return name


def _id_for(action: Action) -> Callable[..., Awaitable[str]]:
    async def permitted(id: PathName, here: Here) -> str:
        await here.access.require(id := _decoded(id, "id"), action)
        return id

    return permitted


Id = Annotated[str, Depends(_id_for("read"))]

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
    return here.backend.host.teams


@router.get("/conversations", response_model=shapes.Listing)
async def conversations(
    here: Here,
    status: Status | None = None,
    owner: Name | None = None,
    team: Name | None = None,
    contains: Annotated[str, Query(max_length=200, description="Part of the id, in any case.")] = "",
    order: Literal["id", "newest"] = "id",
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Reply:
    """In order of id, or of latest activity. For the next page, pass `next` as `after`."""
    filters = {"status": status, "owner": owner, "team": team, "newest": order == "newest"}
    found, following = await here.listing(after, limit, contains, filters)
    entries = [
        {"team": each.label}
        | {name: getattr(each, name) for name in ("id", "status", "turns", "updated", "owner", "parent")}
        for each in found
    ]
    return Reply({"conversations": entries, "next": following})


@router.delete("/conversations")
async def delete_owned(here: Here, owner: Name) -> shapes.Deleted:
    """Erase all of an owner's conversations, or none if the request may not delete one of them."""
    for each in await here.backend.store.conversations(owner=owner):
        try:
            await here.access.require(each.id, "delete")
        except UnknownConversationError:
            raise HTTPException(403, f"You may not delete all the conversations of {owner!r}") from None
    return {"deleted": await here.backend.host.delete_owned(owner)}


@router.post(f"{_ONE}/runs", status_code=202)
async def start_run(
    id: Annotated[str, Depends(_id_for("send"))],
    here: Here,
    body: shapes.RunBody,
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> shapes.Accepted:
    """Start a run apart from this connection. The reply comes once the task is committed."""
    host, access = here.backend.host, here.access
    if body.team is not None and body.team not in host.teams:
        raise HTTPException(422, f"team: must be one of {host.teams}")
    if body.task is None and idempotency_key is not None:
        raise HTTPException(422, "An Idempotency-Key is stored with a task, so it needs one")
    if body.if_busy == "interrupt":
        await access.require(id, "cancel")
    try:
        label = (await host.store.overview(id)).label
        if body.new:
            raise HTTPException(409, f"There is a conversation {id!r} already")
    except UnknownConversationError:
        if body.team is None and len(host.teams) > 1:
            raise HTTPException(422, f"team: must be one of {host.teams}") from None
        if body.task is None:
            raise HTTPException(
                404, "There is no such conversation to carry on. A new one needs a task."
            ) from None
        label = body.team or host.teams[0]
    if body.team not in (None, here.backend.parts.factories.find(label)):
        raise HTTPException(409, f"The conversation belongs to the team {label!r}")
    if not here.backend.parts.is_running(id):
        here.backend.require_room()
    if body.task is None:
        await host.carry_on(id)
    else:
        about: dict[str, Any] = {
            "team": body.team,
            "owner": access.named_owner,
            "context": await access.context(),
        }
        await host.send(id, _task(body.task), **about, if_busy=body.if_busy, idempotency_key=idempotency_key)
    return {"id": id}


def _task(task: str | list[str | shapes.Picture]) -> BaseChatMessage:
    if isinstance(task, str):
        return TextMessage(source="user", content=task)
    try:
        parts = [part if isinstance(part, str) else Image.from_base64(part.image) for part in task]
    except ValueError as error:
        raise HTTPException(422, f"task: {error}") from None
    return MultiModalMessage(source="user", content=parts)


@router.post(f"{_ONE}/answers/{{ask}}", status_code=202)
async def answer(id: Id, ask: PathName, here: Here, body: shapes.AnswerBody) -> shapes.Accepted:
    """Answer an ask. The run carries on once every ask has its answer."""
    kind = next(
        (each.kind for each in (await here.backend.store.overview(id)).waiting if each.id == ask), None
    )
    # An ask that opens between this look and the answer must not be let through as the lesser kind.
    await here.access.require(id, "answer" if kind == "input" else "approve")
    value: str | bool | Approval = body.answer
    if kind == "approval" and isinstance(value, bool):
        value = Approval(
            value, by=await here.access.user(body.by), reason=body.reason, arguments=body.arguments
        )
    elif kind is not None and (body.reason is not None or body.arguments is not None):
        raise HTTPException(422, "Only a yes or a no to an approval takes a reason or arguments")
    try:
        await here.backend.host.answer(id, ask, value)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return {"id": id}


@router.post(f"{_ONE}/signals/{{name}}", status_code=202)
async def signal(
    id: Annotated[str, Depends(_id_for("signal"))],
    name: PathName,
    here: Here,
    body: shapes.SignalBody | None = None,
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> shapes.Accepted:
    """Deliver a signal to a tool that waits for it, or will."""
    try:
        await here.backend.host.signal(
            id, _decoded(name, "name"), body and body.value, idempotency_key=idempotency_key
        )
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return {"id": id}


@router.post(f"{_ONE}/cancel", response_model=shapes.Summary)
async def cancel(id: Annotated[str, Depends(_id_for("cancel"))], here: Here) -> Reply:
    """Stop the run, and give up the open turn and its asks. Their effects are not undone."""
    await here.backend.host.cancel(id)
    return await here.summary(id)


@router.post(f"{_ONE}/fork", status_code=201, response_model=shapes.Summary)
async def fork(id: Annotated[str, Depends(_id_for("fork"))], here: Here, body: shapes.ForkBody) -> Reply:
    """Start a new conversation from just after a turn."""
    if not await here.access.is_authorized(body.to, "fork"):
        raise HTTPException(403, f"You may not create the conversation {body.to!r}")
    await here.backend.store.fork(id, body.turn, to=body.to)
    return await here.summary(body.to, 201)


@router.post(f"{_ONE}/replay", response_model=shapes.Verdict)
async def replay_conversation(
    id: Annotated[str, Depends(_id_for("replay"))], here: Here, body: shapes.ReplayBody | None = None
) -> Reply:
    """Run today's team on the record, with no model, tool or person, and say where it diverges."""
    verdict = shapes.Verdict(same=False, turn=None, actor=None, difference=None)
    recording = await here.backend.store.read(id)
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


@router.get(_ONE, response_model=shapes.Summary)
async def conversation(id: Id, here: Here) -> Reply:
    """Status, open asks and usage."""
    return await here.summary(id)


@router.delete(_ONE, status_code=204)
async def delete(id: Annotated[str, Depends(_id_for("delete"))], here: Here, forks: bool = False) -> None:
    """Erase a conversation that is not running and, with `forks`, all that descend from it."""
    for each in await here.backend.store.family(id) if forks else ():
        await here.access.require(each, "delete")
    await here.backend.host.delete(id, forks=forks)
