"""What durable actors ask of people."""

from collections.abc import AsyncGenerator
from itertools import groupby
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from greenroom.state import RecordedWait, StoredActor, StoredAsk

from . import _shapes as shapes
from ._actor_access import Text, indexed_in_reach, may_read, read, require
from ._ask_routes import answer_in, fate_of
from ._routes import After, Here, Visit, first
from ._shapes import Reply

_LATEST = 5  # messages, among which an ask's fate is looked for

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})


@router.get("/actors/asks", response_model=dict[str, Any])
async def actors_asks(
    here: Here, after: After = "", limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> Reply:
    """What `limit` actors wait for a person to answer, newest first. Pass `next` as `after`."""
    found, has_more = await first(_asking(here, after, limit + 1), limit)
    entries = []
    for asks in found:
        id = str(asks[0].actor)
        may = here.backend.is_writable and await here.access.may_use_actor(id, "answer_actor")
        entries += [{"actor": id, "since": each.since, "ask": each.ask, "may_answer": may} for each in asks]
    return Reply({"asks": entries, "next": found[-1][0].cursor if has_more else None})


async def _asking(here: Visit, after: str, size: int) -> AsyncGenerator[list[StoredAsk], None]:
    """Each actor's."""
    where = None if (owner := here.access.named_owner) is None else {"owner": owner}
    has_more = await indexed_in_reach(here) is not None
    while has_more:
        try:
            page = await here.backend.store.actors.asks(where=where, newest=True, after=after, limit=size)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        by_actor = [list(asks) for _, asks in groupby(page, lambda each: each.actor)]
        for asks in by_actor:
            if await may_read(here, asks[0].actor):
                yield asks
        has_more, after = len(by_actor) == size, page[-1].cursor if page else ""


@router.get("/actor/answer", response_model=dict[str, Any])
async def fate_of_actors_ask(here: Here, id: Text, ask: Text) -> Reply:
    """Its `fate`, as for a conversation's ask. It is `answered` until a worker has taken the answer."""
    actor = await read(here, id, _LATEST)
    if (wait := _wait_of(actor, ask)) and wait.ended:
        return Reply(fate_of(wait.answer, wait.expired))
    if any(each.id == ask for each in await here.backend.store.actors.asks(actor.id)):
        return Reply({"fate": "open"})
    # An answer may have been taken between the two looks.
    actor = await read(here, id, _LATEST)
    if (wait := _wait_of(actor, ask)) and wait.ended:
        return Reply(fate_of(wait.answer, wait.expired))
    if any(each.id == ask for each in actor.waiting):
        return Reply({"fate": "answered"})
    is_running = (
        wait is not None and actor.summary is not None and actor.summary.status in ("running", "queued")
    )
    return Reply({"fate": "open" if is_running else "gone"})  # a handler that runs again asks again


def _wait_of(actor: StoredActor, ask: str) -> RecordedWait | None:
    waits = (wait for message in actor.messages for step in message.steps for wait in step.waits)
    return next((wait for wait in waits if wait.ask.id == ask), None)


@router.post("/actor/answer", status_code=202)
async def answer_actor(here: Here, id: Text, ask: Text, body: shapes.AnswerBody) -> shapes.Accepted:
    """Answer one of its asks."""
    actor = await read(here, id, _LATEST)
    await require(here, actor.id, "answer_actor")
    if (wait := _wait_of(actor, ask)) is None:
        raise HTTPException(404, f"{id} is not waiting on an ask {ask!r}")
    try:
        await here.backend.store.actors.answer(actor.id, ask, await answer_in(here, body, wait.ask.kind))
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return {"id": id}
