"""The arguments that several commands take."""

import json
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from greenroom.state import Status

DEFAULT_STORE = "runs.db"
STORE_VARIABLE = "GREENROOM_STORE"

Location = Annotated[
    str,
    Option("--store", envvar=STORE_VARIABLE, metavar="STORE", help="A SQLite file or a postgresql:// URL."),
]
Id = Annotated[str, Argument(metavar="ID", help="A conversation's id.")]
Source = Annotated[str, Argument(help="A conversation's id, an exported conversation or a state file.")]
TeamName = Annotated[str, Argument(help="module:factory, path/to/file.py:factory or config.json")]
Trusted = Annotated[bool, Option("--trusted", help="Let a config run code and import modules.")]
Until = Annotated[int | None, Option(min=0, metavar="N", help="Stop after this turn.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Edits = Annotated[list[str] | None, Option(metavar="ID=TEXT", help="Give a message another text first.")]
Where = Annotated[
    list[str] | None, Option("--where", metavar="NAME=VALUE", help="Only those with this label or field.")
]
Signal = Annotated[
    str | None,
    Option("--signal", metavar="NAME[=VALUE]", help="Send a signal. Its value is JSON, or else text."),
]

# For `replay` and `rerun`.
Sources = Annotated[
    list[str] | None, Argument(help="Conversations' ids, exports, states, or folders of those.")
]
Everything = Annotated[bool, Option("--all", help="Every conversation in the store.")]
OfTeam = Annotated[str | None, Option("--team", metavar="NAME", help="Those in the store of this team.")]
OfOwner = Annotated[str | None, Option(metavar="NAME", help="Those of this owner.")]
OfStatus = Annotated[Status | None, Option(help="Those with this status.")]
NewerThan = Annotated[str | None, Option(metavar="AGE", help="Those written within 45m, 12h or 2w, say.")]
OlderThan = Annotated[str | None, Option(metavar="AGE", help="Those last written before that.")]
Jobs = Annotated[int, Option(min=1, metavar="N", help="How many at once.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write a report as JUnit XML.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a report as one HTML page.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def read_age(text: str) -> timedelta:
    if not (age := re.fullmatch(r"([0-9]{1,8})([smhdw])", text)):
        raise ValueError(f"An age is a number and a unit, such as 90s, 45m, 12h or 30d, not {text!r}")
    return timedelta(**{_UNITS[age[2]]: int(age[1])})


def read_edits(edits: list[str] | None) -> dict[str, str]:
    if bad := [edit for edit in edits or () if "=" not in edit]:
        raise ValueError(f"An edit is a message's id, = and its new text, not {bad[0]!r}")
    return dict(edit.split("=", 1) for edit in edits or ())


def read_where(pairs: list[str] | None) -> dict[str, str]:
    if bad := [pair for pair in pairs or () if "=" not in pair]:
        raise ValueError(f"--where takes a name, = and a value, not {bad[0]!r}")
    if len(where := dict(pair.split("=", 1) for pair in pairs or ())) < len(set(pairs or ())):
        raise ValueError("--where has two values for one name, and nothing has both")
    return where


def read_signal(given: str) -> tuple[str, Any]:
    name, has_value, text = given.partition("=")
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text if has_value else None


def is_config(team: str) -> bool:
    return team.lower().endswith(".json")


def is_address(location: str) -> bool:
    """Whether a store may be a URL or a `key=value` string. Never print one: it may hold a password."""
    return "://" in location or "=" in location
