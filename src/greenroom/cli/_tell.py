"""`tell`: commands for conversations that hosts run in other processes."""

import asyncio
from collections.abc import Sequence

from click import argument, option

from greenroom.runtime import LocalRuntime
from greenroom.state import ConversationError, Status, open_store
from greenroom.teams import TeamHost

from . import _options as options
from ._options import read_signal, read_where
from ._output import count, note, one_line, say

_AT_ONCE = 200


@argument("id", required=False, help="One conversation.")
@option("--retry", is_flag=True, help="Try a failed run again.")
@option("--cancel", is_flag=True, help="Stop the run, and give up its open turn.")
@options.signal
@option("--status", type=options.STATUS, help="All that have this status.")
@option("--owner", metavar="NAME", help="Of those, only this owner's.")
@option("--team", metavar="NAME", help="Of those, only this team's.")
@options.where
@options.store
async def tell(
    id: str | None,
    retry: bool,
    cancel: bool,
    signal: str | None,
    status: Status | None,
    owner: str | None,
    team: str | None,
    where: Sequence[str],
    location: str,
) -> None:
    """Retry, cancel or signal one conversation, or all that match. A host of its team does the work."""
    if retry + cancel + (signal is not None) != 1:
        raise ValueError("Give one of --retry, --cancel and --signal")
    if (id is None) == (status is None) or (id and (owner or team or where)):
        raise ValueError("Give either a conversation's id, or --status with any other filters")

    async def act(id: str) -> None:
        ticket = await host.get(id)
        if status not in (None, ticket.status) or (retry and ticket.status not in ("failed", "retrying")):
            raise ValueError(f"{id!r} is {ticket.status}")  # to carry an idle one on would start a new round
        if signal is not None:
            await host.signal(id, *read_signal(signal))
        else:
            await (host.carry_on if retry else host.cancel)(id, as_of=ticket.as_of)

    async def try_to_act(id: str) -> bool:
        async with room:
            try:
                await act(id)
            except (ConversationError, ValueError) as error:
                note(one_line(f"{id}: {error}"))
                return False
        return True

    async with open_store(location, create=False) as store, LocalRuntime(store=store) as runtime:
        host, room = await TeamHost.client(runtime), asyncio.Semaphore(_AT_ONCE)
        if id is not None:
            await act(id)
            return say(f"Told {id}.")
        found = await store.conversations(status=status, owner=owner, team=team, where=read_where(where))
        told = await asyncio.gather(*(try_to_act(each.id) for each in found))
    return say(f"Told {sum(told):,} of {count(len(found), 'conversation')}.")
