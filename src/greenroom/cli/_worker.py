"""`worker`."""

import signal
from typing import Annotated

import anyio
from typer import Argument

from ..service import create_app
from ._cluster import NATS, Lease, check_cluster
from ._options import Location
from ._output import note
from ._teams import ActorsName, UpgradeName, actors_of, load_factories, load_upgrade


async def worker(
    teams: Annotated[
        list[str] | None, Argument(metavar="[TEAM]...", help="module:factory or path/to/file.py:factory")
    ] = None,
    actors: ActorsName = None,
    *,
    location: Location,
    nats: Annotated[str | None, NATS] = None,
    lease: Lease = 15.0,
    upgrade: UpgradeName = None,
) -> None:
    """Run a share of a store's conversations and actors, with no HTTP port.

    On SIGTERM or Ctrl-C it ends its open turns and handlers, and hands the rest to other workers.
    """
    if not teams and actors is None:
        raise ValueError("Name a TEAM, or --actors, or both")
    factories = await load_factories(teams or [])
    app = create_app(
        factories,
        store=location,
        cluster=await check_cluster(nats, location, lease) if nats else None,
        actors=actors_of(actors) if actors else None,
        upgrade=load_upgrade(upgrade),
    )
    async with app.lifespan():
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            note(f"Working for {', '.join([*factories, *['actors'] * bool(actors)])}")
            await anext(signals)
