"""The change from one snapshot to the next, at a cost that follows the change and not the history."""

from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import Any

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import pack_plain

from ._snapshot import History, dump_item

_LISTS = (list, History)
_BLOCK = 64  # characters of a text that are looked for at a time
_MOST_SPLICES = 4  # within a list. Each is looked for in all the rest of it
_MOST_EDITS = 16  # a reader copies the text for each

Path = tuple[Any, ...]


class Patch(list[tuple[Any, ...]]):
    """Changes to be made in order, each at a path of keys and indexes.

    `(path,)` removes, `(path, value)` sets, `(path, None, None)` moves a key to the end, and
    `(path, start, stop, new)` replaces a slice of a list or a text.
    """

    def compare(self, old: Any, new: Any, path: Path) -> None:
        kind = type(new)
        if kind is dict and type(old) is dict:
            for key, value in new.items():
                if (was := old.get(key, ...)) is not value:  # most values are the same objects
                    self.compare(was, value, (*path, key))
            if list(old) != list(new):
                self._compare_keys(old, new, path)
        elif kind in _LISTS and type(old) in _LISTS:
            if (old or new) and not _is_copy(old, new):
                self._compare_lists(old, new, path)
        elif kind is not type(old) or old != new:
            if kind is str and type(old) is str and (edits := _edits(old, new)):
                self += map((path,).__add__, edits)
            else:
                self.append((path, new))

    def _compare_keys(self, old: dict[Any, Any], new: dict[Any, Any], path: Path) -> None:
        self += [((*path, key),) for key in old if key not in new]
        patched = iter(old | new)
        self += [((*path, key), None, None) for key in dropwhile(lambda key: key in patched, new)]

    def _compare_lists(self, old: list[Any] | History, new: list[Any] | History, path: Path) -> None:
        if (
            type(old) is History
            and type(new) is History
            and (old.items is new.items or 0 in (old.length, new.length))
        ):
            had, has = old.length, new.length
            keep = had if had < has else has
        else:
            before, after = _members(old, like=new), _members(new, like=old)
            keep = self._compare_members(before, after, new, path)
            had, has = len(before), len(after)
        if keep < had or keep < has:
            self.append((path, keep, had, _part(new, keep, has)))

    def _compare_members(self, before: list[Any], after: list[Any], new: Any, path: Path) -> int:
        """Patch as many members as is worthwhile, and count them. `before` is spliced to match."""
        tries = _MOST_SPLICES
        for index, item in enumerate(after):
            if index == len(before):
                return index
            if (was := before[index]) is item:
                continue
            is_alike = type(was) is type(item) and (_has_parts(item) or was == item)
            if tries and not (is_alike and was == item):
                tries -= 1
                replacement = None if is_alike else (index + 1, index + 1)
                if ends := _realign(before, after, index) or replacement:
                    before[index : ends[0]] = after[index : ends[1]]
                    self.append((path, index, ends[0], _part(new, index, ends[1])))
            elif not is_alike:
                return index
            self.compare(before[index], item, (*path, index))
        return len(after)


def diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> Patch:
    patch = Patch()
    patch.compare(old, new, ())
    return patch


def _is_copy(old: list[Any] | History, new: list[Any] | History) -> bool:
    """A team that is built again brings copies, as of its tools' schemas. `==` alone takes 1 for True."""
    try:
        return old == new and pack_plain(old) == pack_plain(new)
    except SerializationError:
        return False


def _members(items: list[Any] | History, like: list[Any] | History) -> list[Any]:
    if not isinstance(items, History):
        return items.copy()
    return list(items.since() if isinstance(like, History) else map(dump_item, items.since()))


def _part(items: list[Any] | History, start: int, stop: int) -> list[Any] | History:
    return History(items.items[start:stop]) if isinstance(items, History) else items[start:stop]


def _realign(before: list[Any], after: list[Any], index: int) -> tuple[int, int] | None:
    """Where the lists next agree, if members were removed at `index`, as by a window, or put in."""
    if after[index] in before[index + 1 :]:  # a failed `index` would spend long on its error's text
        return before.index(after[index], index + 1), index
    if before[index] in after[index + 1 :]:
        return index, after.index(before[index], index + 1)
    return None


def _has_parts(value: Any) -> bool:
    return type(value) in (dict, list) or (type(value) is str and len(value) > _BLOCK)


def _edits(old: str, new: str) -> list[tuple[int, int, str]] | None:
    """The slices to replace, one after another, or None if the texts share nothing.

    A prompt that holds a whole talk changes only here and there, and must not be stored whole each turn.
    """
    if len(old) > _BLOCK and new.startswith(old):
        return [(len(old), len(old), new[len(old) :])]
    edits: list[tuple[int, int, str]] = []
    passed = done = start = 0  # `new[:done] + old[passed:]` is the text after the edits so far
    stride = _BLOCK
    while start + _BLOCK <= len(old) and len(edits) < _MOST_EDITS:
        found = new.find(old[start : start + _BLOCK], done)
        if found < 0:
            start, stride = start + stride, stride * 2  # each miss reads all that is left of `new`
            continue
        if start > passed or found > done:
            edits.append((done, done + start - passed, new[done:found]))
        passed, done = start + _BLOCK, found + _BLOCK
        start, stride = passed, _BLOCK
    edits.append((done, done + len(old) - passed, new[done:]))
    return edits if done else None


def apply(state: dict[str, Any], patch: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Edit `state`, and return it. The patch can be used again."""
    for change in patch:
        holder: Any = state
        path = change[0]
        for key in path[:-1]:
            if type(holder) is list:  # its members may be shared
                holder[key] = outline(holder[key])
            holder = holder[key]
        key = path[-1]
        if len(change) == 4:
            _, start, stop, new = change
            if type(holder) is dict and type(holder[key]) is list:
                holder[key][start:stop] = new
            elif type(holder[key]) is str and start == len(holder[key]):
                text, holder[key] = holder[key], None
                text += new  # with no other reference to it, this need not copy
                holder[key] = text
            else:
                holder[key] = holder[key][:start] + new + holder[key][stop:]
        elif len(change) == 2:
            holder[key] = outline(change[1])
        elif len(change) == 1:
            del holder[key]
        else:
            holder[key] = holder.pop(key)
    return state


def outline(value: Any) -> Any:
    """A copy of just those containers that `apply` edits in place."""
    if type(value) is dict:
        return {key: outline(item) for key, item in value.items()}
    return value.copy() if type(value) is list else value


def rebase(saved: Any, loaded: Any) -> Any:
    """`saved`, with the histories of the snapshot taken after loading it, so that the next diff is cheap."""
    if type(saved) is dict and type(loaded) is dict:
        return {key: rebase(value, loaded.get(key)) for key, value in saved.items()}
    length = saved.length if type(saved) is History else len(saved) if type(saved) is list else None
    return loaded if type(loaded) is History and length == loaded.length else saved
