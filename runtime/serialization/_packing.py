"""Plain data to msgpack and back, keeping the types that msgpack alone would lose."""

from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from .._errors import SerializationError

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100

# The codes below are on disk and on the wire: add to them, never renumber.
# A scalar is an extension value that holds its text.
_SCALARS: dict[int, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    1: (datetime, datetime.isoformat, datetime.fromisoformat),
    2: (date, date.isoformat, date.fromisoformat),
    3: (time, time.isoformat, time.fromisoformat),
    4: (timedelta, lambda span: str(span // timedelta.resolution), lambda n: int(n) * timedelta.resolution),
    5: (Decimal, str, Decimal),
    6: (UUID, str, UUID),
    7: (int, hex, lambda text: int(text, 16)),  # past 64 bits
}
# A collection is an array that starts with an empty extension value.
_COLLECTIONS: dict[int, type] = {16: tuple, 17: set, 18: frozenset}
_PAIRS = 19  # a mapping with keys that are not all text
_NATIVE = frozenset({str, bytes, float, bool, type(None)})


def pack(value: Any, fallback: Callable[[Any], Any] | None = None) -> bytes:
    """Encode plain data, with its tuples, sets, dates, decimals and UUIDs, or raise `SerializationError`.

    `fallback` turns a value of any other type into plain data.
    """
    import msgpack

    try:
        data: bytes = msgpack.packb(_flatten(value, MAX_DEPTH, fallback))
    except (ValueError, TypeError) as error:
        raise SerializationError(f"Cannot encode the value: {error}") from error
    _check_size(data)
    return data


def unpack(data: bytes) -> Any:
    """Decode what `pack` made. It builds only plain data, whatever the bytes say."""
    import msgpack

    _check_size(data)
    try:
        return _restore(msgpack.unpackb(data), MAX_DEPTH)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise SerializationError(f"Cannot decode the data: {str(error) or type(error).__name__}") from error


def _check_size(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise SerializationError(f"{len(data):,} bytes is over the limit of {MAX_BYTES:,}")


def _deeper(depth: int) -> int:
    if depth == 0:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return depth - 1


def _extension(code: int, data: bytes = b"") -> Any:
    import msgpack

    return msgpack.ExtType(code, data)


def _flatten(value: Any, depth: int, fallback: Callable[[Any], Any] | None) -> Any:
    if type(value) in _NATIVE or (type(value) is int and -(2**63) <= value < 2**64):
        return value
    if isinstance(value, Mapping):
        depth = _deeper(depth)
        if all(type(key) is str for key in value):
            return {key: _flatten(item, depth, fallback) for key, item in value.items()}
        parts = [_flatten(part, depth, fallback) for pair in value.items() for part in pair]
        return [_extension(_PAIRS), *parts]
    if isinstance(value, list):
        depth = _deeper(depth)
        return [_flatten(item, depth, fallback) for item in value]
    if isinstance(value, Enum):
        return _flatten(value.value, depth, fallback)
    if isinstance(value, str | bytes | bytearray | float):
        return value
    for code, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [_extension(code), *_flatten([*value], depth, fallback)]  # type: ignore[misc]
    for code, (kind, to_text, _) in _SCALARS.items():
        if isinstance(value, kind):
            return _extension(code, to_text(value).encode())
    if fallback is None:
        raise TypeError(f"{type(value).__qualname__} is not plain data")
    return _flatten(fallback(value), depth, None)


def _restore(value: Any, depth: int) -> Any:
    """msgpack gives arrays as lists, so a tuple is an extension value."""
    if type(value) is dict:
        depth = _deeper(depth)
        return {key: _restore(item, depth) for key, item in value.items()}
    if type(value) is list:
        depth = _deeper(depth)
        code = value[0][0] if value and isinstance(value[0], tuple) else None
        if code != _PAIRS and code not in _COLLECTIONS:
            return [_restore(item, depth) for item in value]
        items = [_restore(item, depth) for item in value[1:]]
        return (
            dict(zip(items[::2], items[1::2], strict=True)) if code == _PAIRS else _COLLECTIONS[code](items)
        )
    if isinstance(value, tuple):
        code, data = value
        if code not in _SCALARS:
            raise ValueError(f"extension type {code} is unknown")
        return _SCALARS[code][2](data.decode())
    return value
