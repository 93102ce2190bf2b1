"""What a handler's waits have committed of its publishes, timers and tasks, so that no later run repeats one.

These are no steps, and have no keys. A later run knows one by what it says. That may hold a time or an id
which differs on each run, so until the run has got past its last wait, the count of each kind decides too.
From there on the count says nothing, since a deploy may have dropped an earlier one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from .._errors import SerializationError
from ..serialization._codec import Codec, encode_value, payload_of
from ..serialization._values import canonical

Send = tuple[str, bytes]
"""Its kind, such as a publish's topic and class, and a digest of what it says."""


class Sends:
    def __init__(self, codec: Codec, committed: Sequence[Send]) -> None:
        self._codec, self._committed = codec, committed
        self._unmatched = Counter(committed)
        self._left = Counter(kind for kind, _ in committed)
        self._new: list[tuple[str, Any]] = []

    def is_repeat(self, kind: str, content: Any, is_past_wait: Callable[[], bool]) -> bool:
        """Each that was committed stands for one of this run's."""
        if kind not in self._left:
            return False
        self._left[kind] -= 1
        if self._unmatched[send := (kind, self._digest(content))]:
            self._unmatched[send] -= 1
            return True
        return self._left[kind] >= 0 and not is_past_wait()

    def add(self, kind: str, content: Any) -> None:
        """It has been put in the outbox."""
        self._new.append((kind, content))

    def so_far(self) -> list[Send]:
        """For a wait to commit. Most handlers never wait, and so digest nothing."""
        return [*self._committed, *((kind, self._digest(content)) for kind, content in self._new)]

    def _digest(self, content: Any) -> bytes:
        with suppress(SerializationError):  # an actor in memory takes any message
            return blake2b(canonical(payload_of(encode_value(self._codec, content))), digest_size=8).digest()
        return b""
