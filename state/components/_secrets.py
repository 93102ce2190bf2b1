"""Keeps secrets out of a dumped config, and takes the masks out of one that is loaded."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ._model import ComponentModel, ConfigError
from ._trust import is_trusted

MASK = "**********"  # as pydantic writes a SecretStr
MAX_DEPTH = 100
MAX_VALUES = 1_000_000

Path = tuple[str | int, ...]

_NAME = (
    r"(?:(?:api|access|account|private|secret|subscription)[-_]?keys?|passw(?:or)?d|secret|credentials?"
    r"|authorization|(?<!stop_)(?<!eos_)(?<!bos_)(?<!pad_)(?<!max_)token)"
)
_SECRET = re.compile(rf"{_NAME}$", re.IGNORECASE)
_SECRET_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|credential|session|sig|jwt", re.IGNORECASE)
_IN_URL = re.compile(rf"^[\w+]+://(?:[^\s/@]*:[^\s/@]+@|\S*[?&](?:[\w-]*{_NAME}|key|sig)=)", re.IGNORECASE)
_IN_COMMAND = re.compile(rf"(?:^| )-[\w-]*{_NAME} [^-]|{_NAME}[=:]|\bBearer ", re.IGNORECASE)


def mask(data: Any, within: str = "") -> Any:
    """A copy with a mask for each secret. One that is only part of a setting makes the dump refuse."""
    if isinstance(data, str) and _IN_URL.match(data):
        raise ConfigError("this URL holds a password or a key: pass that in a header or in env instead")
    if isinstance(data, list):
        if within == "args" and _IN_COMMAND.search(" ".join(each for each in data if isinstance(each, str))):
            raise ConfigError("these arguments hold a password or a key: pass that in env instead")
        return [_mask_at(index, each, within) for index, each in enumerate(data)]
    if isinstance(data, dict):
        return {
            key: MASK if _is_secret(key, data, within) else _mask_at(key, each, key)
            for key, each in data.items()
        }
    return data


def _mask_at(place: str | int, data: Any, within: str) -> Any:
    with ConfigError.at(place):
        return mask(data, within)


def _is_secret(key: str, holder: dict[str, Any], within: str) -> bool:
    value = holder[key]
    if not value or not all(isinstance(each, str) for each in (value if type(value) is list else [value])):
        return False
    if within == "env" or (within.endswith(("headers", "query")) and _SECRET_HEADER.search(key)):
        return True
    return bool(_SECRET.search(key)) and "logprob" not in holder  # there, a token is a piece of text


class Unmasker:
    """Copies a config as if its masked values were absent. `absent` says where they were."""

    def __init__(self) -> None:
        self.absent: list[Path] = []
        self._values = 0

    def copy(self, data: Any, path: Path = ()) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"the config holds more than the limit of {MAX_VALUES:,} values")
        if len(path) > MAX_DEPTH:
            raise ConfigError(f"the config is nested deeper than the limit of {MAX_DEPTH}", *path[:6])
        if isinstance(data, list | tuple):
            return list(self._entries(dict(enumerate(data)), path).values())
        if isinstance(data, Mapping | ComponentModel):
            return self._entries(dict(data), path)
        return data

    def _entries(self, entries: dict[Any, Any], path: Path) -> dict[Any, Any]:
        kept = {}
        for key, value in entries.items():
            if not (isinstance(value, str) and value == MASK):
                kept[key] = self.copy(value, (*path, key))
            elif path[-1:] == ("env",) and is_trusted.get() and key in os.environ:
                kept[key] = os.environ[key]  # a child process is not given the host's variables
            else:
                self.absent.append((*path, key))
        return kept
