"""Reads the files that users keep: saved states, which they may have edited, and exported conversations."""

import json
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

from ._errors import StateError
from ._journal._recording import EXPORT_MAGIC, Recording

MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 200


def read_file(path: str | PathLike[str]) -> dict[str, Any] | Recording:
    """The JSON object or the exported conversation in a file. A `StateError` names any fault."""
    try:
        with Path(path).open("rb") as file:
            too_big = Path(path).stat().st_size > MAX_FILE_BYTES
            data = b"" if too_big else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
        if too_big or len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return Recording.from_export(data) if data.startswith(EXPORT_MAGIC) else _parse(data)
    except OSError as error:
        raise StateError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise StateError(f"{path}: {error}") from error


def _parse(data: bytes) -> dict[str, Any]:
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_NESTING}")
    try:
        value = json.loads(data, object_pairs_hook=_unique)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8 text: save the file as UTF-8 JSON") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {_explain(error)}") from error
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, found {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in members if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object, so one value would be lost")
    return mapping


def _explain(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not rest or error.msg.startswith("Unterminated"):
        return "the file is cut short" if before else "the file is empty"
    if rest.startswith(("//", "/*", "#")):
        return "JSON does not allow comments"
    if (before.endswith(",") and rest[0] in "]}") or "trailing comma" in error.msg:
        return "JSON does not allow a comma before a closing bracket"
    return f"not valid JSON: {error.msg.removesuffix(' at')}"
