"""The same actors on many machines: PostgreSQL keeps the mail and the commits, and NATS carries the hints."""

from .._supervision import RuntimeStats as WorkerStats
from ._runtime import NatsRuntime

__all__ = ["NatsRuntime", "WorkerStats"]
