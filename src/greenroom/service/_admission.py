"""Whether a run may start, judged by the journal alone, so that every replica judges alike."""

import hashlib
from uuid import uuid4

from fastapi import HTTPException

from greenroom.agents.messages import TextMessage

from ._readings import Reading
from ._teams import Teams

_REQUEST = "request"


def task_message(id: str, text: str, key: str | None) -> TextMessage:
    """A task that carries its idempotency key into the journal. A fork's copy of it will not match."""
    request = uuid4().hex if key is None else hashlib.sha256(f"{id}\n{key}".encode()).hexdigest()[:32]
    return TextMessage(source="user", content=text, metadata={_REQUEST: request})


def admit(reading: Reading | None, teams: Teams, team: str, task: TextMessage | None) -> bool:
    """False if this very task is in the journal already. Raises if the run is refused."""
    if reading is None:
        if task is None:
            raise HTTPException(404, "There is no such conversation to carry on. A new one needs a task.")
        return True
    if teams.find(label := reading.summary["team"]) != team:
        raise HTTPException(409, f"The conversation belongs to the team {label!r}")
    if task is not None:
        for shown in reversed(reading.recording.transcript):
            if shown.message.get("metadata") == task.metadata:
                if shown.message.get("content") != task.content:
                    raise HTTPException(422, "This Idempotency-Key was used for a different task")
                return False
    if reading.summary["status"] == "running":
        raise HTTPException(409, "The conversation is running. Wait for it, or cancel it.")
    if reading.summary["status"] == "waiting":
        raise HTTPException(409, "The conversation is waiting. Answer its asks, or cancel it.")
    return True
