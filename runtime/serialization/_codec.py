"""Typed messages as bytes, under registered type names. Decoding never imports or unpickles."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, runtime_checkable

from .._errors import SerializationError
from ._packing import pack, unpack

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")

JSON_DATA_CONTENT_TYPE = "application/json"
MSGPACK_DATA_CONTENT_TYPE = "application/msgpack"

_PLAIN, _TYPED = b"p", b"t"  # the first byte of an encoded value


@runtime_checkable
class MessageSerializer(Protocol[T]):
    """Turns the messages whose class is called `type_name` into bytes and back."""

    @property
    def data_content_type(self) -> str: ...

    @property
    def type_name(self) -> str: ...

    def deserialize(self, payload: bytes) -> T: ...

    def serialize(self, message: T) -> bytes: ...


@dataclass
class UnknownPayload:
    """A message of a type that is not registered here. It encodes to the bytes it came from."""

    type_name: str
    data_content_type: str
    payload: bytes


class UnknownShapeError(SerializationError):
    """A message is well formed, but its type is not registered here, or is another version of it."""


class _ModelSerializer(Generic[T]):
    """For a dataclass or a pydantic model. Its schema is built on first use, which may be never."""

    def __init__(self, cls: type[T], data_content_type: str) -> None:
        self.cls = cls
        self.type_name = cls.__name__
        self.data_content_type = data_content_type

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        from pydantic import TypeAdapter

        return TypeAdapter(self.cls)

    def serialize(self, message: T) -> bytes:
        from pydantic_core import to_jsonable_python

        with self._naming_errors("encode"):
            if self.data_content_type == JSON_DATA_CONTENT_TYPE:
                return self._adapter.dump_json(message, by_alias=False, round_trip=True)
            fields = self._adapter.dump_python(message, by_alias=False, round_trip=True, warnings="error")
            return pack(fields, to_jsonable_python)  # URLs, paths and the like go as text

    def deserialize(self, payload: bytes) -> T:
        with self._naming_errors("decode"):
            if self.data_content_type == JSON_DATA_CONTENT_TYPE:
                return self._adapter.validate_json(payload, by_alias=False, by_name=True)
            return self._adapter.validate_python(unpack(payload), strict=False, by_alias=False, by_name=True)

    def defaulted(self, message: T) -> list[str]:
        """The paths of the fields that hold their defaults, wherever they occur."""
        dump = partial(self._adapter.dump_python, message, by_alias=False, round_trip=True, warnings=False)
        with self._naming_errors("encode"):
            whole, given = dump(), dump(exclude_defaults=True)
        paths = set(_dropped(whole, given))
        return sorted(paths - set(_paths(given))) if paths else []

    @contextmanager
    def _naming_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise SerializationError(f"Cannot {verb} a {self.type_name}: {error}") from error


def msgpack_serializers(*classes: type) -> list[MessageSerializer[Any]]:
    """One for each of `classes` that is a dataclass or a pydantic model."""
    return [
        _ModelSerializer(cls, MSGPACK_DATA_CONTENT_TYPE)
        for cls in classes
        if is_dataclass(cls) or hasattr(cls, "__pydantic_validator__")
    ]


def try_get_known_serializers_for_type(cls: type[T]) -> list[MessageSerializer[T]]:
    """A JSON and a msgpack serializer for a dataclass or a pydantic model; none for other classes."""
    serializers = msgpack_serializers(cls)
    return [_ModelSerializer(cls, JSON_DATA_CONTENT_TYPE), *serializers] if serializers else []


class Codec:
    """Encodes a message as the msgpack array `[type name, content type, payload]`."""

    __slots__ = ("_serializers",)

    def __init__(self) -> None:
        self._serializers: dict[str, tuple[MessageSerializer[Any], ...]] = {}

    def add(self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]) -> None:
        """Register serializers. A type is encoded by the one added last."""
        for new in serializer if isinstance(serializer, Sequence) else [serializer]:
            others = [
                old
                for old in self._serializers.get(new.type_name, ())
                if old.data_content_type != new.data_content_type or len(_class_names([old, new])) > 1
            ]
            self._serializers[new.type_name] = (new, *others)

    def encode(self, message: Any) -> bytes:
        """Encode a message of a registered type, or None."""
        return pack(None if message is None else list(self._parts(message)[:3]))

    def _parts(self, message: Any) -> tuple[Any, ...]:
        """Its type's name, its content type and its payload, and then its serializer."""
        if isinstance(message, UnknownPayload):
            return message.type_name, message.data_content_type, message.payload, None
        name = type(message).__name__
        for serializer in self._named(name):
            if isinstance(message, getattr(serializer, "cls", object)):
                return name, serializer.data_content_type, serializer.serialize(message), serializer
        raise SerializationError(
            f"The message type {name} is not registered: annotate a handler with it, or add a serializer"
        )

    def decode(self, data: bytes) -> Any:
        """Decode and validate a message. One of an unregistered type comes back as an `UnknownPayload`."""
        match unpack(data):
            case None:
                return None
            case [str(name), str(content_type), bytes(payload), *_]:
                for serializer in self._named(name):
                    if serializer.data_content_type == content_type:
                        return serializer.deserialize(payload)
                return UnknownPayload(name, content_type, payload)
        raise SerializationError("Cannot decode the data: it is not an encoded message")

    def _named(self, name: str) -> tuple[MessageSerializer[Any], ...]:
        # A clash is harmless until a message has to be encoded, so registering does not refuse it.
        serializers = self._serializers.get(name, ())
        if len(classes := _class_names(serializers)) > 1:
            raise SerializationError(f"The type name {name} is ambiguous: {' and '.join(sorted(classes))}")
        return serializers


