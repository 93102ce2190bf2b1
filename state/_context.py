"""The plain data that a task is about, such as whose it is, and whether strangers may read the talk."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from greenroom.runtime._internal import turn_local

from ._snapshot import thaw

REMOTE_AGENT = "agent."
"""With a `RemoteAgent`'s name after it, the type of the actors that take its turns."""


class Setting(NamedTuple):
    """What a turn runs in. The journal records it, so that a resume and a replay run in the same."""

    context: Mapping[str, Any] = {}
    is_hosted: bool = False
    """Whether a host has run the conversation, and so may serve its transcript to the public."""


_setting: ContextVar[Setting] = turn_local("greenroom.conversation_setting", Setting())


def current_context() -> dict[str, Any]:
    """A copy of the running task's context. Outside a conversation's team, that is empty."""
    copy: dict[str, Any] = thaw(dict(_setting.get().context))
    return copy


def is_hosted() -> bool:
    return _setting.get().is_hosted


@contextmanager
def in_context(context: Mapping[str, Any] | None, is_hosted: bool = False) -> Iterator[None]:
    token = _setting.set(Setting(context or {}, is_hosted))
    try:
        yield
    finally:
        _setting.reset(token)
