"""Keeps secrets out of a dumped config, and takes the masks out of one that is loaded."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, SecretStr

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
_URL_SECRETS = re.compile(r"^([\w+]+://)(?:[^/]*@)?([^?#]*).*", re.DOTALL)
_IN_COMMAND = re.compile(rf"(?:^| )-[\w-]*{_NAME} [^-]|{_NAME}[=:]|\bBearer ", re.IGNORECASE)


class Masked(str):
    """The mask, to whatever prints, encodes or pickles it. Only a load in this process sees the secret."""

    secret: Any

    def __new__(cls, secret: Any) -> Self:
        self = super().__new__(cls, MASK)
        self.secret = secret
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (MASK,)


def keep_secrets(data: Any, live: Any) -> Any:
    """`data` is `live` as JSON. Give it back the secrets that this took out."""
    if isinstance(live, SecretStr | Masked) and data == MASK:
        return live if isinstance(live, Masked) else Masked(live.get_secret_value())
    if isinstance(data, dict) and isinstance(live, Mapping | BaseModel):
        fields = dict(live)
        return {key: keep_secrets(each, fields.get(key)) for key, each in data.items()}
    if isinstance(data, list) and isinstance(live, list | tuple) and len(data) == len(live):
        return list(map(keep_secrets, data, live))
    return data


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
            key: Masked(each) if _is_secret(key, data, within) else _mask_at(key, each, key)
            for key, each in data.items()
        }
    return data


def without_secrets(data: Any, within: str = "") -> Any:
    """A copy for a record, from which no secret can be had back."""
    if isinstance(data, str):
        return _URL_SECRETS.sub(r"\1\2", data) if re.match(r"[\w+]+://", data) else data
    if isinstance(data, list):
        return [without_secrets(each, within) for each in data]
    if isinstance(data, dict):
        return {
            key: MASK if _is_secret(key, data, within) else without_secrets(each, key)
            for key, each in data.items()
        }
    return data


def _mask_at(place: str | int, data: Any, within: str) -> Any:
    with ConfigError.at(place):
        return mask(data, within)


def _is_secret(key: str, holder: dict[str, Any], within: str) -> bool:
    value = holder[key]
    if isinstance(value, str) and value == MASK:
        return False
    if not value or not all(isinstance(each, str) for each in (value if type(value) is list else [value])):
        return False
    if within == "env" or (within.endswith(("headers", "query")) and _SECRET_HEADER.search(key)):
        return True
    return bool(_SECRET.search(key)) and "logprob" not in holder  # there, a token is a piece of text


class Unmasker:
    """Copies a config with the secrets that it still holds. `absent` says where the other masks were."""

    def __init__(self) -> None:
        self.absent: list[Path] = []
        self._values = 0
        self._incomplete: dict[int, object] = {}

    def lost_secret(self, copied: object) -> bool:
        """Whether a secret is absent from this part of the copy, at any depth."""
        return id(copied) in self._incomplete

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
        kept, absent_before = {}, len(self.absent)
        for key, value in entries.items():
            if isinstance(value, Masked):
                kept[key] = value.secret
            elif not (isinstance(value, str) and value == MASK):
                kept[key] = self.copy(value, (*path, key))
            elif path[-1:] == ("env",) and is_trusted.get() and key in os.environ:
                kept[key] = os.environ[key]  # a child process is not given the host's variables
            else:
                self.absent.append((*path, key))
        if len(self.absent) > absent_before:
            self._incomplete[id(kept)] = kept
        return kept
