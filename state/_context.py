"""The plain data that a conversation is about, such as whose it is."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from greenroom.runtime._internal import turn_local

from ._snapshot import thaw

_context: ContextVar[Mapping[str, Any]] = turn_local("greenroom.conversation_context", {})


def current_context() -> dict[str, Any]:
    """A copy of the running conversation's context. Outside its team, that is empty."""
    copy: dict[str, Any] = thaw(dict(_context.get()))
    return copy


@contextmanager
def in_context(context: Mapping[str, Any] | None) -> Iterator[None]:
    token = _context.set(context or {})
    try:
        yield
    finally:
        _context.reset(token)
