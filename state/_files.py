"""Reads the files that users keep: saved states, which they may have edited, and exported conversations."""

import json
from collections import Counter
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ._errors import DamagedJournalError, StateError
from .journal._recording import EXPORT_MAGIC, Recording

MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 200

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING}"
_KINDS = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}


@dataclass
class _Repeated:
    """Stands for an object in which `key` appears twice, until its place is known."""

    key: str


def read_file(path: str | PathLike[str]) -> dict[str, Any] | Recording:
    """The JSON object or the exported conversation in a file.

    A `StateError`, or for a damaged export a `DamagedJournalError`, names the cause and place of any fault.

    The file may be in UTF-8 or UTF-16. A fault is reported with its line and column, or with the path of its
    field. A repeated key, a file of over 256 MiB and nesting deeper than 200 are refused.
    """
    try:
        with Path(path).open("rb") as file:
            too_big = Path(path).stat().st_size > MAX_FILE_BYTES
            data = b"" if too_big else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
        if too_big or len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if data.startswith(b"SQLite format 3\0"):
            raise ValueError("this is a SQLite database. If it is a store, name a conversation in it instead")
        return Recording.from_export(data) if data.startswith(EXPORT_MAGIC) else _parse(data)
    except OSError as error:
        raise StateError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise StateError(f"{path}: {error}") from error
    except DamagedJournalError as error:
        raise DamagedJournalError(f"{path}: {error}") from error


def _parse(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"this is not UTF-8 text: {error}") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from error
    if not isinstance(value, dict | _Repeated):
        raise ValueError(
            f"expected a JSON object at the top level, found {_KINDS.get(type(value), 'a number')}"
        )
    _check(value, ())
    assert isinstance(value, dict)
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Repeated:
    mapping = dict(pairs)
    if len(mapping) == len(pairs):
        return mapping
    [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
    return _Repeated(key)


def _check(value: dict[str, Any] | list[Any] | _Repeated, path: tuple[str | int, ...]) -> None:
    if isinstance(value, _Repeated):
        raise StateError("this key appears twice, so one value would be lost", *path, value.key)
    if len(path) >= MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (dict, list, _Repeated)):
            _check(item, (*path, key))
