"""Erasing all that an owner has."""

from fastapi import APIRouter, HTTPException

from greenroom.state import UnknownConversationError

from . import _shapes as shapes
from ._access import ANY_OWNER
from ._routes import Here
from ._shapes import Name

router = APIRouter(responses={"4XX": {"model": shapes.Problem}})


@router.delete("/conversations")
async def delete_owned(here: Here, owner: Name) -> shapes.Deleted:
    """Erase all of an owner's conversations and actors, or none if the request may not delete one of them."""
    store, refusal = here.backend.store, HTTPException(403, f"You may not delete all that {owner!r} owns")
    for each in await store.conversations(owner=owner):
        try:
            await here.access.require(each.id, "delete")
        except UnknownConversationError:
            raise refusal from None
    if here.access.owner not in (ANY_OWNER, owner):
        raise refusal
    if any("owner" in fields for fields in (await store.actors.indexed()).values()):
        async for actor in store.actors.find(where={"owner": owner}):
            if not await here.access.may_use_actor(str(actor.id), "delete_actor"):
                raise refusal
    return {"deleted": await here.backend.host.delete_owned(owner)}
