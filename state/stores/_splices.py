"""The change from one string of bytes to the next. Python takes steps for each change, and C reads the rest.

A compressor that takes the old bytes as its dictionary would index them all first, for every message.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

Splice = tuple[int, int, bytes]
"""A position in the old bytes, how many to remove there, and what to put in their place."""

_SHORT = 24  # bytes that cost less to write again than to tell apart
_LONGEST_ANCHOR = 1_024
_NEAR = 512  # how far from its place an anchor is looked for first
_CHUNK = 2**16


def find_splices(old: bytes, new: bytes) -> list[Splice]:
    """In order of position. Where the two have little in common, it soon settles for large splices."""
    return _Comparison(old, new).splices()


class _Comparison:
    """Trims what two spans share at their ends, and splits the rest at an anchor: a piece that both have."""

    def __init__(self, old: bytes, new: bytes) -> None:
        self._old, self._view, self._new = old, memoryview(old), new
        self._splits_left = 64 + len(new) // 1_024
        self._search_left = 8 * len(new)  # in bytes

    def splices(self) -> list[Splice]:
        found: list[Splice] = []
        spans = [(0, len(self._old), 0, len(self._new))]
        while spans:
            start, stop, low, high = self._trimmed(*spans.pop())
            if anchor := self._anchor(start, stop, low, high):
                here, there = anchor
                spans += (here, stop, there, high), (start, here, low, there)
            elif start < stop or low < high:
                found.append((start, stop - start, self._new[low:high]))
        return found

    def _trimmed(self, start: int, stop: int, low: int, high: int) -> tuple[int, int, int, int]:
        old, new, most = self._view, self._new, min(stop - start, high - low)
        head = _extent(lambda a, b: new.startswith(old[start + a : start + b], low + a), most)
        tail = _extent(lambda a, b: new.endswith(old[stop - b : stop - a], 0, high - a), most - head)
        return start + head, stop - tail, low + head, high - tail

    def _anchor(self, start: int, stop: int, low: int, high: int) -> tuple[int, int] | None:
        """Its place in each. A long one is tried first, since records of one kind share short pieces."""
        length = stop - start
        if min(length, high - low) <= _SHORT or not self._splits_left:
            return None
        self._splits_left -= 1
        longest = min(length // 4, high - low, _LONGEST_ANCHOR)
        tries = [
            (start + (length - size) * eighths // 8, size)
            for size in (max(longest, 16), max(longest // 4, 16), max(longest // 16, 16))
            for eighths in (4, 2, 6, 1, 7)
        ]
        for is_near in True, False:
            for here, size in tries:
                piece = self._view[here : here + size]
                # It is at one of these if the length has changed on only one side of it.
                places = sorted((low + here - start, high + here - stop))
                for there in places if is_near else ():
                    if there >= low and self._new.startswith(piece, there, high):
                        return here, there
                first = max(low, places[0] - _NEAR) if is_near else low
                last = min(high, places[1] + size + _NEAR) if is_near else high
                if self._search_left > 0:
                    there = self._new.find(piece, first, last)
                    self._search_left -= (last if there < 0 else there) - first
                    if there >= 0:
                        return here, there
        return None


def _extent(agree: Callable[[int, int], bool], most: int) -> int:
    """How far two strings agree, given a test for the part from one offset to another."""
    done, step = 0, 16
    while done < most and agree(done, min(done + step, most)):
        done, step = done + step, min(4 * step, _CHUNK)
    if done >= most:
        return most
    beyond = min(done + step, most)
    while beyond - done > 1:
        middle = (done + beyond) // 2
        done, beyond = (middle, beyond) if agree(done, middle) else (done, middle)
    return done


def apply_splices(data: bytes, patches: Iterable[tuple[int, Sequence[Splice]]]) -> bytes:
    """Each patch comes with the length that it expects. The bytes are held in chunks, so that few move."""
    chunks = _chunks(data)
    for length, splices in patches:
        starts = [0, *accumulate(map(len, chunks))]
        if starts.pop() != length:
            raise ValueError("a patch does not follow the one before it")
        is_uneven = False
        for position, removed, added in reversed(splices):  # which leaves the earlier positions true
            index = bisect_right(starts, position) - 1
            chunk, offset = chunks[index], position - starts[index]
            left = offset + removed - len(chunk)
            chunk[offset : offset + removed] = added
            is_uneven |= len(chunk) > 4 * _CHUNK
            while left > 0:
                index += 1
                taken = min(left, len(chunks[index]))
                del chunks[index][:taken]
                left -= taken
        if is_uneven:
            chunks = _chunks(b"".join(chunks))
    return b"".join(chunks)


def _chunks(data: bytes) -> list[bytearray]:
    return [bytearray(data[start : start + _CHUNK]) for start in range(0, len(data) + 1, _CHUNK)]
