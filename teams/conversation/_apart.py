"""Keeps conversations that you open yourself from sharing a part. A host checks its factories instead."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import anyio
import msgpack

from greenroom.agents._internal import Notes, Part, SharedStateError, parts_of, title_of
from greenroom.state import History, Journal, thaw

from .._team import BaseGroupChat


@dataclass(slots=True)
class _Use:
    """The last conversation that a part was in."""

    team: ref[BaseGroupChat]
    id: str
    owner: str | None
    blank: dict[int, Any] = field(default_factory=dict)
    """By the id of each part, its state before it had been in any conversation, as `_packed` gives it."""
    left: dict[int, Any] = field(default_factory=dict)
    is_open: bool = True


_uses = Notes[_Use]()


@asynccontextmanager
async def kept_apart(team: BaseGroupChat, journal: Journal, owner: str | None) -> AsyncIterator[None]:
    """Raise `SharedStateError` if a part is in another conversation, or holds what another has left in it.

    One team may go on from one conversation to the next of the same owner, which is how a state is moved.
    """
    owner = owner or journal.head.owner
    parts = [part for part in parts_of(team) if await part._greenroom_is_private()]
    use = _Use(ref(team), journal.id, owner)
    for part in parts:
        if (last := _uses.get(part)) and not last.is_open:
            is_resumed = bool(journal.state) and last.id == journal.id  # so the load replaces all it holds
            if last.owner != owner or not (is_resumed or last.team() is team):
                await _require_cleared(part, last)
        use.blank[id(part)] = last.blank[id(part)] if last else _packed(await _state_of(part))
    # Nothing is awaited from here on, so of two that open at once the second is refused.
    for part in parts:
        if (last := _uses.get(part)) and last.is_open:
            raise SharedStateError(
                f"Another conversation, which is still open, has {title_of(part)}. "
                "Give each conversation its own."
            )
    for part in parts:
        _uses.set(part, use)
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            try:
                for part in parts:
                    use.left[id(part)] = await _state_of(part)
            finally:
                use.is_open = False


async def _require_cleared(part: Part, last: _Use) -> None:
    blank = last.blank[id(part)]
    blank = msgpack.unpackb(blank, strict_map_key=False) if type(blank) is bytes else thaw(blank)
    if thaw(await _state_of(part)) == thaw(last.left.get(id(part))) != blank:
        raise SharedStateError(
            f"What another conversation left in {title_of(part)} would reach this one. "
            "Give each conversation its own, or reset it first."
        )


def _packed(state: Any) -> Any:
    """A state with no talk in it as bytes, since each open conversation keeps many. Any other as it is."""
    try:
        return msgpack.packb(state, default=_as_empty, strict_types=True, buf_size=1024)
    except (TypeError, ValueError, OverflowError):
        return state


def _as_empty(value: object) -> list[Any]:
    if type(value) is not History or value.length:
        raise TypeError("This is no empty history")
    return []


async def _state_of(part: Part) -> Any:
    with suppress(Exception):  # the conversation reports a state that can't be saved, when it saves it
        return await part._greenroom_state()
    return None
