"""`serve`."""

import os
import signal
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from click import IntRange, argument, option

from greenroom.runtime import needs_extra
from greenroom.state import (
    BaseGroupChatManagerState,
    ChatAgentContainerState,
    Recording,
    Store,
    TeamParts,
    open_store,
    read_file,
)
from greenroom.teams._internal import members

from ..service import create_app
from ..service._app import TOKEN_VARIABLE
from ..service._guard import is_loopback
from . import _options as options
from ._cluster import check_cluster
from ._output import note
from ._saved import is_team_state, load_message
from ._sources import is_database
from ._teams import actors_of, load_factories, load_upgrade
from ._transcript import Transcript, last_turn, read_turns

with needs_extra("service"):
    import uvicorn

_DRAIN_SECONDS = 2  # for open requests. With the 20 that runs then have, a shutdown fits in Kubernetes' 30


@argument(
    "teams",
    nargs=-1,
    metavar="[TEAM]...",
    help="module:factory or path/to/file.py:factory. Or one file to view.",
)
@options.actors
@options.store
@option("--host", default="127.0.0.1", metavar="ADDRESS", help=f"Any other needs {TOKEN_VARIABLE}.")
@option("--port", type=IntRange(0, 65535), default=8000, metavar="N", help="0 picks a free one.")
@options.nats
@options.lease
@options.upgrade
@option(
    "--protocol",
    multiple=True,
    metavar="NAME",
    help="Also speak ag-ui, a2a, openai or mcp. Repeat it for more.",
)
@option("--writable", is_flag=True, help="Let a viewer act on the actors that others run.")
async def serve(
    teams: Sequence[str],
    actors: str | None,
    location: str,
    host: str,
    port: int,
    nats: str | None,
    lease: float,
    upgrade: str | None,
    protocol: Sequence[str],
    writable: bool,
) -> None:
    """Serve teams and actors over HTTP, with a page to watch, approve and mend them.

    With neither it is a read-only viewer of a store, an exported conversation or a saved state.
    """
    if not is_loopback(host) and not os.environ.get(TOKEN_VARIABLE):
        raise ValueError(f"Anyone who can reach {host!r} could run your teams. Set {TOKEN_VARIABLE} first.")
    names = list(teams)
    if len(names) == 1 and ":" not in names[0] and not names[0].endswith(".py") and os.path.isfile(names[0]):
        location, names = names[0], []
    factories = await load_factories(names)
    async with _as_store(location, viewing=not factories and actors is None) as store:
        cluster = await check_cluster(nats, store, lease) if nats else None
        app = create_app(
            factories,
            store=store,
            cluster=cluster,
            actors=actors_of(actors) if actors else None,
            writable=writable,
            upgrade=load_upgrade(upgrade),
            protocols=protocol,
        )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as listener:
            config = uvicorn.Config(
                app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_DRAIN_SECONDS
            )
            server = uvicorn.Server(config)
            served = ", ".join([*factories, *["actors"] * bool(actors)]) or "a viewer"
            address = f"[{host}]" if ":" in host else host
            ready = f"Serving {served} at http://{address}:{listener.getsockname()[1]}"
            # It opens first, so that a fault in the app's own code is told as the command's others are.
            async with app.lifespan():
                # Once it has stopped, uvicorn passes the signal on. Dying of it would cut the runs off.
                for stop in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(stop, server.handle_exit)
                note(ready)
                await server.serve([listener])


@asynccontextmanager
async def _as_store(location: str, *, viewing: bool) -> AsyncIterator[str]:
    """A store that is known to open. A file to view is copied into a temporary one."""
    if not (viewing and os.path.isfile(location) and not is_database(location)):
        async with open_store(location, create=not viewing):
            pass
        yield location
        return
    record = read_file(location)
    with TemporaryDirectory() as folder:
        async with open_store(path := f"{folder}/viewer.db") as store:
            await (
                store.add(record) if isinstance(record, Recording) else _add_state(store, location, record)
            )
        yield path


async def _add_state(store: Store, source: str, state: dict[str, Any]) -> None:
    """As a journal that has every turn's messages, but a state for the last turn only."""
    turns = read_turns(source, state) or []
    if not is_team_state(state):
        state = _team_of_one(state, turns)
    said, last = defaultdict[int, list[Any]](list), last_turn(turns)
    for turn, message in turns:
        dump = dict(load_message(message).dump())
        if "created_at" not in message:  # loading it has made one up
            dump.pop("created_at", None)
        said[turn].append(dump)
    speakers = {path.rpartition("/")[2]: path.partition("/")[0] for path, _ in members(state)}
    async with store.journal("state") as journal:
        journal.catch_up(Path(source).name, {})
        for turn in range(last + 1):
            own, task = _split_off_task(said[turn], speakers) if turn else (said[turn], [])
            kind = "turn" if turn else "task"
            if turn and own and own[-1]["source"] in speakers:
                journal.note({"kind": "speakers", "names": [speakers[own[-1]["source"]]]})
            if turn == last:
                await journal.commit(kind, own, state, None)
            else:
                journal.note({"kind": kind, "messages": own})
            if task:
                journal.note({"kind": "task", "messages": task})
        await journal.flush()


def _team_of_one(state: dict[str, Any], turns: Transcript) -> dict[str, Any]:
    """An agent's state does not hold its name, but the message that ends its first turn does."""
    name = next((message["source"] for turn, message in turns if turn), "agent")
    container = ChatAgentContainerState(agent_state=state).model_dump()
    return TeamParts("", BaseGroupChatManagerState().model_dump(), {name: container}).by_id()


def _split_off_task(messages: list[Any], names: Container[str]) -> tuple[list[Any], list[Any]]:
    """A task has the number of the turn before it, and comes from someone outside the team."""
    own = (at for at, each in enumerate(messages, 1) if each["source"] in names)
    end = max(own, default=len(messages))
    return messages[:end], messages[end:]
