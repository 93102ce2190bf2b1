"""`export` and `import`."""

import json
from pathlib import Path
from typing import Any, Literal

from click import Choice, IntRange, argument, option

from greenroom.state import Recording, open_store, read_file

from .._replace import replace_file
from . import _options as options
from ._output import say
from ._sources import is_database, read_source


@argument("source", help="A conversation's id, or an exported conversation.")
@argument("file", type=options.PATH, help="The file to write.")
@option("--state", is_flag=True, help="Write the TeamState as JSON, not the journal.")
@option("--turn", type=IntRange(0), metavar="N", help="With --state: after this turn.")
@option("--keys", type=Choice(["id", "name"]), default="id", help="With --state: AutoGen loads `name`.")
@option("--force", is_flag=True, help="Replace the file if it exists.")
@options.store
async def export(
    source: str,
    file: Path,
    state: bool,
    turn: int | None,
    keys: Literal["id", "name"],
    force: bool,
    location: str,
) -> None:
    """Write a conversation, or its state at a turn, to one file. The file appears whole or not at all."""
    if not state and (turn is not None or keys != "id"):
        raise ValueError("--turn and --keys need --state. To export part of a journal, fork it first.")
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} is not a regular file")
    if file.exists() and is_database(file):
        raise ValueError(f"{file} is a database. To copy a conversation into a store, export and import it.")
    if file.exists() and not force:
        raise ValueError(f"{file} exists. Add --force to replace it.")
    recording = _recording(source, await read_source(source, location))
    try:
        replace_file(file, _encode(recording.state_at(turn), keys) if state else recording.export())
    except OSError as error:
        raise OSError(f"Cannot write {file}: {error.strerror}") from error
    say(f"Wrote {file}.")


@argument("file", type=options.PATH, help="A file that `export` wrote.")
@option("--id", metavar="ID", help="By default, the id that it had.")
@options.store
async def import_file(file: Path, id: str | None, location: str) -> None:
    """Add an exported conversation to a store."""
    recording = _recording(str(file), read_file(file))
    async with open_store(location) as store:
        await store.add(recording, to=id)
    say(f"Imported {id or recording.id}.")


def _recording(source: str, record: Recording | dict[str, Any]) -> Recording:
    if not isinstance(record, Recording):
        raise ValueError(f"{source}: this is JSON, not an exported conversation")
    return record


def _encode(state: dict[str, Any], keys: str) -> bytes:
    from greenroom.state import TeamParts  # it loads pydantic, which only --state needs

    saved = state if keys == "id" else TeamParts.split(state).by_name()
    try:
        text = json.dumps(saved, indent=2, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"An agent's state cannot be written as JSON: {error}") from error
    return f"{text}\n".encode(errors="backslashreplace")  # for a lone surrogate, that is JSON's escape
