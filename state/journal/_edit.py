"""The record with which a fork changes its past."""

from collections.abc import Mapping, Sequence

from .._edit import edit_message, edit_state
from .._patch import diff
from ..steps._log import Record
from ._recording import Recording


def edit_record(id: str, rows: Sequence[bytes], edits: Mapping[str, str]) -> Record:
    """A load, after `rows`, of their state with `edits`."""
    recording = Recording(id)
    recording._extend(rows)
    state = recording.state_at()
    said = [shown.message for shown in recording.transcript]
    patch = diff(state, edit_state(state, said, edits))
    contents = {m["id"]: edit_message(m, edits[m["id"]])["content"] for m in said if m["id"] in edits}
    return {"kind": "load", "messages": [], "stop": None, "patch": patch, "edits": contents}
