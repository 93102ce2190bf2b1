"""Values as plain data and back. A value comes back equal and of the same types, or is refused on its way in.

An object becomes a node: a mapping with the name of its class under `TAG`, and its content under `value`.
Nodes are plain data themselves, so they can be patched, and shown where the class is not loaded.

A record is rebuilt by setting its attributes, as `copy` does, since a constructor or a validator may change
what it is given. Only if its class has changed since does it go through validation, and only if an annotation
of the reader's own names that class. So stored data can't choose which validators run.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, time, timezone
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from typing import Any

from .._errors import SerializationError
from ._classes import (
    Hints,
    attributes_of,
    find_class,
    is_model,
    is_record,
    layout_of,
    name_of,
    remember,
    set_attributes,
    short_name,
)
from ._packing import LEAVES, has_plain_zone, is_plain, pack_in_order, pack_plain, unpack_plain
from ._sealed import SealedList

MAX_DEPTH = 100
TAG = "$greenroom"

_PACKED_TAG = TAG.encode()
_AS_THEY_ARE = LEAVES - {datetime, time}
_CONTAINERS = {dict, list, tuple, set, frozenset}
_MANY = 32  # members, from which it pays to ask whether a container is plain data throughout
_SEQUENCES = {name_of(kind): kind for kind in (set, frozenset, deque, bytearray)}
_DEQUE = name_of(deque)
_MAPPINGS = {name_of(kind): kind for kind in (dict, Counter, OrderedDict, defaultdict)}
_UNORDERED = {name_of(kind) for kind in (set, frozenset, dict, Counter, defaultdict)}
_FACTORIES = {
    name_of(kind): kind for kind in (int, float, bool, str, list, set, dict, Counter, deque, Decimal)
}
_PYDANTIC_SLOTS = {"extra": "__pydantic_extra__", "private": "__pydantic_private__"}
_LIBRARIES = ("pathlib", "ipaddress", "fractions", "re")  # whose classes pydantic can write and read


class UnknownShapeError(SerializationError):
    """A value is well formed, but its class is not loaded here, or is another version of it."""


class Unloaded(dict[str, Any]):
    """The content of an object that can't be rebuilt here, for whatever only shows it."""

    node: dict[str, Any]
    problem: str


def pack(value: Any) -> bytes:
    """Encode a value, or raise `SerializationError` if it would not come back as it is.

    A large value is fastest in dicts, lists and sets, which are packed in C. Have `save_state` return a large
    set itself and not a copy, so that its sorted order can be reused.
    """
    if type(value) in _AS_THEY_ARE:
        return pack_plain(value)
    try:
        if type(value) in _CONTAINERS and (packed := _pack_as_it_is(value, MAX_DEPTH)):
            return packed
        data = _written(_PackingWriter(hide_secrets=False), value, ())
    except RecursionError:
        data = to_data(value)  # which names the path that is too deep
    return pack_in_order(data)


def _pack_as_it_is(value: Any, depth: int) -> bytes | None:
    """None if it needs a `_Writer`, to make a node or to say what is wrong."""
    try:
        if not is_plain(value, depth):
            return None
        packed = pack_in_order(value)
    except SerializationError:
        return None
    # A mapping with the key `TAG` would be read as a node. The search for one byte is far the faster.
    return None if _PACKED_TAG[0] in packed and _PACKED_TAG in packed else packed


def unpack(data: bytes) -> Any:
    """Decode what `pack` made. It imports nothing, whatever the bytes say."""
    return from_data(unpack_plain(data))


def unpack_to_show(data: bytes) -> Any:
    """For a reader that may lack the writer's classes."""
    return from_data(unpack_plain(data), to_show=True)


def to_data(value: Any, hints: Hints = (), *, hide_secrets: bool = False) -> Any:
    """A copy of `value` as plain data. `hints` are the classes that its reader's annotation will name."""
    return _written(_Writer(hide_secrets), value, hints)


def _written(writer: "_Writer", value: Any, hints: Hints) -> Any:
    try:
        return writer.write(value, hints, MAX_DEPTH)
    except _Refusal as refusal:
        steps = refusal.path[::-1]
        path = "".join(steps) if len(steps) <= 12 else f"{''.join(steps[:12])}..."
        place = f"{type(value).__name__}{path}" if path else "the value"
        raise SerializationError(f"Cannot encode {place}: {refusal}") from None


