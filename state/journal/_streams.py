"""Values that grow from step to step, as a prompt or a tool's state does, are stored as patches."""

from typing import Any

from .._patch import apply, diff, outline
from ..steps._log import Record, StepLog
from ..steps._values import UNNAMED, prompt_summary
from ._format import Encoder


class Streams:
    """The latest prompt of each caller of a model, and the latest state of each tool, for each actor."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str, str], Any] = {}

    def write(self, record: Record, log: StepLog, encoder: Encoder) -> Record:
        """Encode a record, and move on to it if that succeeds. Gives it as a reader would have it."""
        if record["kind"] not in ("step", "cancel") or not (found := _growing(record)):
            encoder.add(record)
            return record
        field, value = found
        stream = _stream(field, record, log)
        stored = {**record, field: diff(self._latest.get(stream, {}), value)}
        if field == "prompt_patch":
            del stored["input"]
            record = {**record, "input": _known_by(record, value)}
        else:
            stored["value"] = {key: each for key, each in record["value"].items() if key != "state"}
        encoder.add(stored)
        self._latest[stream] = value
        return record

    def expand(self, record: Record, log: StepLog, *, whole: bool = False) -> Record:
        """Move on to a record that was read. Of its prompt, give the `whole`, or enough to know it by."""
        for field in "prompt_patch", "state_patch":
            if field in record:
                value = apply(self._latest.setdefault(_stream(field, record, log), {}), record[field])
                if field == "state_patch":
                    return {**record, "value": {**record["value"], "state": outline(value)}}
                return {**record, "input": outline(value) if whole else _known_by(record, value)}
        return record


def _growing(record: Record) -> tuple[str, Any] | None:
    if record.get("step") == "model":
        return "prompt_patch", record["input"]
    value = record.get("value")
    return (
        ("state_patch", value["state"]) if type(value) is dict and type(value.get("state")) is dict else None
    )


def _stream(field: str, record: Record, log: StepLog) -> tuple[str, str, str]:
    if "actor" in record:
        return field, record["actor"], record["name"]
    entry = log.entries[record["key"]]
    return field, entry.actor, entry.name


def _known_by(record: Record, prompt: Any) -> Any:
    return prompt_summary(prompt) if record["name"] == UNNAMED else {"tools": prompt["tools"][:]}
