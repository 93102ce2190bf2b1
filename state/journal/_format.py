"""Records to rows and back. docs/reference/journal.md describes the format.

A row is stored whole. Long texts go into one pool the first time that they appear, and messages and paths
into another. From then on they are numbers.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from itertools import count, repeat
from typing import Any, TypeVar

import msgpack
from msgpack import ExtType

from greenroom.runtime import SerializationError, pack, unpack
from greenroom.runtime._internal import UnknownShapeError, unpack_to_show

from .._errors import DamagedJournalError
from .._patch import Patch, Path
from .._snapshot import History, dump_item
from ..legacy._journal import upgrade
from ..steps._log import FORMAT, Record

T = TypeVar("T")

MAX_RECORD = 256 * 2**20
MAX_EXPANSION = 1000

_TEXT, _PACKED, _VALUE = 1, 2, 3  # msgpack extension codes
_FORMAT_BYTE = FORMAT.to_bytes()
_SHORTEST_POOLED = 40  # ids and times are shorter, and are not repeated
_NATIVE = frozenset({int, float, bool, bytes, type(None)})
_unpackb = partial(msgpack.unpackb, strict_map_key=False, unicode_errors="surrogatepass")
_extension = partial(tuple.__new__, ExtType)  # skips its slow checks


class Encoder:
    """Carries on from the rows that `decoder` has read."""

    def __init__(self, decoder: "Decoder") -> None:
        self.checksum = decoder.checksum
        self.records: list[bytes] = []
        """Those that were added since the last row."""
        # Each pool gives an entry's number as it is stored.
        self._texts: dict[str, bytes] = _numbered(decoder.texts)
        self._values: dict[bytes, bytes] = _numbered(decoder.packed_values)
        self._new_texts: list[str] = []
        self._new_values: list[bytes] = []
        self._paths: dict[Path, bytes] = {}
        self._messages: dict[int, tuple[Any, ExtType]] = {}  # by id: one is in several actors' hands
        self._packer = msgpack.Packer(
            default=_packed, strict_types=True, unicode_errors="surrogatepass", buf_size=1024
        )

    def add(self, record: Record) -> None:
        """Raise `SerializationError`, and add nothing, if it can't be stored."""
        texts, values = len(self._new_texts), len(self._new_values)
        try:
            packed = self._packer.pack(self._flat_mapping(record))
            if (size := sum(map(len, self._new_texts[texts:]), len(packed))) > MAX_RECORD:
                raise ValueError(f"{size:,} bytes is over the limit of {MAX_RECORD:,}")
        except (SerializationError, RecursionError, ValueError) as error:
            while len(self._new_texts) > texts:
                del self._texts[self._new_texts.pop()]
            while len(self._new_values) > values:
                del self._values[self._new_values.pop()]
            self._paths, self._messages = {}, {}
            raise SerializationError(str(error)) from error
        self.records.append(packed)

    def row(self) -> bytes:
        """The records added since the last row."""
        body: bytes = self._packer.pack([self._new_texts, self._new_values, self.records])
        self._new_texts, self._new_values, self.records = [], [], []
        self.checksum = zlib.crc32(body, self.checksum)  # so it covers every row before it too
        return _FORMAT_BYTE + self.checksum.to_bytes(4) + body

    def forget_messages(self) -> None:
        self._messages.clear()

    def _flat(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return self._flat_mapping(value)
        if kind is History:
            return list(map(self._message, value.items[: value.length]))
        if kind is Patch:
            return self._flat_patch(value)
        if kind is list:
            return list(map(self._flat, value))
        return self._text(value) if kind is str and len(value) >= _SHORTEST_POOLED else value

    def _flat_mapping(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        flat = mapping.copy()
        for key, item in mapping.items():  # most need nothing, and a call for each would dominate
            if (kind := type(item)) is str:
                if len(item) >= _SHORTEST_POOLED:
                    flat[key] = self._text(item)
            elif kind not in _NATIVE:
                flat[key] = self._flat(item)
        return flat

    def _flat_patch(self, patch: Patch) -> list[list[Any]]:
        changes = list(map(list, patch))
        for change in changes:
            if (number := self._paths.get(path := change[0])) is None:
                number = self._paths[path] = self._value_number(list(path))
            change[0] = _extension((_VALUE, number))
            if len(change) > 1 and type(change[-1]) not in _NATIVE:
                change[-1] = self._flat(change[-1])
        return changes

    def _message(self, message: Any) -> ExtType:
        if (known := self._messages.get(id(message))) is None:
            number = self._value_number(dump_item(message))
            known = self._messages[id(message)] = message, _extension((_VALUE, number))
        return known[1]

    def _text(self, text: str) -> ExtType:
        if (number := self._texts.get(text)) is None:
            number = self._texts[text] = len(self._texts).to_bytes(4)
            self._new_texts.append(text)
        return _extension((_TEXT, number))

    def _value_number(self, value: Any) -> bytes:
        packed = self._packer.pack(self._flat(value))
        if (number := self._values.get(packed)) is None:
            number = self._values[packed] = len(self._values).to_bytes(4)
            self._new_values.append(packed)
        return number


def _numbered(entries: Sequence[T]) -> dict[T, bytes]:
    return dict(zip(entries, map(int.to_bytes, count(), repeat(4)), strict=False))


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
