"""Which parts of a team belong to one conversation, and which may serve many.

A model client, a memory or a connection can be shared. Whatever holds talk can't: a model context that
two conversations share puts one person's words in the other's prompt, and in the other's saved state.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar
from weakref import ref

from greenroom.runtime._internal import LEAVES, cancel_scope
from greenroom.state import ConversationError

T = TypeVar("T")

logger = logging.getLogger("greenroom.agents")

_COLLECTIONS = (list, tuple, dict)
_HOLD_NO_PART = LEAVES | {FunctionType, type}


class SharedStateError(ConversationError):
    """Something that holds one conversation's state was about to serve another."""


class Part:
    """Something that a team or an agent is built from."""

    async def _greenroom_is_private(self) -> bool:
        """Whether it can serve only one conversation."""
        return True

    async def _greenroom_state(self) -> Mapping[str, Any]:
        """What it holds now, as far as it can tell."""
        return {}

    async def _greenroom_release(self) -> None:
        """Close what closing its agent leaves open. Only a part that a factory has made is asked to."""


_new_resources: ContextVar[set[int] | None] = ContextVar("greenroom.new_resources", default=None)


class Resource(Part):
    """A part with a `start` and a `stop`. Whoever makes it stops it."""

    if TYPE_CHECKING:

        async def start(self) -> None: ...

        async def stop(self) -> None: ...

    else:

        def __new__(cls, *args, **kwargs):
            self = super().__new__(cls)
            if (new := _new_resources.get()) is not None:
                new.add(id(self))
            return self

    async def _greenroom_is_private(self) -> bool:
        return bool((await self._greenroom_state()).keys() - {"type", "version"})


class _Note(ref[Part]):
    """One object for all of a note, since each open conversation has many."""

    __slots__ = ("key", "value")

    key: int
    value: Any


class Notes(Generic[T]):
    """A note on each of some parts, which keeps none of them alive. A user's class may be unhashable."""

    def __init__(self) -> None:
        self._notes: dict[int, _Note] = {}
        self._forget: Callable[[Any], object] = lambda note: self._notes.pop(note.key, None)

    def get(self, part: Part) -> T | None:
        found = self._notes.get(id(part))
        return found.value if found else None

    def set(self, part: Part, value: T) -> None:
        note = self._notes[id(part)] = self._notes.get(id(part)) or _Note(part, self._forget)
        note.key, note.value = id(part), value


def parts_of(root: object) -> list[Part]:
    """`root` and all within it, outermost first.

    It follows attributes, so that it also finds the assistant that an agent of the user's own class holds.
    """
    parts = [root] if isinstance(root, Part) else []
    seen = {id(root)}
    members: Iterable[object]
    for part in parts:
        for name, value in vars(part).items():
            if type(value) in _HOLD_NO_PART or name == "_messages":  # a history is long
                continue
            if isinstance(value, _COLLECTIONS) and not isinstance(value, Part):
                members = value.values() if isinstance(value, dict) else value
            else:
                members = (value,)
            for each in members:
                if type(each) not in _HOLD_NO_PART and isinstance(each, Part) and id(each) not in seen:
                    seen.add(id(each))
                    parts.append(each)
    return parts


def title_of(part: Part) -> str:
    name = getattr(part, "name", None)
    return f"the {type(part).__name__}{f' {name!r}' if isinstance(name, str) else ''}"


# What factories have given so far. A part is "owned" until it is given a second time.
_given = Notes[Literal["owned", "stopped", "shared"]]()


async def make(factory: Callable[[], T | Awaitable[T]]) -> tuple[T, Callable[[], Awaitable[None]]]:
    """What a factory gives, and the function that ends what it has started. Call that after `close`.

    Raises `SharedStateError` if a factory has given one of its private parts before.
    """
    token = _new_resources.set(new := set[int]())
    try:
        made = factory()
        product: T = await made if isawaitable(made) else made
    finally:
        _new_resources.reset(token)

    parts, old, own = parts_of(product), [], []
    outside = {id(part) for part in parts if isinstance(part, Resource)} - new
    for part in parts:
        if _given.get(part):
            old.append(part)
        # A workbench around one from outside would stop that one too.
        elif outside and isinstance(part, Resource) and not outside.isdisjoint(map(id, parts_of(part))):
            _given.set(part, "shared")
        else:
            _given.set(part, "owned")
            own.append(part)
    try:
        for part in old:
            await _share(part)
    except BaseException:
        await _release([part for part in own if isinstance(part, Resource)])
        raise
    return product, partial(_release, own)


async def _share(part: Part) -> None:
    if await part._greenroom_is_private():
        raise SharedStateError(
            f"A factory gave {title_of(part)} for the second time. It holds the state of a conversation, "
            "which would reach every other conversation. Make it inside the factory."
        )
    was_stopped = _given.get(part) == "stopped"
    _given.set(part, "shared")
    if was_stopped and isinstance(part, Resource):  # the factory made it once, and has kept it
        await part.start()


async def _release(parts: list[Part]) -> None:
    with cancel_scope(shield=True):
        for part in parts:
            if _given.get(part) == "owned":
                _given.set(part, "stopped")
                try:
                    await (part.stop() if isinstance(part, Resource) else part._greenroom_release())
                except Exception:
                    logger.exception("Could not stop %s", title_of(part))  # the others must still stop
