"""`Actor`: a durable actor whose state and calls are typed."""

from __future__ import annotations

import dataclasses
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from typing_extensions import TypeVar

from greenroom.runtime import (
    AgentId,
    AgentRuntime,
    AgentType,
    BaseAgent,
    MessageContext,
    MessageSerializer,
    RoutedAgent,
    SerializationError,
    pack,
)
from greenroom.runtime._internal import (
    Change,
    OtherCodeError,
    UnknownShapeError,
    agents_aside,
    from_data,
    hints_of,
    msgpack_serializers,
    to_data,
    unpack_plain,
    with_changes,
    without_classes,
)

from .._errors import StateError
from .._snapshot import Snapshotted, seal, snapshot_of
from ..steps._functions import record
from ..steps._step import Step
from ..steps._values import describe, dump_value, load_value
from ._calls import Method, MethodCall, handler, query
from ._packing import Packer
from ._queries import answer
from ._types import adapter

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import Calls, Engine

S = TypeVar("S", default=Any)

_VERSION, _HELD = "$version", "$held"  # keys of a saved state, which no field can have
_OF_A_ROUTED_AGENT = frozenset(dir(RoutedAgent))


@dataclasses.dataclass(slots=True)
class _NoState:
    pass


class Actor(RoutedAgent, Generic[S]):
    """A durable actor. Its `state` is saved with each message, and so are the agents and teams it holds.

    Others call its `@handler` and `@query` methods through `ref`.

    The fields of the state that `indexed` names are written in the same commit as the state, and
    `store.actors` finds actors by them. A search on any other field raises an error. A durable `RoutedAgent`
    can likewise index the keys of its `save_state`.

    When you add a field to `indexed` or raise the class's `version`, `register` reads the type's stored
    actors once to index them. During a rolling deploy, a worker with the old code does not keep the new field
    up to date. The index is made again within a minute after the last such worker has stopped.

    A message writes only a patch of the state, so its cost in the store follows what it changed.
    """

    durable = True

    version: ClassVar[int] = 1
    """Of its state. Raise it, and write `upgrade`, when a field is renamed or changes its meaning."""

    indexed: ClassVar[tuple[str, ...]] = ()
    """The fields of its state by which `store.actors.summaries(where=...)` finds it."""

    state: S

    _state_class: ClassVar[Any] = _NoState
    _type_name: ClassVar[str | None] = None  # under which it was last registered in this process
    _saves_users_state = True  # so what a step does to it is recorded, though `save_state` is not the user's
    _is_ref = False
    _packer: Packer | None = None
    _caller: AgentId | None = None
    _held_by_others: dict[str, Any]  # the states of agents that only other versions of the class hold

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in vars(cls).get("__orig_bases__", ()):
            is_actor = isinstance(origin := get_origin(base), type) and issubclass(origin, Actor)
            if is_actor and not isinstance(given := get_args(base)[0], TypeVar):
                cls._state_class = given

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        """Here, so that a subclass's `__init__` has a state to start from and need not call this one's."""
        actor = super().__new__(cls)
        BaseAgent.__init__(actor)
        actor.state, actor._held_by_others = cls._state_class(), {}
        return actor

    def __init__(self, description: str = "") -> None:
        super().__init__(description)

    if not TYPE_CHECKING:  # or a type checker would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if self._is_ref and not name.startswith("_"):
                raise AttributeError(f"A reference to {self.id} has no {name!r}. Read it with a @query")
            return object.__getattribute__(self, name)

    @classmethod
    def upgrade(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Given the fields that an older `version` saved, as plain data, return today's.

        If the actor holds agents or teams, `state["$held"]` has their saved states, by attribute.
        """
        raise StateError(
            f"The state is of version {version}, and {cls.__name__} {cls.version} has no upgrade"
        )

    # Registering and finding

    @classmethod
    async def register(
        cls,
        runtime: AgentRuntime,
        type: str,
        factory: Callable[[], Self | Awaitable[Self]] | None = None,
        **options: bool,
    ) -> AgentType:
        """Have an actor of this class built for each key of `type`, by `factory` or with no arguments."""
        _engine_of(runtime, cls)
        cls._check()
        if factory is None:
            try:
                inspect.signature(cls.__init__).bind(None)
            except TypeError as error:
                raise TypeError(
                    f"{cls.__name__} needs a factory, since it takes arguments: {error}"
                ) from None
        registered = await super().register(runtime, type, factory or cls, **options)
        cls._type_name = registered.type
        return registered

    @classmethod
    def _check(cls) -> None:
        state, what = cls._state_class, f"The state of {cls.__name__}"
        if not (
            isinstance(state, type) and (issubclass(state, BaseModel) or dataclasses.is_dataclass(state))
        ):
            raise TypeError(f"{what} must be a pydantic model or a dataclass, not {state!r}")
        if not (type(cls.version) is int and cls.version >= 1):
            raise TypeError(f"{cls.__name__}.version must be a whole number from 1 up, not {cls.version!r}")
        adapter(state, what)
        try:
            pack(_fields_of(state()))
        except (TypeError, ValidationError) as error:
            raise TypeError(f"{what} needs a default for every field: {error}") from None
        cls._check_indexed(_fields_of(state()))
        for name in dir(cls):
            member = inspect.getattr_static(cls, name, None)
            if isinstance(member, Method):
                if name in _OF_A_ROUTED_AGENT or name in vars(Actor) or name == "state":
                    raise TypeError(f"{cls.__name__}.{name} has a name that every actor needs for itself")
                _ = member.parameters
            elif _has_state(member):
                raise TypeError(f"All {cls.__name__} actors would share {name!r}. Make it in __init__")

    @classmethod
    def _check_indexed(cls, defaults: dict[str, Any]) -> None:
        from greenroom.runtime.durable._internal import labels_of

        if type(cls.indexed) is not tuple:
            raise TypeError(f"{cls.__name__}.indexed must be a tuple of field names, not {cls.indexed!r}")
        if unknown := [name for name in cls.indexed if name not in defaults]:
            raise TypeError(f"{cls.__name__}.indexed names {unknown[0]!r}, which is no field of its state")
        try:
            labels_of(cls.indexed, defaults.get)
        except SerializationError as error:
            raise TypeError(f"{cls.__name__}: {error}") from None

    @classmethod
    def _message_serializers(cls) -> Sequence[MessageSerializer[Any]]:
        return [*super()._message_serializers(), *msgpack_serializers(MethodCall)]

    @classmethod
    def ref(cls, runtime: AgentRuntime | BaseAgent, key: str, *, type: str | None = None) -> Self:
        """A reference to the actor with this key. In a handler, pass `self` for the runtime.

        `type` is needed where the class is registered under several names, or under none in this process.
        """
        ref = object.__new__(cls)
        if isinstance(runtime, BaseAgent):
            ref._caller, runtime = runtime.id, runtime.runtime
        engine = _engine_of(runtime, cls)
        if (type := type or cls._type_in(engine)) not in engine.actors.types:
            engine.codec.add(msgpack_serializers(MethodCall))
        ref._runtime, ref._id, ref._is_ref = runtime, AgentId(type, key), True
        return ref

    @classmethod
    def _type_in(cls, engine: Engine) -> str:
        classes = {name: kind.expected_class for name, kind in engine.actors.types.items()}
        names = [name for name, each in classes.items() if each is cls]
        names = names or [name for name, each in classes.items() if each and issubclass(each, cls)]
        if len(names) > 1:
            raise ValueError(f"{cls.__name__} is registered as {' and '.join(names)}, so ref needs type=")
        return names[0] if names else cls._type_name or cls.__name__.lower()

    @property
    def _calls(self) -> Calls:
        return _engine_of(self.runtime, type(self)).calls

    # Messages

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> Any:
        before, held = dict(vars(self)), dict(self._held()).keys()
        if type(message) is not MethodCall:
            reply = await super().on_message_impl(message, ctx)
        else:
            reply = await self._handler_for(message).function(self, **message.arguments)
        for name, value in vars(self).items():
            if value is not before.get(name, self) and name != "state" and not name.startswith("_"):
                raise ValueError(f"{self.id} has set self.{name}, which is not saved. Keep it in self.state")
        for name in sorted(held ^ dict(self._held()).keys()):
            if not name.startswith("_"):  # the next actor that is built would not have the same ones
                raise ValueError(f"{self.id} has added or removed self.{name}. Make its agents in __init__")
        return reply

    def _handler_for(self, call: MethodCall) -> handler[..., Any]:
        method = getattr(type(self), call.method, None)
        if not isinstance(method, handler) or not method.parameters.takes(call.arguments):
            given = ", ".join(call.arguments)
            raise OtherCodeError(f"{type(self).__name__} has no handler that takes {call.method}({given})")
        return method

    async def _query(self, method: query[..., Any], arguments: dict[str, Any]) -> Any:
        async def read() -> Any:
            engine = _engine_of(self.runtime, type(self))
            data = await engine.storage.state(engine.address_of(self.id))
            if kind := engine.actors.types.get(self.id.type):
                copy: Any = await kind.build(self.runtime, self.id)
            else:  # this process has no factory for it, so the copy has only its state
                copy = type(self).__new__(type(self))
                copy._runtime, copy._id = self.runtime, self.id
            try:
                if data is not None:
                    await copy._load_for(method, unpack_plain(data))
                return await answer(copy, method.name, method.function, arguments)
            finally:
                if kind:
                    await copy.close()

        step = Step.begin("lookup", f"{method.name} {self.id}", partial(describe, arguments))
        declared = method.parameters.result
        return await record(
            step, read, partial(dump_value, declared=declared), partial(load_value, declared=declared)
        )

    async def _load_for(self, method: query[..., Any], stored: dict[str, Any]) -> None:
        """A history is slow to load, and most queries read only `state`.

        An upgrade, or a class's own `load_state`, might make a part of that from the histories.
        """
        is_plain = type(self).load_state is Actor.load_state and stored.get(_VERSION, 1) == self.version
        if is_plain and method.reads_only_state:
            stored.pop(_HELD, None)
        await self.load_state(self._from_stored(stored))

    # State

    async def save_state(self) -> Mapping[str, Any]:
        """The fields of `state`, with the version and the states of what it holds."""
        return self._saved({name: await each.save_state() for name, each in self._held()})

    async def _pack_state(self, carried: dict[str, Any]) -> bytes:
        """`save_state`, packed for a commit, with no message of a history encoded twice."""
        if type(self).save_state is not Actor.save_state:
            return pack(carried | dict(await self.save_state()))
        held = {name: await snapshot_of(each) for name, each in self._held()}
        state = carried | self._saved(held)
        if not held:
            return pack(state)
        self._packer = self._packer or Packer()
        return self._packer.pack(state, _HELD)

    async def _repack_held(self, packed: bytes) -> bytes:
        """What `_pack_state` gave, with the states that its agents and teams have now."""
        if not (held := {name: await snapshot_of(each) for name, each in self._held()}):
            return packed
        stored = unpack_plain(packed)
        is_current = stored.get(_VERSION, 1) == self.version
        own = self._from_stored(stored | {_HELD: {}} if is_current else stored)  # a history is slow to decode
        self._packer = self._packer or Packer()
        return self._packer.pack({**own, _HELD: self._held_by_others | held}, _HELD)

    def _saved(self, held: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(self.state, self._state_class):
            raise TypeError(f"The state of {self.id} must be a {self._state_class.__name__}")
        saved = _fields_of(self.state)
        if self.version > 1:
            saved[_VERSION] = self.version
        if held:
            saved[_HELD] = self._held_by_others | held
        return saved

    async def load_state(self, state: Mapping[str, Any]) -> None:
        if state.get(_VERSION, 1) != self.version:
            state = self._upgraded(to_data(dict(state)))
        held, holders = dict(state.get(_HELD, {})), dict(self._held())
        self._refuse_renamed(held.keys(), holders.keys(), f', for state["{_HELD}"]')
        # In place, since a step that is read back loads the state in the middle of a handler.
        for name in _fields_of(self.state).keys() & state.keys():
            object.__setattr__(self.state, name, state[name])
        for name, each in holders.items():
            if name in held:
                await each.load_state(held.pop(name))
        self._held_by_others = held
        if self.durable and type(self).save_state is Actor.save_state and not agents_aside.get():
            for each in holders.values():  # as its last commit had left them
                if isinstance(each, Snapshotted):
                    seal(await each.snapshot())

    def _held(self) -> Iterator[tuple[str, Any]]:
        """Its attributes that can save and load, also within a list or a dict."""
        for name, value in vars(self).items():
            if name in _NOT_HELD:
                continue
            if isinstance(value, list | tuple | dict):
                members = value.items() if isinstance(value, dict) else _by_name(value)
                yield from ((f"{name}[{key}]", each) for key, each in members if _has_state(each))
            elif _has_state(value):
                yield name, value

    def _unpack_state(self, data: bytes) -> Mapping[str, Any]:
        return self._from_stored(unpack_plain(data))

    def _from_stored(self, stored: dict[str, Any]) -> Mapping[str, Any]:
        """An older state is upgraded before its classes are looked for, since they may have changed too."""
        if stored.get(_VERSION, 1) != self.version:
            return self._upgraded(stored)
        try:
            return {name: from_data(value, self._hints(name)) for name, value in stored.items()}
        except UnknownShapeError as error:
            raise OtherCodeError(f"The state of {self.id} can't be loaded whole. {error}") from error

    def _check_upgrade(
        self, changes: list[Change], version: int, data: bytes | None, has_waited: bool
    ) -> None:
        """Raise a `LookupError` with a field's name, if `upgrade` would alter what a step has set it to.

        The step ran under `version`, and may have set dollars where there now are cents. `data` is the stored
        state. If a wait of the step's own handler left that, the step has passed this test for its version.
        """
        stored = unpack_plain(data) if data and version != self.version else {}
        if (version := max(version, stored.get(_VERSION, 1) * has_waited)) == self.version:
            return
        if not data or stored.get(_VERSION, 1) != version:
            stored = to_data(_fields_of(self.state)) | {_VERSION: version}
        names = [path[0] for path, *_ in changes if path] or list(_fields_of(self.state))
        for change in changes:
            # The handler may since have removed what held it.
            with suppress(LookupError, TypeError, AttributeError):
                stored = with_changes(stored, [change])
        try:
            before, after = without_classes(stored), without_classes(to_data(self._upgraded(stored)))
        except Exception as error:
            raise LookupError(names[0]) from error
        if altered := [name for name in names if before.get(name) != after.get(name)]:
            raise LookupError(altered[0])

    def _refuse_rename(self, data: bytes) -> None:
        """For a rehearsal. A running worker can't tell this from a state that newer code has written."""
        stored = self._unpack_state(data).keys() - {_VERSION, _HELD}
        self._refuse_renamed(stored, _fields_of(self.state).keys(), "")

    def _refuse_renamed(self, stored: Set[str], known: Set[str], where: str) -> None:
        if (gone := stored - known) and (new := known - stored):
            raise StateError(
                f"It has {', '.join(sorted(gone))} and lacks {', '.join(sorted(new))}, which would start "
                f"empty. For a rename, raise {type(self).__name__}.version and write upgrade{where}."
            )

    @classmethod
    def _stored_fields(cls, data: bytes) -> Mapping[str, Any]:
        """Today's fields of a stored state, with no factory called."""
        actor = cls.__new__(cls)
        return _fields_of(actor.state) | dict(actor._unpack_state(data))

    def _hints(self, name: str) -> tuple[type, ...]:
        state = self._state_class
        if issubclass(state, BaseModel):
            return hints_of(state.model_fields[name].annotation) if name in state.model_fields else ()
        return hints_of(state.__dataclass_fields__[name].type) if name in state.__dataclass_fields__ else ()

    def _upgraded(self, stored: dict[str, Any]) -> dict[str, Any]:
        version, name = stored.get(_VERSION, 1), type(self).__name__
        if version > self.version:
            raise OtherCodeError(
                f"The state of {self.id} is of version {version}, and {name} here is {self.version}"
            )
        fields = {
            key: without_classes(value) for key, value in stored.items() if key not in (_VERSION, _HELD)
        }
        held = {_HELD: from_data(stored[_HELD])} if _HELD in stored else {}
        if not isinstance(fields := self.upgrade(old := fields | held, version), dict):
            raise StateError(f"{name}.upgrade must return a dict, not {type(fields).__name__}")
        known = _fields_of(self.state).keys()
        if dropped := sorted((old.keys() & known) - fields.keys()):
            raise StateError(
                f"{name}.upgrade must return the whole state, and has left out {', '.join(dropped)}. "
                "Change the dict that it is given and return that. To reset a field, pop it."
            )
        with StateError.at(f"{name}.upgrade"):
            given = {key: value for key, value in fields.items() if key in known}
            state = TypeAdapter(self._state_class).validate_python(given, by_alias=False, by_name=True)
        held = {_HELD: fields.pop(_HELD)} if _HELD in fields else held
        return fields | _fields_of(state) | held | {_VERSION: self.version}


_NOT_HELD = frozenset(
    {"state", "_runtime", "_id", "_description", "_registered", "_held_by_others", "_packer"}
)


def _fields_of(state: Any) -> dict[str, Any]:
    if isinstance(state, BaseModel):
        return dict(state)
    return {name: getattr(state, name) for name in state.__dataclass_fields__}


def _by_name(members: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """By position, one that a deploy puts in front would be given another's history."""
    seen = Counter[str]()
    for each in filter(_has_state, members):
        seen[name := str(getattr(each, "name", ""))] += 1
        yield (name if seen[name] == 1 else f"{name} {seen[name]}"), each


def _has_state(value: object) -> bool:
    """As an agent or a team has. A reference and a runtime have the methods too, and are not the actor's."""
    has_methods = hasattr(type(value), "save_state") and hasattr(type(value), "load_state")
    return has_methods and not (getattr(value, "_is_ref", False) or hasattr(value, "register_factory"))


def _engine_of(runtime: object, cls: type) -> Engine:
    engine: Engine | None = getattr(runtime, "_durable", None)
    if engine is None:
        raise ValueError(
            f"{cls.__name__} is an Actor, and needs a runtime with a store from open_store. "
            'A test can use LocalRuntime(store=store) with open_store(":memory:").'
        )
    return engine
