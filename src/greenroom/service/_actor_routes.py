"""Finding durable actors, and reading why each stands where it does."""

from datetime import UTC, datetime
from typing import Annotated, Any, get_args

from fastapi import APIRouter, HTTPException, Query

from greenroom.state import ActorCount

from . import _shapes as shapes
from ._access import ANY_OWNER, ActorAction
from ._actor_access import STATUSES, Search, Searched, Text, indexed_in_reach, read, search_of
from ._actor_views import shown
from ._routes import Here, first
from ._shapes import Reply

_MOST_TALLIED = 1000  # actors, where the store can't count them by itself

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})
Size = Annotated[int, Query(ge=1, le=1000)]


@router.get("/actors", response_model=dict[str, Any])
async def durable_actors(here: Here, search: Searched, after: Text = "", limit: Size = 100) -> Reply:
    """Each with its status, since when, and why. Pass `next` as `after`."""
    found, has_more = await first(search.matches(after, limit + 1), limit)
    actors = [shown(each, await here.access.may_use_actor(str(each.id), "inspect_actor")) for each in found]
    return Reply({"actors": actors, "next": str(found[-1].id) if has_more else None})


@router.get("/actors/count", response_model=dict[str, Any])
async def count(search: Searched, up_to: Annotated[int, Query(ge=1, le=10**6)] = 10_000) -> Reply:
    """How many match. Unless `is_all`, there are more. `as_of` is for acting on them all."""
    as_of, number = datetime.now(UTC), await search.count(up_to + 1)
    return Reply({"count": min(number, up_to), "is_all": number <= up_to, "as_of": as_of})


@router.get("/actors/totals", response_model=dict[str, Any])
async def totals(here: Here) -> Reply:
    """For each type, how many have each status but `idle`, and its `indexed` fields."""
    search = await search_of(here, status=tuple(each for each in STATUSES if each != "idle"))
    if here.access.owner is ANY_OWNER and not here.access.asks_about_each:
        counts, is_all = await here.backend.store.actors.counts(), True
    else:
        counts, is_all = await _tally(search)
    return Reply({"totals": shown(counts, False), "is_all": is_all, "indexed": await indexed_in_reach(here)})


async def _tally(search: Search) -> tuple[list[ActorCount], bool]:
    found, has_more = await first(search.matches(), _MOST_TALLIED)
    times: dict[Any, list[datetime]] = {}
    for each in found:
        for status in {each.status, *["dead"] * (each.dead_letters > (each.status == "parked"))}:
            times.setdefault((each.id.type, status), []).append(each.since or datetime.now(UTC))
    return [
        ActorCount(type, status, len(at), min(at)) for (type, status), at in sorted(times.items())
    ], not has_more


@router.get("/actor", response_model=dict[str, Any])
async def durable_actor(here: Here, id: Text, limit: Size = 100) -> Reply:
    """Its summary and state, the actions `allowed`, and its latest messages with their steps and waits.

    It has at most `limit` each of those, of its mail, its schedules and its dead letters.
    """
    actor = await read(here, id, limit)
    allowed = [each for each in get_args(ActorAction) if await here.access.may_use_actor(id, each)]
    if not here.backend.is_writable:
        allowed = [each for each in allowed if each in ("read_actor", "inspect_actor")]
    return Reply({**shown(actor, "inspect_actor" in allowed), "allowed": allowed})


@router.get("/limits", response_model=list[dict[str, Any]])
async def limits(here: Here) -> Reply:
    """Who holds a share of each limit, and who waits for one. It is only for an operator."""
    if not here.access.sees_limits:
        raise HTTPException(403, "Limits are shared by all owners, so only an operator may see them")
    uses = await here.backend.store.limits()
    return Reply(
        [shown(each, False) for each in uses if await here.access.is_authorized(each.name, "read_limit")]
    )
