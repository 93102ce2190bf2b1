"""The same actors on many machines: NATS JetStream carries the mail, and PostgreSQL keeps the commits."""

from ..durable._ledger import ClusterStore, Ledger, Steps
from ._host import WorkerStats
from ._runtime import NatsRuntime

__all__ = ["ClusterStore", "Ledger", "NatsRuntime", "Steps", "WorkerStats"]
