"""The crash of a user's crash test: an actor loses a commit, its lease, and all that it has in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._support._future import Future
from ..serialization._values import unpack_to_show
from ._engine import Engine
from ._history import RECEIPT
from ._letters import CONVERSATION, id_at
from ._pauses import MARKER
from ._storage import Acquired, Commit, Lease, Look


def crash_at(runtime: Any, number: int | None, on_commit: Callable[[str], None]) -> None:
    """Have the commit of this number, counted from 1 over all actors, be lost."""
    engine: Engine = runtime._durable
    acquire, count, names = engine.worker.acquire, 0, dict[str, str]()

    def commit(lease: Lease, store: Callable[[Commit], Future[None]], commit: Commit) -> Future[None]:
        nonlocal count
        if not lease.fault and (commit.records or commit.mail or commit.state):
            count += 1
            on_commit(f"{id_at(lease.address)}: {_in_words(commit, names)}")
            if count == number:
                lease.lose()
        return store(commit)

    def intercept(acquiring: Future[Acquired]) -> None:
        engine.kept.clear()  # a process that has died keeps no result
        if acquiring.error is None and (lease := acquiring.result.lease):
            lease.commit = partial(commit, lease, lease.commit)  # type: ignore[method-assign]

    def acquire_and_intercept(address: str, look: Look, again: Lease | None = None) -> Future[Acquired]:
        acquiring = acquire(address, look, again)
        if not address.startswith(CONVERSATION):
            acquiring.then(partial(intercept, acquiring))
        return acquiring

    engine.stores_requests = True  # the scenario stands for a client, which outlives the crash
    engine.worker.acquire = acquire_and_intercept  # type: ignore[method-assign]


def _in_words(commit: Commit, names: dict[str, str]) -> str:
    """`names` has that of each step so far, since only its first record gives it."""
    last = None
    parts = [(letter, *part) for letter, (own, _) in commit.records.items() for part in own.items()]
    for letter, part, data in parts:
        if part.startswith("step/") and "key" in (record := unpack_to_show(data)):
            name = names.setdefault(letter + record["key"], record.get("name", ""))
            last = f"the {'result' if record['kind'] == 'step' else record['kind']} of {name!r}"
    if any(part == RECEIPT for _, part, _ in parts):
        return "the end of a message"
    if any(change.name == MARKER for change in commit.mail.values()):
        return "the start or the end of a wait"
    return last or "news or mail"
