"""`export` and `import`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from greenroom.state import Recording, TeamParts, open_store, read_file

from .._replace import replace_file
from ._options import DEFAULT_STORE, Location
from ._output import say
from ._sources import is_database, read_source


async def export(
    source: Annotated[str, Argument(help="A conversation's id, or an exported conversation.")],
    file: Annotated[Path, Argument(help="The file to write.")],
    state: Annotated[bool, Option("--state", help="Write the TeamState as JSON, not the journal.")] = False,
    turn: Annotated[int | None, Option(min=0, metavar="N", help="With --state: after this turn.")] = None,
    keys: Annotated[Literal["id", "name"], Option(help="With --state: AutoGen loads `name`.")] = "id",
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    location: Location = DEFAULT_STORE,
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


async def import_file(
    file: Annotated[Path, Argument(help="A file that `export` wrote.")],
    id: Annotated[str | None, Option("--id", metavar="ID", help="By default, the id that it had.")] = None,
    location: Location = DEFAULT_STORE,
) -> None:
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
    saved = state if keys == "id" else TeamParts.split(state).by_name()
    try:
        text = json.dumps(saved, indent=2, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"An agent's state cannot be written as JSON: {error}") from error
    return f"{text}\n".encode(errors="backslashreplace")  # for a lone surrogate, that is JSON's escape
