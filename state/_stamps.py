"""The ids and times of the messages that a durable handler makes, which must be the same on each run."""

from datetime import datetime
from hashlib import blake2b

from greenroom.runtime._internal import current_task

from .steps._scope import Scope


def message_key(scope: Scope, known_by: object) -> str | None:
    """A new message's place in a handler's code. Tasks may start in any order, so it is `known_by` its text.

    None in a step, whose result is recorded whole, and in a conversation, which knows its messages again.
    """
    if scope.recorder is None or "" not in scope.owners or not scope.runs_again:
        return None
    if scope.is_over or Scope.lacks("order") or current_task() is None:  # a thread may not touch the index
        return None
    return scope.recorder.index.scope_key(scope, ["message", known_by])


def message_bits(scope: Scope, key: str) -> bytes:
    """Sixteen bytes that no other message has."""
    assert scope.recorder is not None
    place = f"{scope.owners[''].id} {scope.recorder.policy.conversation} {key}"
    return blake2b(place.encode(errors="surrogatepass"), digest_size=16).digest()


def message_time(scope: Scope, key: str, today: datetime) -> datetime:
    """Not a step: a deploy may reword or drop a message, and nothing must then wait for its turn."""
    recorder = scope.recorder
    assert recorder is not None
    if first := recorder.log.times.get(key):
        return datetime.fromisoformat(first)
    recorder.new_times = recorder.new_times or {}
    recorder.new_times[key] = today.isoformat()
    return today
