"""The store's durable actors, for an operator."""

from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query

from greenroom.runtime import AgentId

from . import _shapes as shapes
from ._routes import Here
from ._shapes import Reply

_SCAN = 500
# In a store of version 2 these hold conversations' tasks, which only the conversations' own rules may show.
_INBOXES = "hosted."

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
Text = Annotated[str, Query(max_length=1000, pattern=r"^[^\x00]*$")]


def _parsed(id: str) -> AgentId:
    try:
        return AgentId.from_str(id)
    except ValueError:
        raise HTTPException(422, "An actor's id is TYPE/KEY") from None


async def _readable(here: Here, id: Text) -> AgentId:
    if id.startswith(_INBOXES) or not await here.access.may_use_actor(id, "read_actor"):
        raise HTTPException(404, f"There is no actor {id!r}")
    return _parsed(id)


Actor = Annotated[AgentId, Depends(_readable)]


@router.get("/actors", response_model=dict[str, Any])
async def durable_actors(
    here: Here, after: Text = "", limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> Reply:
    """Each with how much mail and how many schedules and dead letters it has. Pass `next` as `after`."""
    if not here.access.reaches_actors:
        raise HTTPException(403, "Durable actors belong to no owner, so only an operator may see them")
    found: list[dict[str, Any]] = []
    last = _parsed(after) if after else None
    while len(found) <= limit:
        page = await here.backend.store.actors.summaries(after=last, limit=_SCAN)
        for each in page:
            id = str(last := each.id)
            if not id.startswith(_INBOXES) and await here.access.may_use_actor(id, "read_actor"):
                found.append({"id": id, **_fields(each, "mail", "schedules", "dead_letters")})
        if len(page) < _SCAN:
            break
    return Reply({"actors": found[:limit], "next": found[limit - 1]["id"] if len(found) > limit else None})


@router.get("/actor", response_model=dict[str, Any])
async def durable_actor(id: Actor, here: Here) -> Reply:
    """Its state, and up to 100 each of its mail, schedules, handled messages and dead letters."""
    actor = await here.backend.store.actors.read(id)
    if actor.state is None and not (actor.mail or actor.schedules or actor.messages or actor.dead_letters):
        raise HTTPException(404, f"There is no actor {str(id)!r}")
    return Reply(
        {
            "state": actor.state,
            "mail": [_fields(each, "id", "message", "sender", "started") for each in actor.mail],
            "schedules": [
                _fields(each, "name", "message", "due", "every", "cron") for each in actor.schedules
            ],
            "messages": [_fields(each, "type", "sender", "at", "status", "error") for each in actor.messages],
            "dead_letters": [_fields(each, "id", "message", "at", "error") for each in actor.dead_letters],
        }
    )


@router.post("/actor/retry", status_code=202)
async def retry_dead_letter(id: Actor, letter: Text, here: Here) -> shapes.Accepted:
    """Make a dead letter mail again. The steps that it had finished are not repeated."""
    if not await here.access.may_use_actor(str(id), "retry_actor"):
        raise HTTPException(403, "You may read this actor, but not retry its dead letters")
    actors = here.backend.store.actors
    found = next((each for each in await actors.dead_letters(id) if each.id == letter), None)
    if found is None or not await actors.retry(found):
        raise HTTPException(404, f"There is no dead letter {letter!r}")
    return {"id": letter}


def _fields(record: object, *names: str) -> dict[str, Any]:
    return {name: _shown(getattr(record, name)) for name in names}


def _shown(value: Any) -> Any:
    if isinstance(value, Exception):
        return type(value).__name__  # its text may quote a key
    if isinstance(value, timedelta):
        return value.total_seconds()
    return str(value) if isinstance(value, AgentId) else value
