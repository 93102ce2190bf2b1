"""Records to rows and back. docs/journal.md describes the format.

A row is one commit. Long texts and messages go into a pool the first time that they appear, and are
numbers from then on.
"""

import zlib
from functools import partial
from typing import Any

import msgpack

from greenroom.runtime import pack, unpack

from .._errors import DamagedJournalError
from .._snapshot import History, dump_item

FORMAT = 1
Record = dict[str, Any]

_POOLED, _PACKED = 1, 2  # msgpack extension codes
_SHORTEST_POOLED = 24
_NATIVE = frozenset({float, bool, bytes, type(None)})
_unpackb = partial(msgpack.unpackb, strict_map_key=False, unicode_errors="surrogatepass")


class Encoder:
    def __init__(self, pool: list[str | bytes], last_checksum: int) -> None:
        self.checksum = last_checksum
        self._numbers = {entry: number for number, entry in enumerate(pool)}
        self._pack = msgpack.Packer(unicode_errors="surrogatepass", buf_size=1024).pack
        self._new: list[str | bytes] = []
        self._records: list[bytes] = []
        self._seen: dict[int, tuple[Any, msgpack.ExtType]] = {}  # a message is in several actors' hands

    def add(self, record: Record) -> None:
        self._records.append(self._pack(self._flatten(record)))

    def row(self) -> bytes:
        """The records added since the last row."""
        body: bytes = self._pack([self._new, self._records])
        self._new, self._records = [], []
        self.checksum = zlib.crc32(body, self.checksum)  # so it covers every row before it too
        return FORMAT.to_bytes() + self.checksum.to_bytes(4) + body

    def forget_messages(self) -> None:
        self._seen.clear()

    def _flatten(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            flat = {}
            for key, item in value.items():  # most are short or native, and a call for each would dominate
                if type(key) is not str or len(key) >= _SHORTEST_POOLED:
                    key = self._flatten(key)
                is_small = len(item) < _SHORTEST_POOLED if type(item) is str else type(item) in _NATIVE
                flat[key] = item if is_small else self._flatten(item)
            return flat
        if kind is str:
            return value if len(value) < _SHORTEST_POOLED else self._pool(value)
        if kind in _NATIVE or (kind is int and value.bit_length() < 64):
            return value
        if kind is list:
            return list(map(self._flatten, value))
        if kind is History:
            return list(map(self._message, value.since()))
        return msgpack.ExtType(_PACKED, pack(value))

    def _message(self, message: Any) -> msgpack.ExtType:
        if id(message) not in self._seen:
            self._seen[id(message)] = message, self._pool(self._pack(self._flatten(dump_item(message))))
        return self._seen[id(message)][1]

    def _pool(self, entry: str | bytes) -> msgpack.ExtType:
        number = self._numbers.get(entry)
        if number is None:
            number = self._numbers[entry] = len(self._numbers)
            self._new.append(entry)
        return tuple.__new__(msgpack.ExtType, (_POOLED, number.to_bytes(4)))  # skips its slow checks


class Decoder:
    """What it gives shares the pooled messages, so copy before editing."""

    def __init__(self, name: str) -> None:
        self.pool: list[str | bytes] = []
        self.rows = self.checksum = 0
        self._name = name
        self._values: list[Any] = []
        self._in_pool = False

    def read(self, row: bytes) -> list[Record]:
        body = row[5:]
        self._check_format(row)
        checksum = zlib.crc32(body, self.checksum)
        if row[1:5] != checksum.to_bytes(4):
            raise self.damage("its checksum is wrong")
        try:
            entries, packed = _unpackb(body)
            values, resolve = self._values, self._resolve
            self._in_pool = True
            for entry in entries:
                values.append(entry if type(entry) is str else _unpackb(entry, ext_hook=resolve))
            self._in_pool = False
            records = [_unpackb(record, ext_hook=resolve) for record in packed]
        except (ValueError, TypeError, LookupError) as error:
            raise self.damage(str(error) or type(error).__name__) from error
        self.pool += entries
        self.rows, self.checksum = self.rows + 1, checksum
        return records

    def damage(self, problem: str) -> DamagedJournalError:
        return DamagedJournalError(f"The journal of {self._name!r} is corrupt at row {self.rows}: {problem}")

    def _check_format(self, row: bytes) -> None:
        if row and row[0] != FORMAT:
            raise DamagedJournalError(
                f"Row {self.rows} of {self._name!r} is in format {row[0]}, and this release reads {FORMAT}: "
                "a newer greenroom wrote it, or it is corrupt"
            )

    def _resolve(self, code: int, data: bytes) -> Any:
        if code == _POOLED:
            value = self._values[int.from_bytes(data)]
            if self._in_pool and type(value) is not str:  # such a chain could grow without bound
                raise ValueError("a pooled message refers to another")
            return value
        if code != _PACKED:
            raise ValueError(f"unknown extension {code}")
        return unpack(data)
