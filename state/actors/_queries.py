"""Answering a query, from a copy of the actor that may change nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import ConversationError
from ..steps._index import StepIndex
from ..steps._log import Call, Record, StepLog
from ..steps._recorder import Policy
from ..steps._scope import Scope

if TYPE_CHECKING:
    from ._actor import Actor
    from ._calls import Method


class Withheld(BaseException):
    """A query has asked for an attribute that `withholding` has taken away."""


@contextmanager
def withholding(actor: Actor[Any], names: frozenset[str]) -> Iterator[None]:
    """The block ends as soon as its code asks for one of these attributes."""
    taken, actor._withheld = {name: vars(actor).pop(name) for name in names}, names
    try:
        yield
    except* Withheld:
        pass
    finally:
        del actor._withheld
        vars(actor).update(taken)


async def answer(actor: Actor[Any], method: Method, arguments: dict[str, Any]) -> Any:
    title, before = f"{actor.id}.{method.name}", await actor._pack_state({})
    with Scope(_ReadOnly(title).recorder):
        result = await method.function(actor, **arguments)
    if await actor._pack_state({}) != before:
        raise ConversationError(f"{title} is a query, and may not change the state")
    return result


class _ReadOnly(Policy):
    def __init__(self, title: str) -> None:
        super().__init__(title, StepIndex(StepLog()))

    def write(self, record: Record, call: Call | None) -> None:
        """A query leaves no record."""

    def on_start(self, call: Call) -> NoReturn:
        raise ConversationError(f"{self.conversation} is a query, and may not make {call.title}")

    def on_unanswered(self, call: Call, kind: str, prompt: str) -> NoReturn:
        raise ConversationError(f"{self.conversation} is a query, and may not wait: {prompt}")
