"""Plain data to msgpack and back, keeping the types that msgpack alone would lose.

Plain data is JSON's types, bytes, tuples, sets, dates, times, decimals and UUIDs. `_values.py` turns all else
into it.
"""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from .._errors import SerializationError

MAX_BYTES = 64 * 2**20

# The codes below are on disk and on the wire: add to them, never renumber.
_COLLECTIONS: dict[int, type] = {16: tuple, 17: set, 18: frozenset}
"""Each is an array that starts with an empty extension value."""
_PAIRS = 19  # how releases up to 0.2.0 wrote a mapping whose keys are not all text


def _moment_to_text(moment: datetime | time) -> str:
    """ISO 8601, followed by the fold and the name of the zone if it has either."""
    zone = moment.tzinfo.key if type(moment.tzinfo) is ZoneInfo else ""
    return f"{moment.isoformat()} {moment.fold} {zone}" if zone or moment.fold else moment.isoformat()


def _moment_from_text(kind: type[datetime] | type[time]) -> Callable[[str], Any]:
    def read(text: str) -> datetime | time:
        iso, *rest = text.split(" ", 2)
        moment = kind.fromisoformat(iso)
        if rest:
            fold, zone = rest
            moment = moment.replace(fold=int(fold), tzinfo=ZoneInfo(zone) if zone else moment.tzinfo)
        return moment

    return read


_SCALARS: dict[int, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    1: (datetime, _moment_to_text, _moment_from_text(datetime)),
    2: (date, date.isoformat, date.fromisoformat),
    3: (time, _moment_to_text, _moment_from_text(time)),
    4: (timedelta, lambda span: str(span // timedelta.resolution), lambda n: int(n) * timedelta.resolution),
    5: (Decimal, str, Decimal),
    6: (UUID, str, UUID),
    7: (int, hex, lambda text: int(text, 16)),  # past 64 bits
}
"""Each is an extension value that holds its text."""
_CODES = {kind: code for code, (kind, *_) in _SCALARS.items()} | {v: k for k, v in _COLLECTIONS.items()}

LEAVES = frozenset({str, bytes, float, bool, type(None), *(kind for kind, *_ in _SCALARS.values())})


def pack_plain(data: Any) -> bytes:
    import msgpack

    try:
        packed: bytes = msgpack.packb(data, default=_extend, strict_types=True, buf_size=1024)
    except (ValueError, TypeError) as error:
        raise SerializationError(f"Cannot encode the value: {error}") from error
    _check_size(packed)
    return packed


def unpack_plain(packed: bytes) -> Any:
    import msgpack

    _check_size(packed)
    try:
        return msgpack.unpackb(packed, ext_hook=_scalar, list_hook=_collection, strict_map_key=False)
    except (ValueError, TypeError, ArithmeticError, LookupError, OSError) as error:
        raise SerializationError(f"Cannot decode the data: {str(error) or type(error).__name__}") from error


def _check_size(packed: bytes) -> None:
    if len(packed) > MAX_BYTES:
        raise SerializationError(f"{len(packed):,} bytes is over the limit of {MAX_BYTES:,}")


def _extend(value: Any) -> Any:
    from msgpack import ExtType

    code = _CODES.get(type(value))
    if code is None:
        raise TypeError(f"{type(value).__qualname__} is not plain data")
    if code in _COLLECTIONS:
        return [ExtType(code, b""), *value]
    return ExtType(code, _SCALARS[code][1](value).encode())


class _Marker(int):
    """The code at the head of a collection, as it is read."""


def _scalar(code: int, data: bytes) -> Any:
    if code in _SCALARS:
        return _SCALARS[code][2](data.decode())
    if code != _PAIRS and code not in _COLLECTIONS:
        raise ValueError(f"extension type {code} is unknown")
    return _Marker(code)


def _collection(items: list[Any]) -> Any:
    if not items or type(items[0]) is not _Marker:
        return items
    if items[0] == _PAIRS:
        return dict(zip(items[1::2], items[2::2], strict=True))
    return _COLLECTIONS[items[0]](items[1:])
