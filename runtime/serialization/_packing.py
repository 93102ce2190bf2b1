"""Plain data to msgpack and back, keeping the types that msgpack alone would lose.

Plain data is JSON's types, bytes, tuples, sets, dates, times, decimals and UUIDs. `_values.py` turns all else
into it.
"""

import gc
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache, partial
from itertools import compress
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from .._errors import SerializationError
from ._sets import in_order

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
_CONTAINERS = frozenset({dict, list, *_COLLECTIONS.values()})
PLAIN = LEAVES | _CONTAINERS
_LISTABLE = _CONTAINERS | {str, bytes, int, float, bool, type(None)}
"""For these the garbage collector lists what they hold, less keys that are text, and nothing else."""
_SHALLOW, _WIDE = 8, 2**22  # levels, and objects in a level


def pack_plain(data: Any, *, sorts_sets: bool = False) -> bytes:
    extend = _extend_in_order if sorts_sets else _extend
    try:
        packed: bytes = _msgpack().Packer(default=extend, strict_types=True, buf_size=500).pack(data)
    except (ValueError, TypeError) as error:
        raise SerializationError(f"Cannot encode the value: {error}") from error
    if len(packed) > MAX_BYTES:
        raise _too_large(packed)
    return packed


pack_in_order = partial(pack_plain, sorts_sets=True)
"""Equal sets give the same bytes."""


def list_header(length: int) -> bytes:
    """What comes before the packed members of a list."""
    header: bytes = _msgpack().Packer(buf_size=8).pack_array_header(length)
    return header


def join_packed(parts: Iterable[bytes | bytearray]) -> bytes:
    if len(packed := b"".join(parts)) > MAX_BYTES:
        raise _too_large(packed)
    return packed


def is_plain(value: Any, depth: int) -> bool:
    """Whether a container holds only plain data's types. Raises `RecursionError` if they go `depth` deep.

    msgpack can't tell: it takes a bytearray for bytes, and writes a cycle out hundreds of times before it
    gives up. So the garbage collector lists the value a level at a time, which takes no loop in Python.
    """
    level = [value]
    for number in range(depth):
        if (kinds := set(map(type, level := gc.get_referents(*level)))) <= LEAVES:
            return True
        if not kinds <= _LISTABLE:
            if not kinds <= PLAIN:
                return False
            level = list(compress(level, map(_CONTAINERS.__contains__, map(type, level))))
        # A cycle would multiply at each level. Dropping repeats is slow, so most values are spared it.
        if number >= _SHALLOW or sum(map(len, filter(gc.is_tracked, level))) > _WIDE:
            level = list(dict(zip(map(id, level), level, strict=True)).values())
    raise RecursionError


def unpack_plain(packed: bytes) -> Any:
    if len(packed) > MAX_BYTES:
        raise _too_large(packed)
    try:
        return _msgpack().unpackb(packed, ext_hook=_scalar, list_hook=_collection, strict_map_key=False)
    except (ValueError, TypeError, ArithmeticError, LookupError, OSError) as error:
        raise SerializationError(f"Cannot decode the data: {str(error) or type(error).__name__}") from error


def has_plain_zone(moment: datetime | time) -> bool:
    zone = moment.tzinfo
    return zone is None or type(zone) is timezone or (type(zone) is ZoneInfo and bool(zone.key))


@cache
def _msgpack() -> Any:
    """Loaded at its first use, which a program that stores nothing never reaches."""
    import msgpack

    return msgpack


def _too_large(packed: bytes) -> SerializationError:
    return SerializationError(f"{len(packed):,} bytes is over the limit of {MAX_BYTES:,}")


@cache
def _head(code: int) -> Any:
    return _msgpack().ExtType(code, b"")


def _extend(value: Any) -> Any:
    kind = type(value)
    code = _CODES.get(kind)
    if code is None:
        raise TypeError(f"{kind.__qualname__} is not plain data")
    if code in _COLLECTIONS:
        return [_head(code), *value]
    # Its constructor's checks cost more than the rest of this function.
    return tuple.__new__(_msgpack().ExtType, (code, _SCALARS[code][1](value).encode()))


def _extend_in_order(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return [_head(_CODES[kind]), *value]
    if kind is set or kind is frozenset:
        return in_order(_head(_CODES[kind]), value, pack_in_order)
    if (kind is datetime or kind is time) and not has_plain_zone(value):
        raise TypeError("its time zone is not plain data")
    return _extend(value)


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
