"""The arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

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


def is_config(team: str) -> bool:
    return team.lower().endswith(".json")


def is_address(location: str) -> bool:
    """Whether a store may be a URL or a `key=value` string. Never print one: it may hold a password."""
    return "://" in location or "=" in location
