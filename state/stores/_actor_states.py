"""A durable actor's state as a whole copy and the patches since, so that a message writes what it changed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import pack_plain, unpack_plain

from .._patch import apply, diff

_SMALL = 1_024  # bytes of a state that is always written whole
_ROW_BYTES = 100  # about what a row costs besides its data


class StoredState:
    """The whole is written again once its patches outweigh it. So loading reads at most twice its size."""

    def __init__(self, rows: Sequence[bytes]) -> None:
        self.data = rows[0] if rows else None
        self._rows = len(rows)
        self._patch_bytes = sum(len(row) + _ROW_BYTES for row in rows[1:])
        self._value: Any = None  # `data`, unpacked
        if len(rows) > 1:
            self._value = unpack_plain(rows[0])
            for row in rows[1:]:
                apply(self._value, unpack_plain(row))
            self.data = pack_plain(self._value)

    def change(self, data: bytes, *, whole: bool = False) -> tuple[int, bytes]:
        """Take on a new state. Returns the row to write: a patch, or at position 0 the whole."""
        patch = None
        if not whole and self.data is not None and len(data) > _SMALL:
            with suppress(SerializationError):  # a patch is nested deeper than its state
                patch = self._patch_to(self.data, data)
        self.data = data
        if patch is None or self._patch_bytes + len(patch) + _ROW_BYTES > len(data):
            self._rows, self._patch_bytes, self._value = 1, 0, None
            return 0, data
        self._rows += 1
        self._patch_bytes += len(patch) + _ROW_BYTES
        return self._rows - 1, patch

    def _patch_to(self, old: bytes, data: bytes) -> bytes | None:
        before, after = self._value or unpack_plain(old), unpack_plain(data)
        if type(before) is not dict or type(after) is not dict:
            return None
        patch = pack_plain(list(diff(before, after)))
        self._value = apply(before, unpack_plain(patch))
        # A diff takes equal values for the same, though 1.0 is not 1.00. A set may only be in another order.
        patched = pack_plain(self._value)
        return patch if patched == data or patched == pack_plain(after) else None
