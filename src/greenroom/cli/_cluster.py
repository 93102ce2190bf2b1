"""How a command joins a cluster."""

from collections.abc import Callable

from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import Store, open_store


async def check_cluster(url: str, location: str, lease: float) -> Callable[[Store], NatsRuntime]:
    """A maker of runtimes. It is tried once, so that a fault stops the command from starting."""

    def cluster(store: Store) -> NatsRuntime:
        return NatsRuntime(url, store=store, lease=lease)

    async with open_store(location) as store, cluster(store):
        return cluster
