"""Typed messages as bytes, under registered type names. Decoding never imports or unpickles."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from .._errors import SerializationError
from ._classes import is_record, name_of, short_name
from ._packing import PLAIN, pack_plain, unpack_plain
from ._values import (
    TAG,
    UnknownShapeError,
    adapter_for,
    from_data,
    pack,
    to_data,
    validated,
    without_classes,
)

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


class _RecordSerializer(Generic[T]):
    """For a dataclass or a pydantic model, as msgpack."""

    data_content_type = MSGPACK_DATA_CONTENT_TYPE

    def __init__(self, cls: type[T]) -> None:
        self.cls: Any = cls
        self.type_name = cls.__name__

    def serialize(self, message: T) -> bytes:
        return pack_plain(to_data(message, (self.cls,)))

    def deserialize(self, payload: bytes) -> T:
        return self.read(payload, None)

    def read(self, payload: bytes, optional: Sequence[str] | None) -> T:
        """Refuse to drop a field, unless it is at its default or `optional`, or that is None."""
        data = unpack_plain(payload)
        message: T
        if type(data) is dict and TAG in data:
            message = from_data(data, (self.cls,), drop_fields=optional is None)
            if not isinstance(message, self.cls):
                raise UnknownShapeError(f"Cannot decode a {self.type_name}: it is {data[TAG]}")
            return message
        validate = partial(adapter_for(self.cls).validate_python, strict=False, by_alias=False, by_name=True)
        return self._from_fields(data, validated(self.cls, validate, from_data(data)), optional)

    def _from_fields(self, sent: Any, message: T, optional: Sequence[str] | None) -> T:
        """For a message that came as bare fields, with no word of its classes."""
        if optional is not None:
            kept = adapter_for(self.cls).dump_python(message, by_alias=False, round_trip=True, warnings=False)
            for field in _dropped(sent, kept):
                if set(optional).isdisjoint(accumulate(field.split("."), "{}.{}".format)):
                    raise UnknownShapeError(
                        f"The type {self.type_name} has no field {field!r} where it arrived"
                    )
        return message


class _JsonSerializer(_RecordSerializer[T]):
    data_content_type = JSON_DATA_CONTENT_TYPE

    def serialize(self, message: T) -> bytes:
        try:
            payload: bytes = adapter_for(self.cls).dump_json(message, by_alias=False, round_trip=True)
            if self.deserialize(payload) != message:
                raise ValueError("JSON would not give it back as it is")
        except Exception as error:
            raise SerializationError(f"Cannot encode a {self.type_name}: {error}") from error
        return payload

    def read(self, payload: bytes, optional: Sequence[str] | None) -> T:
        validate = partial(adapter_for(self.cls).validate_json, by_alias=False, by_name=True)
        message = validated(self.cls, validate, payload)
        return self._from_fields(json.loads(payload), message, optional)


def msgpack_serializers(*classes: type) -> list[MessageSerializer[Any]]:
    """One for each of `classes` that is a dataclass or a pydantic model."""
    return [_RecordSerializer(cls) for cls in classes if is_record(cls) and not issubclass(cls, tuple)]


def try_get_known_serializers_for_type(cls: type[T]) -> list[MessageSerializer[T]]:
    """A JSON and a msgpack serializer for a dataclass or a pydantic model; none for other classes."""
    serializers = msgpack_serializers(cls)
    return [_JsonSerializer(cls), *serializers] if serializers else []


class Codec:
    """Encodes a message as the msgpack array `[type name, content type, payload]`."""

    __slots__ = ("_clashes", "_serializers")

    def __init__(self) -> None:
        self._serializers: dict[str, tuple[MessageSerializer[Any], ...]] = {}
        self._clashes: dict[str, set[str]] = {}  # the classes that share a type name

    def add(self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]) -> None:
        """Register serializers. A type is encoded by the one added last."""
        for new in serializer if isinstance(serializer, Sequence) else [serializer]:
            others = [
                old
                for old in self._serializers.get(new.type_name, ())
                if old.data_content_type != new.data_content_type or len(_class_names([old, new])) > 1
            ]
            self._serializers[new.type_name] = (new, *others)
            if others and len(classes := _class_names([new, *others])) > 1:
                self._clashes[new.type_name] = classes

    def encode(self, message: Any) -> bytes:
        """Encode a message of a registered type, or None."""
        if message is None:
            return pack_plain(None)
        if isinstance(message, UnknownPayload):
            return pack_plain([message.type_name, message.data_content_type, message.payload])
        if (serializer := self._serializer_of(message)) is None:
            name = type(message).__name__
            raise SerializationError(
                f"The message type {name} is not registered: annotate a handler with it, or add a serializer"
            )
        return _framed(message, serializer)

    def decode(self, data: bytes) -> Any:
        """Decode a message. One of an unregistered type comes back as an `UnknownPayload`."""
        return self._decode(unpack_plain(data), whole=False)

    def _decode(self, frame: Any, *, whole: bool) -> Any:
        match frame:
            case None:
                return None
            case [str(name), str(content_type), bytes(payload), *optional]:
                for serializer in self._named(name):
                    if serializer.data_content_type != content_type:
                        continue
                    if whole and isinstance(serializer, _RecordSerializer):
                        return serializer.read(payload, optional)
                    return serializer.deserialize(payload)
                return UnknownPayload(name, content_type, payload)
        raise SerializationError("Cannot decode the data: it is not an encoded message")

    def _serializer_of(self, message: Any) -> MessageSerializer[Any] | None:
        for each in self._named(type(message).__name__):
            if isinstance(message, getattr(each, "cls", object)):
                return each
        return None

    def _named(self, name: str) -> tuple[MessageSerializer[Any], ...]:
        # A clash is harmless until a message has to be encoded, so registering does not refuse it.
        if classes := self._clashes.get(name):
            raise SerializationError(f"The type name {name} is ambiguous: {' and '.join(sorted(classes))}")
        return self._serializers.get(name, ())


def _framed(message: Any, serializer: MessageSerializer[Any]) -> bytes:
    return pack_plain([type(message).__name__, serializer.data_content_type, serializer.serialize(message)])


def encode_value(codec: Codec, value: Any) -> bytes:
    """A message or a reply. One of a registered type goes under that name, by its serializer."""
    if type(value) not in PLAIN:
        if isinstance(value, UnknownPayload):
            return _TYPED + codec.encode(value)
        if serializer := codec._serializer_of(value):
            return _TYPED + _framed(value, serializer)
    return _PLAIN + pack(value)


def decode_value(codec: Codec, body: bytes, *, whole: bool = False) -> Any:
    """With `whole`, a message is refused if its class here would drop a field that was set."""
    if body[:1] == _PLAIN:
        return from_data(unpack_plain(body[1:]), drop_fields=not whole)
    if (frame := _frame_of(body)) is None:
        raise SerializationError("Cannot decode the data: it is not an encoded message")
    try:
        value = codec._decode(frame, whole=whole)
    except SerializationError as error:
        raise UnknownShapeError(str(error)) from error
    if isinstance(value, UnknownPayload):
        raise UnknownShapeError(f"The message type {value.type_name} is not registered where it arrived")
    return value


def type_name_of(body: bytes) -> str:
    """What an encoded value is, without its class. Empty if it is damaged."""
    if body[:1] != _PLAIN:
        return str(frame[0]) if (frame := _frame_of(body)) else ""
    try:
        value = unpack_plain(body[1:])
    except SerializationError:
        return ""
    return short_name(str(value[TAG])) if type(value) is dict and TAG in value else type(value).__name__


def _frame_of(body: bytes) -> Sequence[Any] | None:
    """The type name, content type and payload of a value that a serializer encoded, unless it is damaged."""
    try:
        frame = unpack_plain(body[1:]) if body[:1] == _TYPED else None
    except SerializationError:
        return None
    if type(frame) is not list or len(frame) < 3:
        return None
    return frame if frame[0] and type(frame[0]) is type(frame[1]) is str and type(frame[2]) is bytes else None


def payload_of(body: bytes) -> tuple[str | None, Any]:
    """An encoded value's type, unless it is plain data, and its content as plain data."""
    value = unpack_plain(body[1:])
    if body[:1] != _TYPED:
        is_object = type(value) is dict and TAG in value
        return type_name_of(body) if is_object else None, without_classes(value)
    name, content_type, payload, *_ = value
    with suppress(ValueError):  # a serializer of the user's own may mean something else by these
        if content_type == MSGPACK_DATA_CONTENT_TYPE:
            return name, without_classes(unpack_plain(payload))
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


def _class_names(serializers: Sequence[MessageSerializer[Any]]) -> set[str]:
    return {name_of(each.cls) for each in serializers if isinstance(each, _RecordSerializer)}