def from_data(data: Any, hints: Hints = (), *, drop_fields: bool = False, to_show: bool = False) -> Any:
    """The value that `to_data` was given, or `UnknownShapeError` if its classes here can't hold it.

    With `drop_fields`, a field that a class lacks is left out. `to_show` gives `Unloaded` for such an object.
    """
    if type(data) in LEAVES:
        return data
    try:
        return _Reader(drop_fields, to_show).read(data, hints, MAX_DEPTH)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, SerializationError):
            raise
        raise SerializationError(f"Cannot decode the data: {str(error) or type(error).__name__}") from error


def without_classes(data: Any, depth: int = 3 * MAX_DEPTH) -> Any:
    """Only the content of each object: a record's fields, or an enum's value."""
    kind = type(data)
    if kind in LEAVES:
        return data
    if not depth or kind not in (dict, list, tuple, set, frozenset):
        raise SerializationError("Cannot decode the data: it is damaged")
    if kind is not dict:
        return kind([without_classes(item, depth - 1) for item in data])
    if TAG not in data:
        return {key: without_classes(item, depth - 1) for key, item in data.items()}
    content = without_classes(data.get("value"), depth - 1)
    with suppress(TypeError, ValueError):
        if data[TAG] in _UNORDERED:
            content = sorted(content, key=canonical)
        # If its keys or members are records, it stays a list.
        if data[TAG] in _MAPPINGS:
            return dict(content)
        if data[TAG] in _UNORDERED:
            return _SEQUENCES[data[TAG]](content)
        if data.get("extra"):
            return content | without_classes(data["extra"], depth - 1)
    return content


def canonical(data: Any) -> bytes:
    """The same for plain data that differs only in the order of a mapping or a set."""
    kind = type(data)
    if kind is dict:
        return pack_plain(["dict", *sorted(canonical(key) + canonical(item) for key, item in data.items())])
    if kind in (set, frozenset):
        return pack_plain(["set", *sorted(map(canonical, data))])
    return pack_plain(["list", *map(canonical, data)] if kind in (list, tuple) else data)


def identity(data: Any, *, given_only: bool = False) -> Any:
    """What `to_data` gave, less all that differs between processes, or between versions of a class.

    With `given_only`, it also lacks the fields that a pydantic model has filled in itself.
    """
    kind, within = type(data), partial(identity, given_only=given_only)
    if kind in (list, tuple):
        return list(map(within, data))
    if kind is not dict:
        return data
    if TAG not in data:
        return {key: within(item) for key, item in data.items()}
    name, content = data[TAG], data["value"]
    if "shape" in data:
        omitted = data.get("unset", ()) if given_only else ()
        fields = {key: item for key, item in content.items() if key not in omitted and key[:1] != "_"}
        content = [fields, data.get("extra")]
    content = within(content)
    return {TAG: short_name(name), "value": sorted(content, key=canonical) if name in _UNORDERED else content}


class _Refusal(Exception):
    def __init__(self, problem: str, *, is_final: bool = False) -> None:
        super().__init__(problem)
        self.path: list[str] = []  # from the inside out
        self.is_final = is_final
        """Whether there is no use in trying the serializers of a model around it."""


