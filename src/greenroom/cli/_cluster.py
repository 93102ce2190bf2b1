"""The options with which a command joins a cluster."""

from collections.abc import Callable
from typing import Annotated

from typer import Option

from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import Store, open_store

NATS = Option(
    "--nats", envvar="GREENROOM_NATS", metavar="URL", help="Share conversations through this server."
)
Lease = Annotated[float, Option(metavar="SECONDS", help="With --nats: when a silent worker's runs move.")]


async def check_cluster(url: str, location: str, lease: float) -> Callable[[Store], NatsRuntime]:
    """A maker of runtimes. It is tried once, so that a fault stops the command from starting."""

    def cluster(store: Store) -> NatsRuntime:
        return NatsRuntime(url, store=store, lease=lease)

    async with open_store(location) as store, cluster(store):
        return cluster
