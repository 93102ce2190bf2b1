"""Setting durable actors going again, or stopping them: one, or all that match.

An action can name the message that its sender saw, as `letter`, and the moment of its status, as `since`.
It is refused if the actor has moved on from those.
"""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from pydantic import AwareDatetime

from greenroom.state import ActorSummary, Approval, ConversationError, StoredActor, StoredDeadLetter

from . import _shapes as shapes
from ._access import ActorAction
from ._actor_access import Searched, Text, read, require
from ._routes import Here, Visit, first

_AT_ONCE = 200  # actors that one request acts on
_MOST_DEAD = 1000
_RIGHTS: dict[str, ActorAction] = {
    "retry": "retry_actor",
    "give_up": "give_up_actor",
    "cancel": "cancel_actor",
    "signal": "signal_actor",
    "approve": "answer_actor",
    "deny": "answer_actor",
}

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
Since = Annotated[
    AwareDatetime | None, Query(description="The `since` of its summary, or a dead letter's `at`.")
]


@router.post("/actor/retry", status_code=202)
async def retry(here: Here, id: Text, letter: Text = "", since: Since = None) -> shapes.Accepted:
    """Run a failed message again. The steps that it had finished are not repeated."""
    actor = await _for(here, id, "retry_actor")
    if not await here.backend.store.actors.retry(actor.id, message=letter or None, since=since):
        raise HTTPException(404, "Nothing was done, since that failure is no longer there to retry.")
    return {"id": letter or id}


@router.post("/actor/give-up", status_code=202)
async def give_up(here: Here, id: Text, letter: Text = "", since: Since = None) -> shapes.Accepted:
    """End a message with none of its code running again, or discard a dead letter."""
    actor = await _for(here, id, "give_up_actor", _MOST_DEAD)
    if since is not None and not any(_is_seen(each, letter, since) for each in _standing(actor)):
        raise _moved_on()
    await here.backend.store.actors.give_up(actor.id, message=letter or None)
    return {"id": letter or id}


@router.post("/actor/cancel", status_code=202)
async def cancel(here: Here, id: Text, letter: Text = "") -> shapes.Accepted:
    """Raise `Cancelled` in its handler, which may then undo its work."""
    actor = await _for(here, id, "cancel_actor")
    await here.backend.store.actors.cancel(actor.id, message=letter or None)
    return {"id": letter or id}


@router.post("/actor/signal", status_code=202)
async def signal(here: Here, id: Text, body: shapes.ActorSignalBody) -> shapes.Accepted:
    """Send a signal. With an `ask`, it is only for that wait, and is never kept for a later one."""
    actor = await _for(here, id, "signal_actor")
    if body.ask is not None and (body.ask, body.name) not in [
        (each.id, each.signal) for each in actor.waiting
    ]:
        raise _moved_on()
    try:
        await here.backend.store.actors.signal(actor.id, body.name, body.value, message_id=body.ask)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return {"id": id}


@router.delete("/actor", status_code=204)
async def delete(here: Here, id: Text) -> None:
    """Erase its state, mail, schedules and records."""
    await here.backend.store.actors.delete((await _for(here, id, "delete_actor")).id)


@router.post("/actors/act", response_model=shapes.Acted)
async def act_on_all(here: Here, search: Searched, body: shapes.ActBody, after: Text = "") -> dict[str, Any]:
    """Act on a page of those that match. Pass `next` as `after`, until it is null.

    One is `skipped` if its status is newer than `as_of`, or the action is not for it or not allowed.
    """
    if search.terms is not None and not search.terms["status"]:
        raise HTTPException(422, "status: is needed, to act on all that match")
    if (body.action == "signal") != (body.name is not None):
        raise HTTPException(422, "A signal needs a name, and no other action takes one")
    found, has_more = await first(search.matches(after, _AT_ONCE + 1), _AT_ONCE)
    done = 0
    for each in found:
        is_seen = body.as_of is None or each.since is None or each.since <= body.as_of
        if is_seen and await here.access.may_use_actor(str(each.id), _RIGHTS[body.action]):
            with suppress(ConversationError):  # it has moved on
                done += await _act(here, each, body)
    return {"done": done, "skipped": len(found) - done, "next": str(found[-1].id) if has_more else None}


async def _act(here: Visit, actor: ActorSummary, body: shapes.ActBody) -> bool:
    """Whether the action was for it."""
    actors = here.backend.store.actors
    match body.action:
        case "retry":
            return await actors.retry(actor)
        case "give_up" | "cancel" if actor.status != "idle":
            await (actors.cancel(actor) if body.action == "cancel" else actors.give_up(actor))
            return True
        case "signal" if wait := next((each for each in actor.waiting if each.signal == body.name), None):
            await actors.signal(actor, wait.signal or "", body.value, message_id=wait.id)
            return True
        case "approve" | "deny" if asks := [each for each in actor.waiting if each.kind == "approval"]:
            answer = Approval(
                body.action == "approve", by=await here.access.user(body.by), reason=body.reason
            )
            for ask in asks:
                await actors.answer(actor.id, ask.id, answer)
            return True
    return False


async def _for(here: Visit, id: str, action: ActorAction, limit: int = 0) -> StoredActor:
    actor = await read(here, id, limit)
    await require(here, actor.id, action)
    return actor


def _standing(actor: StoredActor) -> list[ActorSummary | StoredDeadLetter]:
    return [*([actor.summary] if actor.summary else []), *actor.dead_letters]


def _is_seen(standing: ActorSummary | StoredDeadLetter, letter: str, since: datetime) -> bool:
    id, at = (
        (standing.message, standing.since)
        if isinstance(standing, ActorSummary)
        else (standing.id, standing.at)
    )
    return letter in ("", id) and at == since


def _moved_on() -> HTTPException:
    return HTTPException(409, "Nothing was done, since the actor has moved on after you looked.")
