"""One order for a set's members, so that its bytes depend on neither its history nor the process.

A patch of a state compares bytes, and Python reorders a set as it grows, and in each process.
"""

import weakref
from bisect import bisect_left, insort
from collections.abc import Callable
from datetime import date
from typing import Any
from uuid import UUID

_ORDERED = {str, bytes, int, UUID, date}  # in each of which equal values are alike, as 1.0 and 1.00 are not
_LARGE = 256
_FEW = 64  # changes that cost less to make one by one than a sort does


class _Order:
    """A large set as it was last seen. Sorting it afresh would cost several times what packing it does."""

    def __init__(self, members: Any, kind: type) -> None:
        key = id(members)
        self.kind, self._members, self._sorted = kind, set(members), sorted(members)
        self._watch = weakref.ref(members, lambda _: _orders.pop(key, None))

    def follow(self, members: Any) -> list[Any]:
        added = members - self._members
        has_lost = len(self._members) + len(added) > len(members)
        removed = self._members - members if has_lost else set()
        self._members -= removed
        self._members |= added
        if len(added) + len(removed) > _FEW:
            self._sorted = sorted([*filter(members.__contains__, self._sorted), *added])
            return self._sorted
        for member in removed:
            del self._sorted[bisect_left(self._sorted, member)]
        for member in added:
            insort(self._sorted, member)
        return self._sorted


_orders: dict[int, _Order] = {}  # by the id of a set, for as long as that lives


def in_order(head: Any, members: Any, key: Callable[[Any], bytes]) -> list[Any]:
    """`head`, and then the members. `key` orders those with no order of their own."""
    kinds = set(map(type, members))
    if len(kinds) != 1 or not kinds <= _ORDERED:
        return [head, *sorted(members, key=key)]
    if len(members) < _LARGE:
        return [head, *sorted(members)]
    [kind] = kinds
    order = _orders.pop(id(members), None)  # so that no other thread edits it meanwhile
    if order is None or order.kind is not kind:
        order = _Order(members, kind)
    items = [head, *order.follow(members)]
    _orders[id(members)] = order
    return items
