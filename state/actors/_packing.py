"""Packing a state that has long histories, of which only the new messages are encoded."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.runtime import pack
from greenroom.runtime._internal import join_packed, list_header

from .._snapshot import History, dump_item, seal

_GAP = os.urandom(16)  # stands where a history goes. No stored value can know it
_PACKED_GAP = pack(_GAP)


class _PackedHistory:
    __slots__ = ("data", "items", "length")

    def __init__(self, items: Sequence[Any]) -> None:
        self.items, self.length, self.data = items, 0, bytearray()

    def catch_up(self, history: History) -> None:
        if history.items is not self.items or history.length < self.length:
            self.items, self.length, self.data = history.items, 0, bytearray()
        seal(new := History(history.since(self.length)))
        for item in new:
            self.data += pack(dump_item(item))
            self.length += 1


class Packer:
    """Keeps the bytes of one actor's histories from each message to the next."""

    __slots__ = ("_packed",)

    def __init__(self) -> None:
        self._packed: list[_PackedHistory] = []

    def pack(self, state: Mapping[str, Any], key: str) -> bytes:
        """What `pack` would give for the state, if the snapshots under `key` were thawed."""
        histories: list[History] = []
        first, *rest = pack({**state, key: _with_gaps(state[key], histories)}).split(_PACKED_GAP)
        self._packed[len(histories) :] = [_PackedHistory(()) for _ in histories[len(self._packed) :]]
        parts: list[bytes | bytearray] = [first]
        for history, packed, after in zip(histories, self._packed, rest, strict=True):
            packed.catch_up(history)
            parts += list_header(history.length), packed.data, after
        return join_packed(parts)


def _with_gaps(snapshot: Any, histories: list[History]) -> Any:
    kind = type(snapshot)
    if kind is History:
        histories.append(snapshot)
        return _GAP
    if kind is dict:
        return {key: _with_gaps(value, histories) for key, value in snapshot.items()}
    return [_with_gaps(value, histories) for value in snapshot] if kind is list else snapshot
