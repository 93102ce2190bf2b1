"""The arguments that several commands take."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from click import Choice, IntRange, argument, option

from greenroom.state import Status

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_STORE = "runs.db"
STORE_VARIABLE = "GREENROOM_STORE"

PATH = click.Path(path_type=Path)
STATUS = Choice(get_args(Status))

store_option = partial(
    option,
    "--store",
    "location",
    envvar=STORE_VARIABLE,
    show_envvar=True,
    metavar="STORE",
    help="A SQLite file or a postgresql:// URL.",
)
store = store_option(default=DEFAULT_STORE)
conversation = argument("id", help="A conversation's id.")
team = argument("team", help="module:factory, path/to/file.py:factory or config.json")
trusted = option("--trusted", is_flag=True, help="Let a config run code and import modules.")
until = option("--until", type=IntRange(0), metavar="N", help="Stop after this turn.")
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
edit = option("--edit", multiple=True, metavar="ID=TEXT", help="Give a message another text first.")
where = option("--where", multiple=True, metavar="NAME=VALUE", help="Only those with this label or field.")
signal = option("--signal", metavar="NAME[=VALUE]", help="Send a signal. Its value is JSON, or else text.")
upgrade = option(
    "--upgrade", metavar="FUNCTION", help="module:function that mends a state which does not load."
)
actors = option(
    "--actors",
    metavar="FUNCTION",
    help="module:function that registers your actors on the runtime it is given.",
)

# For `serve` and `worker`.
nats = option(
    "--nats",
    envvar="GREENROOM_NATS",
    show_envvar=True,
    metavar="URL",
    help="Share conversations through this server.",
)
lease = option(
    "--lease", default=15.0, metavar="SECONDS", help="With --nats: when a silent worker's runs move."
)

# For `replay` and `rerun`.
jobs = option("--jobs", type=IntRange(1), default=8, metavar="N", help="How many at once.")
junit = option("--junit", type=PATH, metavar="FILE", help="Write a report as JUnit XML.")
html = option("--html", type=PATH, metavar="FILE", help="Write a report as one HTML page.")
_RECORDS = [
    argument("sources", nargs=-1, help="Conversations' ids, exports, states, or folders of those."),
    option("--all", "everything", is_flag=True, help="Every conversation in the store."),
    option("--team", "of_team", metavar="NAME", help="Those in the store of this team."),
    option("--owner", metavar="NAME", help="Those of this owner."),
    option("--status", type=STATUS, help="Those with this status."),
    option("--newer-than", metavar="AGE", help="Those written within 45m, 12h or 2w, say."),
    option("--older-than", metavar="AGE", help="Those last written before that."),
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def records(command: F) -> F:
    """Give a command the arguments that make a `Selection`."""
    for add in reversed(_RECORDS):
        command = add(command)
    return command


def read_age(text: str) -> timedelta:
    if not (age := re.fullmatch(r"([0-9]{1,8})([smhdw])", text)):
        raise ValueError(f"An age is a number and a unit, such as 90s, 45m, 12h or 30d, not {text!r}")
    return timedelta(**{_UNITS[age[2]]: int(age[1])})


def read_edits(edits: Sequence[str]) -> dict[str, str]:
    if bad := [edit for edit in edits if "=" not in edit]:
        raise ValueError(f"An edit is a message's id, = and its new text, not {bad[0]!r}")
    return dict(edit.split("=", 1) for edit in edits)


def read_where(pairs: Sequence[str]) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"--where takes a name, = and a value, not {bad[0]!r}")
    if len(where := dict(pair.split("=", 1) for pair in pairs)) < len(set(pairs)):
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