class _Writer:
    def __init__(self, hide_secrets: bool) -> None:
        self._hide_secrets = hide_secrets
        self._named: dict[str, type] = {}

    def write(self, value: Any, hints: Hints, depth: int) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if not depth:
            raise _Refusal(f"it is nested more than {MAX_DEPTH} deep", is_final=True)
        depth -= 1
        if kind is dict:
            if TAG not in value and _AS_THEY_ARE.issuperset(map(type, value)):
                return self._members(value, {}, hints, "[{!r}]", depth)
            pairs = self._pairs(value, hints, depth)
            with suppress(TypeError):  # a key has become a node
                if TAG not in value:
                    return dict(pairs)
            return {TAG: name_of(dict), "value": pairs}
        if kind is list or kind is SealedList:
            return self._items(value, hints, depth)
        if kind in (tuple, set, frozenset):
            items = self._items(value, hints, depth)
            with suppress(TypeError):  # a member of a set has become a node
                return kind(items)
            return {TAG: name_of(kind), "value": items}
        if kind in (datetime, time):
            return _moment(value)
        return self._object(value, kind, hints, depth)

    def _items(self, values: Any, hints: Hints, depth: int) -> list[Any]:
        items: list[Any] = []
        try:
            for value in values:
                items.append(value if type(value) in _AS_THEY_ARE else self.write(value, hints, depth))
        except _Refusal as refusal:
            refusal.path.append(f"[{len(items)}]")
            raise
        return items

    def _members(
        self, values: Any, own_hints: Mapping[Any, Hints], hints: Hints, step: str, depth: int
    ) -> dict[Any, Any]:
        members: dict[Any, Any] = values.copy()
        for key, value in values.items():
            if type(value) not in _AS_THEY_ARE:
                try:
                    members[key] = self.write(value, own_hints.get(key, hints), depth)
                except _Refusal as refusal:
                    refusal.path.append(step.format(key))
                    raise
        return members

    def _pairs(self, mapping: Any, hints: Hints, depth: int) -> list[Any]:
        keys = self._items(mapping, hints, depth)
        values = self._members(dict(mapping), {}, hints, "[{!r}]", depth).values()
        return list(map(list, zip(keys, values, strict=True)))

    def _object(self, value: Any, kind: type, hints: Hints, depth: int) -> Any:
        if isinstance(value, Enum):
            return self._node(kind, hints) | {"value": self.write(value.value, (), depth)}
        if is_record(kind):
            try:
                return self._record(value, kind, hints, depth)
            except _Refusal as refusal:
                if refusal.is_final or kind not in hints or not (dump := _through_pydantic(value)):
                    raise
                return self._node(kind, hints) | dump
        if kind is Unloaded:
            return value.node
        name = name_of(kind)
        if kind in _MAPPINGS.values():
            node = {TAG: name, "value": self._pairs(value, hints, depth)}
            return node | _factory(value.default_factory) if kind is defaultdict else node
        if kind is deque:
            return {TAG: name, "value": self._items(value, hints, depth), "maxlen": value.maxlen}
        if kind is bytearray:
            return {TAG: name, "value": bytes(value)}
        if hasattr(value, "get_secret_value"):
            if self._hide_secrets:
                return {TAG: name, "value": str(value)}
            advice = "Pass its name, and look it up inside a step"
            raise _Refusal(f"a {kind.__name__} is a secret, which is never stored. {advice}.", is_final=True)
        if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            return self.write(value.item(), hints, depth)
        if _is_known_to_pydantic(kind) and (dump := _through_pydantic(value)):
            return self._node(kind, ()) | dump
        raise _Refusal(f"its type, {kind.__name__}, is not plain data, an enum, a dataclass or a model.")

    def _record(self, value: Any, kind: type, hints: Hints, depth: int) -> dict[str, Any]:
        layout, node = layout_of(kind), self._node(kind, hints)
        fields = layout.fields
        if isinstance(value, tuple):
            attributes = dict(zip(fields, value, strict=True))
        elif not layout.is_dataclass:
            attributes = vars(value)
            for key, slot in _PYDANTIC_SLOTS.items():
                if (members := getattr(value, slot, None)) is not None:
                    node[key] = self.write(members, (), depth)
            if unset := [name for name in fields if name not in value.model_fields_set]:
                node["unset"] = unset
        else:
            attributes = attributes_of(value, layout.slots)
            attributes.pop("__orig_class__", None)  # which `Box[int](...)` sets
        if layout.caches:
            attributes = {name: item for name, item in attributes.items() if name not in layout.caches}
        if defaults := [name for name, each in layout.optional if each.is_default(attributes.get(name, ...))]:
            node["defaults"] = defaults
        node["shape"] = layout.shape
        node["value"] = self._members(attributes, layout.hints if kind in hints else {}, (), ".{}", depth)
        return node

    def _node(self, kind: type, hints: Hints) -> dict[str, Any]:
        name = remember(kind)
        if self._named.setdefault(name, kind) is not kind:
            raise _Refusal(f"two classes in it have the name {name}.", is_final=True)
        # Where the annotation leaves no choice, a reader may go by its own, as after a class was renamed.
        return {TAG: name, "declared": True} if hints == (kind,) else {TAG: name}


