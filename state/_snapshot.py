"""Snapshots: state frozen at a moment, at a cost that does not grow with the history.

A snapshot is a tree of plain data whose long lists are `History` views. Nothing edits one.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar, Protocol, TypeVar

from greenroom.runtime._internal import HOW_TO_EDIT, SealedList, agents_aside, implementer

Snapshot = Mapping[str, Any]
Load = TypeVar("Load", bound=Callable[..., Awaitable[None]])

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


class History:
    """What a list of messages holds now. Its owner may append to the list, but not edit it."""

    __slots__ = ("items", "length")

    def __init__(self, items: Sequence[Any]) -> None:
        self.items, self.length = items, len(items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.since())

    def since(self, start: int = 0) -> Sequence[Any]:
        return self.items[start : self.length]


class Sealable:
    """A member of a `History`, or a part of one. A store writes each only once, and then seals it.

    A subclass declares the slot `_is_sealed`, which is no part of a dump, a copy or a comparison.
    """

    __slots__ = ()

    def _seal(self) -> None:
        object.__setattr__(self, "_is_sealed", True)
        if type(parts := vars(self).get("content")) is list:
            vars(self)["content"] = SealedList(parts)
            seal(History(parts))

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_is_sealed", False):
            raise AttributeError(
                f"This {type(self).__name__} is stored, and the store would miss a change to its {name}. "
                + HOW_TO_EDIT
            )
        super().__setattr__(name, value)


def seal(snapshot: Any) -> None:
    """Refuse from now on any edit of the messages in a snapshot, or in a part of one."""
    if type(snapshot) is History:
        for item in snapshot.since():
            if isinstance(item, Sealable) and not getattr(item, "_is_sealed", False):
                item._seal()
    elif type(snapshot) is dict:
        for value in snapshot.values():
            seal(value)


def dump_item(item: Any) -> Any:
    """One member of a `History`, which is a message or a dump of one, as plain data."""
    return thaw(item) if type(item) is dict else item.dump()


def thaw(snapshot: Any) -> Any:
    """A copy of `snapshot` as plain data, which the caller may edit."""
    kind = type(snapshot)
    if kind in _SCALARS:
        return snapshot
    if kind is dict:
        plain = snapshot.copy()
        for key, value in snapshot.items():
            if type(value) not in _SCALARS:
                plain[key] = thaw(value)
        return plain
    if kind is list:
        return list(map(thaw, snapshot))
    if kind is History:
        return [dump_item(item) for item in snapshot.since()]
    return copy.deepcopy(snapshot)


class Snapshotted(ABC):
    """Something that derives `save_state` from a cheap `snapshot`."""

    _greenroom_snapshotter: ClassVar[type["Snapshotted"]]

    _greenroom_is_agent: ClassVar[bool] = False

    def __init_subclass__(cls, *, is_agent: bool = False, **kwargs: Any) -> None:
        """An agent or a team is no part of a step's change to the actor that holds it."""
        super().__init_subclass__(**kwargs)
        cls._greenroom_snapshotter = implementer(cls, "snapshot")
        if is_agent:
            cls._greenroom_is_agent = True
            cls.load_state = _unless_aside(vars(cls)["load_state"])  # type: ignore[attr-defined]

    @abstractmethod
    async def snapshot(self) -> Snapshot: ...

    async def save_state(self) -> Mapping[str, Any]:
        """The state as plain JSON data."""
        if self._greenroom_is_agent and agents_aside.get():
            return {}
        state: dict[str, Any] = thaw(await self._greenroom_snapshotter.snapshot(self))
        return state


def _unless_aside(load_state: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    @wraps(load_state)
    async def load(*args: Any, **options: Any) -> None:
        if not agents_aside.get():
            await load_state(*args, **options)

    return load


class Stateful(Protocol):
    async def save_state(self) -> Mapping[str, Any]: ...


async def snapshot_of(owner: Stateful) -> Snapshot:
    """The owner's snapshot or, if its class writes `save_state` itself, a copy of what that returns."""
    if isinstance(owner, Snapshotted):
        # Whichever of the two methods was defined last knows the whole state.
        for base in type(owner).__mro__:
            if base is owner._greenroom_snapshotter:
                return await owner._greenroom_snapshotter.snapshot(owner)
            if "save_state" in vars(base):
                break
    copied: Snapshot = thaw(await owner.save_state())
    return copied


def takes_snapshots(load_state: Load) -> Load:
    """Mark a `load_state` that edits nothing of what it is given, and can read a `History`."""
    vars(load_state)["takes_snapshots"] = True
    return load_state


async def load_snapshot(owner: Any, snapshot: Snapshot) -> None:
    """Load with no copy of each message. A `load_state` that its user has written gets plain data."""
    load = owner.load_state
    await load(snapshot if getattr(load, "takes_snapshots", False) is True else thaw(snapshot))
