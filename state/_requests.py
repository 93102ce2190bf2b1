"""The id under which a host's task enters a journal, so that it does so once."""

from collections.abc import Sequence
from typing import Any

from ._snapshot import dump_item
from .steps._index import digest
from .steps._log import Record

REQUEST = "request"  # in the metadata of a task's first message


def request_of(task: Sequence[Any]) -> Record:
    """The field for the task's record, if it has an id. `task` holds messages or their dumps."""
    first = {} if not task else task[0] if type(task[0]) is dict else vars(task[0])
    if not (id := first.get("metadata", {}).get(REQUEST)):
        return {}
    return {"request": [id, digest([dump_item(message).get("content") for message in task])]}