def encode_value(codec: Codec, value: Any) -> bytes:
    """A message or a reply: plain data, or an object of a registered type.

    An object's encoding ends with the fields that hold their defaults, which older code may do without.
    """
    if type(value).__module__ in ("builtins", "datetime", "decimal", "uuid"):
        return _PLAIN + pack(value)
    *parts, serializer = codec._parts(value)
    optional = serializer.defaulted(value) if isinstance(serializer, _ModelSerializer) else []
    return _TYPED + pack([*parts, *optional])


def decode_value(codec: Codec, body: bytes, *, whole: bool = False) -> Any:
    """With `whole`, a message is refused if its class here would drop a field that was set."""
    if body[:1] == _PLAIN:
        return unpack(body[1:])
    if body[:1] != _TYPED or not (name := type_name_of(body)):
        raise SerializationError("Cannot decode the data: it is not an encoded message")
    try:
        value = codec.decode(body[1:])
    except SerializationError as error:
        raise UnknownShapeError(str(error)) from error
    if isinstance(value, UnknownPayload):
        raise UnknownShapeError(f"The message type {name} is not registered where it arrived")
    if whole and (again := _TYPED + codec.encode(value)) != body:
        optional = set(unpack(body[1:])[3:])
        for field in _dropped(payload_of(body)[1], payload_of(again)[1]):
            if optional.isdisjoint(accumulate(field.split("."), "{}.{}".format)):
                raise UnknownShapeError(f"The message type {name} has no field {field!r} where it arrived")
    return value


def type_name_of(body: bytes) -> str:
    """What an encoded value is, without its class. Empty if it is damaged."""
    with suppress(SerializationError):
        match body[:1], unpack(body[1:]):
            case b"t", [str(name), str(), bytes(), *_]:
                return name
            case b"p", value:
                return type(value).__name__
    return ""


def payload_of(body: bytes) -> tuple[str | None, Any]:
    """An encoded value's registered type, if it has one, and its content as plain data."""
    value = unpack(body[1:])
    if body[:1] != _TYPED:
        return None, value
    name, content_type, payload, *_ = value
    with suppress(ValueError):  # a serializer of the user's own may mean something else by these
        if content_type == MSGPACK_DATA_CONTENT_TYPE:
            return name, unpack(payload)
        if content_type == JSON_DATA_CONTENT_TYPE:
            return name, json.loads(payload)
    return name, payload


def _dropped(sent: Any, kept: Any) -> Iterator[str]:
    """The paths of the fields that one has and the other lacks."""
    if isinstance(sent, dict) and isinstance(kept, dict):
        if not all(type(key) is str for key in (*sent, *kept)):  # JSON and msgpack differ in such keys
            yield from _dropped(list(sent.values()), list(kept.values()))
            return
        for key, item in sent.items():
            if key not in kept:
                yield key
            else:
                yield from (f"{key}.{path}" for path in _dropped(item, kept[key]))
    elif isinstance(sent, list | tuple) and isinstance(kept, list | tuple):
        for item, other in zip(sent, kept, strict=False):
            yield from _dropped(item, other)


def _paths(value: Any) -> Iterator[str]:
    """Of all its fields, as `_dropped` names them."""
    if isinstance(value, dict) and all(type(key) is str for key in value):
        for key, item in value.items():
            yield key
            yield from (f"{key}.{path}" for path in _paths(item))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)


def _class_names(serializers: Sequence[MessageSerializer[Any]]) -> set[str]:
    return {
        f"{s.cls.__module__}.{s.cls.__qualname__}" for s in serializers if isinstance(s, _ModelSerializer)
    }
