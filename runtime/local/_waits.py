"""Says what running handlers are waiting for."""

from __future__ import annotations

from time import monotonic
from typing import Any

from .._supervision import WAITING_ON, RunningHandler, chain_text
from ._mailbox import Envelope, Wait


def describe(envelope: Envelope[Any]) -> RunningHandler:
    # Stored mail is still encoded, and knows its type.
    name = getattr(envelope.message, "stored_type_name", None) or type(envelope.message).__name__
    waits_on = tuple(dict.fromkeys(wait.actor.id for wait in envelope.waits or ()))
    return RunningHandler(envelope.actor.id, name, max(monotonic() - envelope.started, 0), waits_on)


def note_chain(cancellation: BaseException, wait: Wait) -> None:
    """Follow the oldest waits to the handler that holds them up. Later they will have unwound."""
    chain: dict[Envelope[Any], None] = {}
    while (holder := _holder(wait)) and holder not in chain:
        chain[holder] = None
        if not holder.waits:
            break
        wait = next(iter(holder.waits))
    if chain:
        cancellation.add_note(chain_text(list(map(describe, chain))))


def chain_in(cancellation: BaseException) -> str:
    """What `note_chain` found, to follow a sentence."""
    notes = [note for note in getattr(cancellation, "__notes__", ()) if note.startswith(WAITING_ON)]
    return f". {notes[-1]}" if notes else ""


def _holder(wait: Wait) -> Envelope[Any] | None:
    """The running handler that must end before a wait can."""
    candidates = [wait] if isinstance(wait, Envelope) and wait in wait.actor.running else wait.actor.running
    return next((envelope for envelope in candidates if envelope.scope is not None), None)
