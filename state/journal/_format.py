"""Records to rows and back. docs/reference/journal.md describes the format.

A row is stored whole. Long texts go into one pool the first time that they appear, and messages and paths
into another. From then on they are numbers.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgpack
from msgpack import ExtType

from greenroom.runtime import SerializationError, pack, unpack
from greenroom.runtime._internal import UnknownShapeError, unpack_to_show

from .._errors import DamagedJournalError
from .._patch import Patch, Path
from .._snapshot import History, dump_item
from ..legacy._journal import upgrade
from ..steps._log import FORMAT, Record

MAX_RECORD = 256 * 2**20
MAX_EXPANSION = 1000

_TEXT, _PACKED, _VALUE = 1, 2, 3  # msgpack extension codes
_SHORTEST_POOLED = 40  # ids and times are shorter, and are not repeated
_NATIVE = frozenset({int, float, bool, bytes, type(None)})
_unpackb = partial(msgpack.unpackb, strict_map_key=False, unicode_errors="surrogatepass")
_extension = partial(tuple.__new__, ExtType)  # skips its slow checks


class Encoder:
    """Carries on from the rows that `decoder` has read."""

    def __init__(self, decoder: "Decoder") -> None:
        self.checksum = decoder.checksum
        self._pack = msgpack.Packer(
            default=_packed, strict_types=True, unicode_errors="surrogatepass", buf_size=1024
        ).pack
        self._texts = _Pool(_TEXT, decoder.texts)
        self._values = _Pool(_VALUE, decoder.packed_values)
        self._records: list[bytes] = []
        self._paths: dict[Path, ExtType] = {}
        self._messages: dict[int, tuple[Any, ExtType]] = {}  # by id: one is in several actors' hands

    def add(self, record: Record) -> None:
        """Raise `SerializationError`, and add nothing, if it can't be stored."""
        marks = self._texts.mark(), self._values.mark()
        try:
            packed = self._pack(self._flatten(record))
            if (size := len(packed) + self._texts.size_since(marks[0])) > MAX_RECORD:
                raise ValueError(f"{size:,} bytes is over the limit of {MAX_RECORD:,}")
        except (SerializationError, RecursionError, ValueError) as error:
            self._texts.roll_back(marks[0])
            self._values.roll_back(marks[1])
            self._paths, self._messages = {}, {}
            raise SerializationError(str(error)) from error
        self._records.append(packed)

    @property
    def has_records(self) -> bool:
        return bool(self._records)

    def row(self) -> bytes:
        """The records added since the last row."""
        body: bytes = self._pack([self._texts.take_new(), self._values.take_new(), self._records])
        self._records = []
        self.checksum = zlib.crc32(body, self.checksum)  # so it covers every row before it too
        return FORMAT.to_bytes() + self.checksum.to_bytes(4) + body

    def forget_messages(self) -> None:
        self._messages.clear()

    def _flatten(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            flat = value.copy()
            for key, item in value.items():  # most need nothing, and a call for each would dominate
                if type(item) is str:
                    if len(item) >= _SHORTEST_POOLED:
                        flat[key] = self._texts[item]
                elif type(item) not in _NATIVE:
                    flat[key] = self._flatten(item)
            return flat
        if kind is History:
            return list(map(self._message, value.since()))
        if kind is Patch:
            return list(map(self._change, value))
        if kind is list:
            return list(map(self._flatten, value))
        return self._texts[value] if kind is str and len(value) >= _SHORTEST_POOLED else value

    def _change(self, change: tuple[Any, ...]) -> list[Any]:
        flat = list(change)
        path = flat[0]
        if path not in self._paths:
            self._paths[path] = self._value(list(path))
        flat[0] = self._paths[path]
        if len(flat) > 1 and type(flat[-1]) not in _NATIVE:
            flat[-1] = self._flatten(flat[-1])
        return flat

    def _message(self, message: Any) -> ExtType:
        known = self._messages.get(id(message))
        if known is None:
            known = self._messages[id(message)] = message, self._value(dump_item(message))
        return known[1]

    def _value(self, value: Any) -> ExtType:
        return self._values[self._pack(self._flatten(value))]


class _Pool:
    def __init__(self, code: int, entries: Sequence[str | bytes]) -> None:
        self._code, self._new = code, list[str | bytes]()
        self._numbers = dict(zip(entries, range(len(entries)), strict=True))

    def __getitem__(self, entry: str | bytes) -> ExtType:
        size = len(self._numbers)
        number = self._numbers.setdefault(entry, size)
        if number == size:
            self._new.append(entry)
        return _extension((self._code, number.to_bytes(4)))

    def mark(self) -> int:
        return len(self._new)

    def size_since(self, mark: int) -> int:
        return sum(map(len, self._new[mark:]))

    def roll_back(self, mark: int) -> None:
        while len(self._new) > mark:
            del self._numbers[self._new.pop()]

    def take_new(self) -> list[str | bytes]:
        new, self._new = self._new, []
        return new


def _packed(value: Any) -> ExtType:
    return ExtType(_PACKED, pack(value))


class Decoder:
    """What it gives shares the pooled values, so copy before editing."""

    def __init__(self, name: str) -> None:
        self.texts: list[str] = []
        self.packed_values: list[bytes] = []
        self.rows = self.checksum = 0
        self.lacks_classes = False
        """Whether a value that was read is of a class that is not loaded, and so can only be shown."""
        self._name = name
        self._values: list[Any] = []

    def read(self, row: bytes) -> list[Record]:
        if type(row) is not bytes:  # SQLite lets a column hold anything
            raise self.damage("it is not binary")
        body = memoryview(row)[5:]
        self._check_format(row)
        checksum = zlib.crc32(body, self.checksum)
        if row[1:5] != checksum.to_bytes(4):
            raise self.damage("its checksum is wrong")
        try:
            texts, values, records = _unpackb(body)
            self.texts += texts
            self.packed_values += values
            self._values += _unpack_all(values, self._resolve_leaf)
            found = _unpack_all(records, self._resolve)
            if row[0] < FORMAT:
                found = [upgrade(record, row[0], self._name) for record in found]
        except (AttributeError, ValueError, TypeError, LookupError) as error:
            raise self.damage(str(error) or type(error).__name__) from error
        self.rows, self.checksum = self.rows + 1, checksum
        return found

    def damage(self, problem: str) -> DamagedJournalError:
        return DamagedJournalError(f"The journal of {self._name!r} is corrupt at row {self.rows}: {problem}")

    def _check_format(self, row: bytes) -> None:
        if row and not 1 <= row[0] <= FORMAT:
            raise DamagedJournalError(
                f"Row {self.rows} of {self._name!r} is in format {row[0]}, and this release reads up to "
                f"{FORMAT}: a newer greenroom wrote it, or it is corrupt"
            )

    def _resolve(self, code: int, data: bytes) -> Any:
        return self._values[int.from_bytes(data)] if code == _VALUE else self._resolve_leaf(code, data)

    def _resolve_leaf(self, code: int, data: bytes) -> Any:
        """A pooled value may not hold another: such a chain could grow without bound."""
        if code == _TEXT:
            return self.texts[int.from_bytes(data)]
        if code != _PACKED:
            raise ValueError(f"extension {code} is out of place")
        try:
            return unpack(data)
        except UnknownShapeError:
            self.lacks_classes = True
            return unpack_to_show(data)


class WaryDecoder(Decoder):
    """For a file from elsewhere, whose numbers could stand for far more than the file holds."""

    def __init__(self, name: str, file_size: int) -> None:
        super().__init__(name)
        self._room = MAX_EXPANSION * file_size
        self._sizes: dict[bytes, int] = {}

    def _resolve(self, code: int, data: bytes) -> Any:
        value = super()._resolve(code, data)
        if code == _VALUE:
            if data not in self._sizes:
                self._sizes[data] = len(repr(value))
            self._take(self._sizes[data])
        return value

    def _resolve_leaf(self, code: int, data: bytes) -> Any:
        value = super()._resolve_leaf(code, data)
        self._take(len(value) if code == _TEXT else 0)
        return value

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"the file unpacks to more than the limit of {MAX_EXPANSION:,} times its size")


def _unpack_all(parts: list[bytes], resolve: Any) -> list[Any]:
    """As one array, since a call for each would take longer."""
    found: list[Any] = _unpackb(b"".join([b"\xdd", len(parts).to_bytes(4), *parts]), ext_hook=resolve)
    return found
