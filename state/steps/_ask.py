"""Waiting for a person."""

from dataclasses import dataclass
from typing import Literal

AskKind = Literal["input", "approval", "outcome"]


class Suspended(BaseException):
    """Unwinds a turn that must wait for a person. Clean up if you must, but let it pass."""


@dataclass(frozen=True, slots=True)
class Ask:
    """A question that a conversation waits on.

    `input` takes text. `approval` takes True or False. `outcome` is about a call whose result is not
    known: it takes that result as text, True if the call took effect, or False to run it again.
    """

    id: str
    kind: AskKind
    prompt: str
    actor: str