class _PackingWriter(_Writer):
    """For data that is packed at once, and so may share the large plain parts of the value."""

    def write(self, value: Any, hints: Hints, depth: int) -> Any:
        kind = type(value)
        if kind in _CONTAINERS and len(value) >= _MANY and _pack_as_it_is(value, depth):
            return value
        data = _Writer.write(self, value, hints, depth)
        if type(data) is dict and (kind is set or kind is frozenset):
            data["value"].sort(key=pack_in_order)
        return data


class _Reader:
    _missing = frozenset[str]()  # so that all classes are searched once for each name

    def __init__(self, drop_fields: bool, to_show: bool) -> None:
        self._drop_fields, self._to_show = drop_fields, to_show

    def read(self, data: Any, hints: Hints, depth: int) -> Any:
        kind = type(data)
        if kind in LEAVES:
            return data
        if not depth:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        depth -= 1
        if kind is dict and TAG in data:
            try:
                return self._object(data, hints, depth)
            except UnknownShapeError as error:
                if not self._to_show:
                    raise
                return _unloaded(data, str(error))
        if kind is dict:
            return {k: v if type(v) in LEAVES else self.read(v, hints, depth) for k, v in data.items()}
        if kind not in (list, tuple, set, frozenset):
            raise ValueError("it is damaged")
        items = [item if type(item) in LEAVES else self.read(item, hints, depth) for item in data]
        return items if kind is list else kind(items)

    def _object(self, node: dict[str, Any], hints: Hints, depth: int) -> Any:
        name, content = node[TAG], node["value"]
        if name in _MAPPINGS:
            mapping: Any = _MAPPINGS[name]()
            if "factory" in node:
                mapping.default_factory = _FACTORIES[node["factory"]]
            for key, item in content:
                mapping[self._key(key, hints, depth)] = self.read(item, hints, depth)
            return mapping
        if name == _DEQUE:
            return deque((self.read(item, hints, depth) for item in content), node["maxlen"])
        if name in _SEQUENCES:
            return _SEQUENCES[name](self._key(item, hints, depth) for item in content)
        cls = self._class(node, hints)
        if issubclass(cls, Enum):
            return validated(cls, cls, self.read(content, (), depth))
        if "shape" in node:
            return self._record(node, cls, hints, depth)
        if cls not in hints and not _is_known_to_pydantic(cls):
            raise UnknownShapeError(f"A {cls.__name__} can be read only where an annotation names it")
        return validated(cls, adapter_for(cls).validate_json, content)

    def _key(self, data: Any, hints: Hints, depth: int) -> Any:
        key = self.read(data, hints, depth)
        if type(key) is Unloaded:
            raise UnknownShapeError(key.problem)
        return key

    def _class(self, node: dict[str, Any], hints: Hints) -> Any:
        name = node[TAG]
        if "declared" in node and len(hints) == 1:
            return hints[0]
        if exact := [cls for cls in hints if name_of(cls) == name]:
            return exact[0]
        namesakes = [cls for cls in hints if cls.__name__ == short_name(name)]
        cls = None if name in self._missing else find_class(name, _can_be_stored)
        # The annotation's class stands for a namesake, such as its own version in the sender's module.
        if len(namesakes) == 1 and not (cls and issubclass(cls, hints)):
            return namesakes[0]
        if cls is None:
            self._missing |= {name}
            raise UnknownShapeError(f"The class {name} is not loaded here")
        return cls

    def _record(self, node: dict[str, Any], cls: Any, hints: Hints, depth: int) -> Any:
        layout, values = layout_of(cls), node["value"].copy()
        # A class that was found by its stored name lends no trust to those that its own fields name.
        trusted = layout.hints if cls in hints else {}
        for name, item in values.items():
            if type(item) not in LEAVES:
                values[name] = self.read(item, trusted.get(name, ()), depth)
        if layout.is_dataclass and node["shape"] == layout.shape:
            set_attributes(record := object.__new__(cls), values, layout.slots)
            return record
        given = values.keys() - node.get("unset", ())
        members = {slot: self.read(node.get(key), (), depth) for key, slot in _PYDANTIC_SLOTS.items()}
        if node["shape"] != layout.shape:
            values = self._known_fields(node, cls, values)
            if cls in hints:
                return _validated_record(cls, values | (members["__pydantic_extra__"] or {}))
            for name, field in layout.fields.items():
                if name not in values:
                    if field.is_required:
                        raise UnknownShapeError(f"A stored {cls.__name__} lacks the field {name!r}")
                    values[name] = field.factory() if field.factory else field.default
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [values[name] for name in layout.fields])
        if is_model(cls):
            given = (given & values.keys()) | set(members["__pydantic_extra__"] or ())
            values |= {**members, "__pydantic_fields_set__": given}
            if cls.__pydantic_root_model__:
                values = {name: item for name, item in values.items() if item is not None or name == "root"}
        set_attributes(record := object.__new__(cls), values, layout.slots)
        return record

    def _known_fields(self, node: dict[str, Any], cls: Any, values: dict[str, Any]) -> dict[str, Any]:
        """Less those that the class lacks today, each of which must have been left at its default."""
        fields = layout_of(cls).fields
        if is_model(cls) and cls.model_config.get("extra") == "allow":
            return values
        for name in values.keys() - fields.keys() - set(node.get("defaults", ())):
            if not (self._drop_fields or name.startswith("_")):
                raise UnknownShapeError(f"The type {cls.__name__} has no field {name!r} where it arrived")
        return {name: value for name, value in values.items() if name in fields}


