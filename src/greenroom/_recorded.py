"""Records or replays the conversations of one test."""

import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from greenroom.agents import Task, TaskResult, task_messages
from greenroom.state import Approval, DivergenceError, Recording, open_store
from greenroom.teams import BaseGroupChat, Conversation, replay

from ._replace import replace_file

Answer = str | bool | Approval

_AGAIN = "If that is meant, record it again with --greenroom-record=all."


class Recorded:
    def __init__(self, folder: Path, test: str, mode: str | None) -> None:
        name = re.sub(r"[^\w-]+", "-", test).strip("-")[:100]
        self._stem = folder / (name if name == test else f"{name}-{zlib.crc32(test.encode()):08x}")
        self._mode, self._calls = mode, 0

    async def __call__(
        self,
        team: BaseGroupChat,
        *tasks: Task,
        answers: Sequence[Answer] = (),
        context: Mapping[str, Any] | None = None,
    ) -> TaskResult:
        """Give `team` each task in turn, and the next of `answers` whenever it asks."""
        __tracebackhide__ = True
        if not tasks:
            raise TypeError("Give the team at least one task")
        self._calls += 1
        path = Path(f"{self._stem}{f'.{self._calls}' * (self._calls > 1)}.journal")
        script = _script(tasks, answers, context)
        if self._mode == "all" or (self._mode == "missing" and not path.exists()):
            messages, recording = await _record(team, tasks, list(answers), context)
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, recording.export())
            return TaskResult(messages=messages, stop_reason=recording.reason)
        if not path.exists():
            give_up = pytest.skip if os.environ.get("CI", "").lower() in ("", "0", "false") else pytest.fail
            give_up(f"There is no recording {path}. Make it with --greenroom-record=missing.")
        recording = Recording.from_export(path.read_bytes())
        for what, on_record in _script_of(recording).items():
            if on_record != script[what]:
                pytest.fail(f"The recording has the {what} {on_record!r}, not {script[what]!r}. {_AGAIN}")
        try:
            result = await replay(team, recording)
        except DivergenceError as error:
            raise pytest.fail.Exception(f"{error}\n{_AGAIN}", pytrace=False) from None
        for change in result.model_changes:
            warnings.warn(f"{path.name} is of another model: {change.cause}", stacklevel=2)
        return TaskResult(messages=result.messages, stop_reason=recording.reason)


async def _record(
    team: BaseGroupChat, tasks: Sequence[Task], answers: list[Answer], context: Mapping[str, Any] | None
) -> tuple[list[Any], Recording]:
    messages: list[Any] = []
    async with open_store(":memory:") as store:
        async with Conversation(team, store, "test", context=context) as chat:
            for task in tasks:
                messages += (await chat.run(task=task)).messages
                while chat.waiting and answers:
                    await chat.answer(chat.waiting[0].id, answers.pop(0))
                    messages += [] if chat.waiting else (await chat.resume()).messages
        if answers:
            pytest.fail(f"The team never asked for the answers {answers!r}")
        return messages, await store.read("test")


def _script(tasks: Sequence[Task], answers: Sequence[Answer], context: Any) -> dict[str, Any]:
    """What the test gives the team. A replay takes these from the recording, so they must be the same."""
    given = [[_gist(message.dump()) for message in task_messages(task)] for task in tasks if task is not None]
    return {"tasks": given, "answers": list(map(_whole, answers)), "context": context or {}}


def _script_of(recording: Recording) -> dict[str, Any]:
    ends = (playback.turn_record.end for playback in recording.playbacks())
    given = [list(map(_gist, end["messages"])) for end in ends if end and end["kind"] == "task"]
    answers = [_whole(each.answer) for each in recording.answers]
    return {"tasks": given, "answers": answers, "context": recording.context or {}}


def _gist(message: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(message[field] for field in ("source", "content", "target") if field in message)


def _whole(answer: Any) -> Any:
    return Approval(answer) if isinstance(answer, bool) else answer
