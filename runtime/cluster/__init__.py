"""The same actors on many machines: NATS JetStream carries the mail, and PostgreSQL keeps the commits."""

from ._runtime import NatsRuntime
from ._store import ClusterStore, Ledger, Steps

__all__ = ["ClusterStore", "Ledger", "NatsRuntime", "Steps"]
