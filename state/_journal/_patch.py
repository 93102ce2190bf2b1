"""The change from one snapshot to the next, at a cost that follows the change and not the history.

A patch is `[value]` to replace, `[keep, tail]` to cut a list or a text to `keep` and extend it, or a
mapping of patches by key, in which None removes the key.
"""

from collections.abc import Sequence
from typing import Any

from .._snapshot import History, dump_item

_LISTS = (list, History)


def diff(old: Any, new: Any) -> Any:
    """The patch from `old` to `new`, or None if they are equal."""
    if old is new:
        return None
    if type(old) is dict and type(new) is dict:
        patch: dict[Any, Any] = {key: None for key in old if key not in new}
        for key, value in new.items():
            if key not in old:
                patch[key] = [value]
            elif old[key] is not value and (change := diff(old[key], value)):
                patch[key] = change
        return patch or None
    if type(old) in _LISTS and type(new) in _LISTS:
        keep = _shared_start(old, new)
        if keep == _length(old) == _length(new):
            return None
        return [keep, History(new.since(keep)) if type(new) is History else new[keep:]]
    if type(old) is type(new) and old == new:
        return None
    if type(old) is str and type(new) is str and old and new.startswith(old):
        return [len(old), new[len(old) :]]
    return [new]


def apply(old: Any, patch: Any) -> Any:
    """The patched value. `old` is used up; `patch` is not."""
    if type(patch) is dict:
        for key, change in patch.items():
            if change is None:
                del old[key]
            else:
                old[key] = apply(old.get(key), change)
        return old
    if len(patch) == 1:
        return outline(patch[0])
    keep, tail = patch
    if type(old) is str:
        return old[:keep] + tail
    old[keep:] = tail
    return old


def outline(value: Any) -> Any:
    """A copy of just those containers that `apply` may edit."""
    if type(value) is dict:
        return {key: outline(item) for key, item in value.items()}
    return value.copy() if type(value) is list else value


def rebase(saved: Any, loaded: Any) -> Any:
    """`saved`, with the histories of the snapshot taken after loading it, so that the next diff is cheap."""
    if type(saved) is dict and type(loaded) is dict:
        return {key: rebase(value, loaded.get(key)) for key, value in saved.items()}
    return (
        loaded if type(loaded) is History and type(saved) is list and len(saved) == loaded.length else saved
    )


def _length(items: list[Any] | History) -> int:
    return items.length if isinstance(items, History) else len(items)


def _shared_start(old: list[Any] | History, new: list[Any] | History) -> int:
    size = min(_length(old), _length(new))
    before, after = (each.items if isinstance(each, History) else each for each in (old, new))
    if before is after or not size:
        return size
    if type(old) is not type(new):
        before, after = _as_data(old, size), _as_data(new, size)
    elif before[:size] == after[:size]:
        return size
    return next((index for index in range(size) if before[index] != after[index]), size)


def _as_data(items: list[Any] | History, size: int) -> Sequence[Any]:
    return list(map(dump_item, items.items[:size])) if isinstance(items, History) else items
