"""Which durable actors a request reaches. An actor's owner is its indexed field `owner`."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from fastapi import Depends, HTTPException, Query

from greenroom.runtime import AgentId
from greenroom.state import ActorStatus, ActorSummary, StoredActor

from ._access import ActorAction
from ._routes import Here, Visit, Where, labels_in

Text = Annotated[str, Query(max_length=1000, pattern=r"^[^\x00]*$")]

STATUSES: tuple[ActorStatus, ...] = get_args(ActorStatus)

_SCAN = 500
# In a store of version 2 these hold conversations' tasks, which only the conversations' own rules may show.
_INBOXES = "hosted."


def parsed(id: str) -> AgentId:
    try:
        return AgentId.from_str(id)
    except ValueError:
        raise HTTPException(422, "An actor's id is TYPE/KEY") from None


async def indexed_in_reach(here: Visit) -> dict[str, list[str]] | None:
    """The indexed fields of the types that it may reach, or None if it reaches no actor."""
    # The first release's stores have no durable actors, and a viewer does not upgrade them.
    if not here.access.reaches_actors or await here.backend.store._database.version() < 2:
        return None
    indexed = await here.backend.store.actors.indexed()
    if here.access.named_owner is None:
        return indexed
    return {type: fields for type, fields in indexed.items() if "owner" in fields} or None


async def may_read(here: Visit, id: AgentId) -> bool:
    return not id.type.startswith(_INBOXES) and await here.access.may_use_actor(str(id), "read_actor")


async def read(here: Visit, id: str, limit: int) -> StoredActor:
    """One that the request does not reach is as one that does not exist."""
    if await may_read(here, address := parsed(id)):
        actor, owner = await here.backend.store.actors.read(address, limit=limit), here.access.named_owner
        if actor.summary and owner in (None, actor.summary.fields.get("owner")):
            return actor
    raise HTTPException(404, f"There is no actor {id!r}")


async def require(here: Visit, id: AgentId, action: ActorAction) -> None:
    if not await here.access.may_use_actor(str(id), action):
        raise HTTPException(403, f"You may read this actor, but lack the right {action!r}")


@dataclass(frozen=True, slots=True)
class Search:
    """A request's search, held to its owner's actors."""

    here: Visit
    terms: Mapping[str, Any] | None
    """For the store. None if nothing can match."""

    async def matches(self, after: str = "", size: int = _SCAN) -> AsyncGenerator[ActorSummary, None]:
        """`size` is how many its caller expects to need."""
        last = parsed(after) if after else None
        while self.terms is not None:
            page = await self.here.backend.store.actors.summaries(**self.terms, after=last, limit=size)
            for each in page:
                if await may_read(self.here, each.id):
                    yield each
            if len(page) < size:
                return
            last, size = page[-1].id, _SCAN

    async def count(self, up_to: int) -> int:
        if self.terms is not None and not self.here.access.asks_about_each:
            return await self.here.backend.store.actors.count(**self.terms, up_to=up_to)
        number = 0
        async with aclosing(self.matches()) as matches:
            async for _ in matches:
                if (number := number + 1) == up_to:
                    break
        return number


async def search_of(
    here: Here,
    type: Text = "",
    where: Where = (),
    status: Annotated[
        tuple[str, ...],
        Query(description="parked, retrying, dead, or stuck for those three; waiting, running, queued, idle"),
    ] = (),
) -> Search:
    if (indexed := await indexed_in_reach(here)) is None:
        raise HTTPException(403, "No durable actor is in this request's reach")
    labels, owner = labels_in(where), here.access.named_owner
    if owner is not None and (labels.setdefault("owner", owner) != owner or (type and type not in indexed)):
        return Search(here, None)
    known = {field for name, fields in indexed.items() if type in ("", name) for field in fields}
    if unknown := sorted(labels.keys() - known):  # the store's own error would name other owners' fields
        raise HTTPException(422, f"where: {unknown[0]!r} is not among the indexed fields {sorted(known)}")
    if unknown := sorted(set(status) - {*STATUSES, "stuck"}):
        raise HTTPException(422, f"status: must be stuck or one of {list(STATUSES)}, not {unknown[0]!r:.80}")
    return Search(here, {"type": type or None, "where": labels, "status": status})


Searched = Annotated[Search, Depends(search_of)]
