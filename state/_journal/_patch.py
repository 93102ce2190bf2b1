"""The change from one snapshot to the next, at a cost that follows the change and not the history."""

from collections.abc import Sequence
from typing import Any

from .._snapshot import History, dump_item

_LISTS = (list, History)

Path = tuple[Any, ...]


class Patch(list[tuple[Any, ...]]):
    """Changes to nested mappings, each at a path of keys.

    `(path, value)` sets, `(path,)` removes, and `(path, keep, tail)` cuts a list or a text and extends it.
    """


def diff(old: Any, new: Any) -> Patch:
    """The patch from one mapping to another."""
    patch = Patch()
    _compare(old, new, (), patch)
    return patch


def _compare(old: dict[Any, Any], new: dict[Any, Any], path: Path, patch: Patch) -> None:
    if old.keys() != new.keys():
        patch += [((*path, key),) for key in old if key not in new]
    for key, after in new.items():
        before = old.get(key, ...)
        if before is after:
            continue
        kind = type(after)
        if kind is dict and type(before) is dict:
            _compare(before, after, (*path, key), patch)
        elif kind in _LISTS and type(before) in _LISTS:
            if splice := _splice(before, after):
                patch.append(((*path, key), *splice))
        elif kind is not type(before) or before != after:
            grew = kind is str and type(before) is str and before and after.startswith(before)
            change = (len(before), after[len(before) :]) if grew else (after,)
            patch.append(((*path, key), *change))


def _splice(old: list[Any] | History, new: list[Any] | History) -> tuple[int, Any] | None:
    before, had = (old.items, old.length) if isinstance(old, History) else (old, len(old))
    after, has = (new.items, new.length) if isinstance(new, History) else (new, len(new))
    keep = min(had, has)
    if keep and before is not after:
        if type(old) is not type(new):
            before, after = _as_data(old, keep), _as_data(new, keep)
        if before[:keep] != after[:keep]:
            keep = next((index for index in range(keep) if before[index] != after[index]), keep)
    if keep == had == has:
        return None
    return keep, History(new.since(keep)) if isinstance(new, History) else new[keep:]


def _as_data(items: list[Any] | History, size: int) -> Sequence[Any]:
    return list(map(dump_item, items.items[:size])) if isinstance(items, History) else items


def apply(state: dict[str, Any], patch: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Edit `state`, and return it. The patch can be used again."""
    for change in patch:
        holder, path = state, change[0]
        for key in path[:-1]:
            holder = holder[key]
        key = path[-1]
        if len(change) == 2:
            holder[key] = outline(change[1])
        elif len(change) == 1:
            del holder[key]
        elif type(holder[key]) is str:
            holder[key] = holder[key][: change[1]] + change[2]
        else:
            holder[key][change[1] :] = change[2]
    return state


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
