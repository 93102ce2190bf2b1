"""Changes to an actor's state, taken while it is running and made again in place.

A step that is read back runs none of its code, so what it did to its actor is made again from its record. A
call that came back and failed is undone the same way. Both happen in the middle of a handler, which may hold
`self.cart` in a local variable. So the lists, mappings and records that `save_state` hands out are edited,
and not replaced.
"""

import hashlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Self

import anyio

from .serialization._classes import attributes_of, is_record, layout_of, set_attributes
from .serialization._packing import pack_plain
from .serialization._values import from_data, to_data

agents_aside: ContextVar[bool] = ContextVar("greenroom.agents_aside", default=False)
"""While set, a built-in agent or team saves and loads nothing. One that an actor holds may be running."""

Change = list[Any]
"""`[path]` removes, `[path, value]` sets, and `[path, start, items]` replaces a list from `start` on.

None is relative to what is there, so it does no harm if the handler's own code has made it already.
"""

_APPENDED = "+"  # in place of a digest: all that was there has stayed


class StateEdit:
    """What happens to an actor's own state from now on."""

    def __init__(self, owner: Any, before: Any) -> None:
        self._owner, self._before = owner, before

    @staticmethod
    def applies_to(owner: Any) -> bool:
        """Whether its user has given it state to keep."""
        is_typed = getattr(owner, "_saves_users_state", False)
        return is_typed or not type(owner).save_state.__module__.startswith("greenroom.")

    @classmethod
    async def begin(cls, owner: Any) -> Self:
        with _own_state_only():
            return cls(owner, await _state_of(owner))

    async def changes(self) -> list[Change]:
        with _own_state_only():
            return list(_compare(self._before, await _state_of(self._owner), []))

    def replaced(self, changes: list[Change]) -> list[str]:
        """For each change, a digest of what was in its place."""
        return [
            _APPENDED if _appends(self._before, change) else _digest_at(self._before, change[0])
            for change in changes
        ]

    @staticmethod
    async def rebase(owner: Any, changes: list[Change], replaced: list[str]) -> list[Change]:
        """The changes for a state that is not the one they were made to.

        A record says that a number became 10, and not whether it was set or added to. So only an append can
        be made on top of another value. For any other, this raises a `LookupError` with the field's name.
        """
        with _own_state_only():
            state, rebased = await _state_of(owner), []
        for (path, *change), digest in zip(changes, replaced, strict=True):
            match _at(state, path):
                case [list() as items] if digest == _APPENDED:
                    change = [len(items), change[1]]
                case _ if digest != _digest_at(state, path):
                    raise LookupError(path[0] if path else "state")
            rebased.append([path, *change])
        return rebased

    @staticmethod
    async def redo(owner: Any, changes: list[Change]) -> None:
        with _own_state_only():
            await _load_in_place(owner, with_changes(await _state_of(owner), changes))


def with_changes(state: Any, changes: list[Change]) -> Any:
    """It edits `state`, which is plain data."""
    holder = [state]
    for path, *change in changes:
        _apply(holder, [0, *path], change)
    return holder[0]


@asynccontextmanager
async def undone_on_failure(owner: Any) -> AsyncIterator[None]:
    """If the block raises, the actor goes back to the state that it has now."""
    before = await _state_of(owner)
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException:
        with anyio.CancelScope(shield=True):
            with _own_state_only():
                await _load_in_place(owner, before)
            if await _state_of(owner) != before:  # the block has run an agent that the actor holds
                await _load_in_place(owner, before)
        raise


@contextmanager
def _own_state_only() -> Iterator[None]:
    token = agents_aside.set(True)
    try:
        yield
    finally:
        agents_aside.reset(token)


async def _state_of(owner: Any) -> Any:
    return to_data(dict(await owner.save_state()))


async def _load_in_place(owner: Any, data: Any) -> None:
    await owner.load_state(_merged(dict(await owner.save_state()), from_data(data)))


def _is_same(old: Any, new: Any) -> bool:
    """Equality would take 1 for 1.0, and one order of keys for another."""
    return pack_plain(old) == pack_plain(new)


def _compare(old: Any, new: Any, path: list[Any]) -> Iterator[Change]:
    if _is_same(old, new):
        return
    if type(old) is dict and type(new) is dict and list(new) == [key for key in old | new if key in new]:
        yield from ([[*path, key]] for key in old.keys() - new.keys())
        for key, value in new.items():
            yield from _compare(old[key], value, [*path, key]) if key in old else [[[*path, key], value]]
    elif type(old) is list and type(new) is list:
        pairs = enumerate(zip(old, new, strict=False))
        start = next((at for at, pair in pairs if not _is_same(*pair)), min(len(old), len(new)))
        yield [path, start, new[start:]]
    else:
        yield [path, new]


def _at(state: Any, path: list[Any]) -> list[Any] | None:
    """The value in a list, which is empty if it is not set. None if its mapping is gone too."""
    found = [state]
    for key in path:
        if not (found and type(found[0]) is dict):
            return None
        found = [found[0][key]] if key in found[0] else []
    return found


def _digest_at(state: Any, path: list[Any]) -> str:
    return hashlib.blake2b(pack_plain(_at(state, path)), digest_size=8).hexdigest()


def _appends(state: Any, change: Change) -> bool:
    return len(change) == 3 and change[1] == len((_at(state, change[0]) or [()])[0])


def _apply(holder: Any, path: list[Any], change: list[Any]) -> None:
    for key in path[:-1]:
        holder = holder[key]
    match change:
        case []:
            holder.pop(path[-1], None)
        case [value]:
            holder[path[-1]] = value
        case [start, items]:
            holder[path[-1]][start:] = items


def _merged(live: Any, new: Any) -> Any:
    """`new`, made of the objects of `live` wherever those can be edited to equal it."""
    kind = type(new)
    if type(live) is not kind:
        return new
    if kind is list:
        live[:] = [*map(_merged, live, new), *new[len(live) :]]
    elif isinstance(new, dict | set):
        merged = _merged_members(live, new) if isinstance(new, dict) else new
        live.clear()
        live.update(merged)
    elif is_record(kind) and kind.__hash__ is None:  # so it is not frozen
        slots = layout_of(kind).slots
        set_attributes(live, _merged_members(attributes_of(live, slots), attributes_of(new, slots)), slots)
    else:
        return new
    return live


def _merged_members(live: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: _merged(live[key], value) if key in live else value for key, value in new.items()}
