"""Long text, a page at a time."""

import re
from bisect import bisect_right

_SMALLEST = 100


def checked_page_size(size: int) -> int:
    if size < _SMALLEST:
        raise ValueError(f"page_size must be at least {_SMALLEST} characters, not {size}.")
    return size


class Pages:
    """Pages of at most `size` characters, which end with a line where they can. They count from 1."""

    def __init__(self, text: str, size: int) -> None:
        self._text, self._starts = text, [0]
        while (end := self._starts[-1] + size) < len(text):
            half = end - size // 2
            self._starts.append(text.rfind("\n", half, end) + 1 or text.rfind(" ", half, end) + 1 or end)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> str:
        end = self._starts[number] if number < len(self) else None
        return self._text[self._starts[number - 1] : end]

    def nearest(self, number: int) -> int:
        return max(1, min(number, len(self)))

    def find(self, query: str, first: int) -> int:
        """The first page with a match, from page `first` on and then from the top.

        Case and spacing are ignored.
        """
        if not query.strip():
            raise ValueError("The search text is empty.")
        pattern = re.compile(r"\s+".join(map(re.escape, query.split())), re.IGNORECASE)
        start = self._starts[first - 1] if first <= len(self) else 0
        match = pattern.search(self._text, start) or pattern.search(self._text)
        if match is None:
            raise LookupError(f"{query!r} was not found.")
        return bisect_right(self._starts, match.start())
