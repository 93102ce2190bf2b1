"""A durable actor's state as a whole copy and the patches since, so that a message writes what it changed."""

from collections.abc import Sequence

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import pack_plain, unpack_plain

from ..legacy._actor_states import with_path_patches
from ._splices import Splice, apply_splices, find_splices

_SMALL = 1_024  # bytes of a state that is always written whole
_ROW_BYTES = 100  # about what a row costs besides its data
_MARK = b"\xc1"  # starts a patch. msgpack never uses this byte, so no earlier release's patch starts with it
_VERSION = 1


class StoredState:
    """The whole is written again once its patches outweigh it. So loading reads at most twice its size."""

    def __init__(self, rows: Sequence[bytes]) -> None:
        self.data = rows[0] if rows else None
        self._rows = len(rows)
        self._patch_bytes = sum(len(row) + _ROW_BYTES for row in rows[1:])
        self._is_exact = True
        """Whether every process loads these very bytes, which a patch relies on."""
        if len(rows) > 1:
            self._is_exact = rows[1].startswith(_MARK)
            self.data = (_patched if self._is_exact else with_path_patches)(rows[0], rows[1:])

    @property
    def has_patches(self) -> bool:
        return self._rows > 1

    def change(self, data: bytes, *, whole: bool = False) -> tuple[int, bytes]:
        """Take on a new state. Returns the row to write: a patch, or at position 0 the whole."""
        old, self.data = self.data, data
        if not whole and old is not None and self._is_exact and len(data) > _SMALL:
            splices = find_splices(old, data)
            room = len(data) - self._patch_bytes - _ROW_BYTES
            if sum(len(added) for _, _, added in splices) < room - _ROW_BYTES:
                patch = _MARK + pack_plain([_VERSION, len(old), *map(list, splices)])
                if len(patch) <= room:
                    self._rows += 1
                    self._patch_bytes += len(patch) + _ROW_BYTES
                    return self._rows - 1, patch
        self._rows, self._patch_bytes, self._is_exact = 1, 0, True
        return 0, data


def _patched(whole: bytes, rows: Sequence[bytes]) -> bytes:
    try:
        return apply_splices(whole, map(_read_patch, rows))
    except (IndexError, TypeError, ValueError) as error:
        raise SerializationError(f"Cannot decode the stored state: {error}") from error


def _read_patch(row: bytes) -> tuple[int, list[Splice]]:
    version, *content = unpack_plain(row[len(_MARK) :])
    if version != _VERSION:
        raise ValueError(f"it has a patch of version {version}, which needs a newer release of greenroom")
    length, *splices = content
    return length, splices
