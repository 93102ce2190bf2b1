"""`worker`."""

import signal
from collections.abc import Sequence

import anyio
from click import argument

from ..service import create_app
from . import _options as options
from ._cluster import check_cluster
from ._output import note
from ._teams import actors_of, load_factories, load_upgrade


@argument("teams", nargs=-1, metavar="[TEAM]...", help="module:factory or path/to/file.py:factory")
@options.actors
@options.store_option(required=True)
@options.nats
@options.lease
@options.upgrade
async def worker(
    teams: Sequence[str],
    actors: str | None,
    location: str,
    nats: str | None,
    lease: float,
    upgrade: str | None,
) -> None:
    """Run a share of a store's conversations and actors, with no HTTP port.

    On SIGTERM or Ctrl-C it ends its open turns and handlers, and hands the rest to other workers.
    """
    if not teams and actors is None:
        raise ValueError("Name a TEAM, or --actors, or both")
    factories = await load_factories(list(teams))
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
