from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What one process takes on."""

    body_bytes: int = 2**20
    """A larger request gets 413."""
    runs: int = 1000
    """Runs at once. One more gets 429."""
    queued: int = 100
    """Tasks that wait for one conversation. One more gets 429."""
    replays: int = 4
    """Replays at once. One more gets 429."""
    readers: int = 2000
    """Event streams at once. One more gets 429."""
    stall_seconds: float = 30
    """A reader that takes nothing for so long is cut off, at most 15 seconds later."""
    shutdown_seconds: float = 20
    """How long a shutdown waits for open turns and running handlers to end, before it cuts them off."""

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            if not getattr(self, name) > 0:
                raise ValueError(f"The limit {name} must be above 0, not {getattr(self, name)!r}")
