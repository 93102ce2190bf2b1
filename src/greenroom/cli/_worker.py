"""`worker`."""

import signal
from typing import Annotated

import anyio
from typer import Argument

from ..service import create_app
from ._cluster import NATS, Lease, check_cluster
from ._options import Location
from ._output import note
from ._teams import UpgradeName, load_factories, load_upgrade


async def worker(
    teams: Annotated[
        list[str], Argument(metavar="TEAM...", help="module:factory or path/to/file.py:factory")
    ],
    location: Location,
    nats: Annotated[str, NATS],
    lease: Lease = 15.0,
    upgrade: UpgradeName = None,
) -> None:
    """Run a share of the conversations that `serve --nats` is asked for, with no HTTP port.

    On SIGTERM or Ctrl-C it ends its open turns, and hands its runs to other workers.
    """
    factories = await load_factories(teams)
    app = create_app(
        factories,
        store=location,
        cluster=await check_cluster(nats, location, lease),
        upgrade=load_upgrade(upgrade),
    )
    async with app.lifespan():
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            note(f"Working for {', '.join(factories)}")
            await anext(signals)