def _validated_record(cls: Any, values: dict[str, Any]) -> Any:
    def validate(values: dict[str, Any]) -> Any:
        given = values["root"] if getattr(cls, "__pydantic_root_model__", False) else values
        return adapter_for(cls).validate_python(given, strict=False, by_alias=False, by_name=True)

    record = validated(cls, validate, values)
    derived = [each.name for each in getattr(cls, "__dataclass_fields__", {}).values() if not each.init]
    set_attributes(record, {name: values[name] for name in derived if name in values}, layout_of(cls).slots)
    return record


def validated(cls: type, validate: Callable[[Any], Any], content: Any) -> Any:
    try:
        return validate(content)
    except Exception as error:
        raise UnknownShapeError(f"Cannot decode a {cls.__name__}: {error}") from error


def _unloaded(node: dict[str, Any], problem: str) -> Unloaded:
    content = without_classes(node)
    is_fields = type(content) is dict and all(type(key) is str for key in content)
    unloaded = Unloaded(content if is_fields else {"value": content})
    unloaded.node, unloaded.problem = node, problem
    return unloaded


def _moment(value: Any) -> Any:
    if has_plain_zone(value):
        return value
    zone = value.tzinfo
    if (offset := zone.utcoffset(None)) is not None:  # a fixed offset, such as pydantic parses
        return value.replace(tzinfo=timezone(offset))
    raise _Refusal(f"its time zone is a {type(zone).__qualname__}. Use a ZoneInfo.", is_final=True)


def _factory(factory: Any) -> dict[str, str]:
    if factory is not None and factory not in _FACTORIES.values():
        names = ", ".join(kind.__name__ for kind in _FACTORIES.values())
        raise _Refusal(f"the factory of a defaultdict must be one of {names}.", is_final=True)
    return {} if factory is None else {"factory": name_of(factory)}


def _is_known_to_pydantic(cls: type) -> bool:
    """Such as a path, a URL or an image. `pydantic.types` has classes whose validation imports modules."""
    if cls is complex or cls.__module__.partition(".")[0] in _LIBRARIES:
        return True
    has_schema = hasattr(cls, "__get_pydantic_core_schema__")
    return has_schema and not is_record(cls) and cls.__module__ != "pydantic.types"


def _can_be_stored(cls: type) -> bool:
    return issubclass(cls, Enum) or is_record(cls) or _is_known_to_pydantic(cls)


@lru_cache(maxsize=4096)
def adapter_for(cls: Any) -> Any:
    from pathlib import PurePath

    from pydantic import TypeAdapter

    if issubclass(cls, PurePath) and not cls.__name__.startswith("Pure"):
        cls = cls.__mro__[1]  # pydantic knows `Path`, which makes this system's kind of path
    return TypeAdapter(cls)


def _through_pydantic(value: Any) -> dict[str, Any] | None:
    """As the JSON that its class's own serializers write, if that gives it back."""
    with suppress(Exception):
        adapter = adapter_for(value.__class__)
        text = adapter.dump_json(value, round_trip=True, by_alias=True, warnings="error").decode()
        copy = adapter.validate_json(text)
        if type(copy) is type(value) and copy == value:
            return {"value": text}
    return None
