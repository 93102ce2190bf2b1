"""Everything that a command prints passes through here, so that a terminal obeys none of it."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

from rich.cells import cell_len, set_cell_size

from greenroom.runtime import AgentId

from .._printable import printable


def say(text: str) -> None:
    print(printable(text))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(set_cell_size, row, widths)).rstrip())


def without_empty(rows: Sequence[Sequence[str]], *, keep: int) -> list[Sequence[str]]:
    """A table, less the columns after the first few that have only their heading."""
    columns = [each for number, each in enumerate(zip(*rows, strict=True)) if number < keep or any(each[1:])]
    return list(zip(*columns, strict=True))


def note(text: str) -> None:
    """Tell the person something that is not the command's result."""
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, Exception):
        return {"type": type(value).__name__, "text": str(value)}
    if is_dataclass(value) and not isinstance(value, AgentId):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(plain, value))
    if isinstance(value, datetime):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def stdout_reserved(for_json: bool) -> AbstractContextManager[Any]:
    """In the block, what a team's own code prints goes to stderr if it would spoil the JSON."""
    return redirect_stdout(sys.stderr) if for_json else nullcontext()


def one_line(text: str) -> str:
    return text.replace("\n", r"\n")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
