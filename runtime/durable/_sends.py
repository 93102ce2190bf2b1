"""What a handler's waits have committed of its publishes, timers and tasks, so that no later run repeats one.

These are no steps, and have no keys. A later run knows one by what it says. That may hold a time or an id
which differs on each run, so it is otherwise known by its place among those of its kind. Once the code is
past its last wait, places say nothing, since a deploy may have dropped an earlier one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from .._errors import SerializationError
from ..serialization._codec import Codec, encode_value, payload_of
from ..serialization._values import canonical

Send = tuple[str, bytes, str]
"""Its kind, such as a publish's topic and class, a digest of what it says, and any name that it was given."""


class Sends:
    def __init__(self, codec: Codec, committed: Sequence[Send]) -> None:
        self._codec, self._committed = codec, committed
        self._names: dict[str, list[str]] = {}  # by kind
        self._unmatched: defaultdict[tuple[str, bytes], list[str]] = defaultdict(list)  # the first comes last
        for kind, _, name in committed:
            self._names.setdefault(kind, []).append(name)
        for kind, digest, name in reversed(committed):
            self._unmatched[kind, digest].append(name)
        self._made = Counter[str]()
        self._new: list[tuple[str, Any, str]] = []

    def find(self, kind: str, content: Any, is_past_wait: Callable[[], bool]) -> str | None:
        """The name of the committed one that this repeats. None if this one is new."""
        if (names := self._names.get(kind)) is None:
            return None
        place, self._made[kind] = self._made[kind], self._made[kind] + 1
        if equals := self._unmatched.get((kind, self._digest(content))):
            return equals.pop()
        return names[place] if place < len(names) and not is_past_wait() else None

    def add(self, kind: str, content: Any, name: str = "") -> None:
        """It has been put in the outbox."""
        self._new.append((kind, content, name))

    def so_far(self) -> list[Send]:
        """For a wait to commit. Most handlers never wait, and so digest nothing."""
        return [*self._committed, *((kind, self._digest(content), name) for kind, content, name in self._new)]

    def _digest(self, content: Any) -> bytes:
        with suppress(SerializationError):  # an actor in memory takes any message
            return blake2b(canonical(payload_of(encode_value(self._codec, content))), digest_size=8).digest()
        return b""
