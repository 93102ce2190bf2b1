"""Finds the record that a command line names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from greenroom.state import Recording, StateError, StoreError, UnknownConversationError, open_store, read_file

from ._options import is_address


async def read_source(source: str, location: str) -> Recording | dict[str, Any]:
    """The content of the file `source` or, if there is none, the conversation with that id."""
    return (await read_source_and_queue(source, location))[0]


async def read_source_and_queue(source: str, location: str) -> tuple[Recording | dict[str, Any], int]:
    """The same, with the number of tasks that are queued behind that conversation's run."""
    if os.path.exists(source) and not os.path.isdir(source):
        return read_file(source), 0
    try:
        async with open_store(location, create=False) as store:
            return await store.read(source), (await store.queued([source])).get(source, 0)
    except UnknownConversationError:
        raise UnknownConversationError(f"There is no file or conversation {source!r}") from None
    except StoreError as error:
        if is_address(location) or os.path.exists(os.path.expanduser(location)):
            raise
        raise ValueError(f"There is no file {source!r}, and no store at {location}") from error


def is_database(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


@contextmanager
def faults_in(source: str) -> Iterator[None]:
    """Add the source's name to a fault in its state."""
    try:
        yield
    except StateError as error:
        raise StateError(f"{source}: {error}") from error
