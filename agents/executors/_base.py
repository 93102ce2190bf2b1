"""The interface of a code executor."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from functools import partial, wraps
from typing import Any, Self

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase, Step
from greenroom.state._internal import record

from .._call_log import note_call
from .._code_blocks import CodeBlock, CodeResult, CommandLineCodeResult
from .._overrides import wrap_overrides
from .._parts import Resource

_FILES_ARE_GONE = "This code ran in a new work folder. The files that earlier code saved are gone.\n"


class CodeExecutor(ABC, ComponentBase[Any], Resource):
    """In a conversation, every subclass's runs are recorded, with no code of its own."""

    component_type = "code_executor"
    component_risk = "runs the code that it is given"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls, execute_code_blocks=_recorded)

    def _greenroom_has_temporary_folder(self) -> bool:
        return False

    async def _greenroom_is_private(self) -> bool:
        """One user's code could read what another's had saved. A `work_dir` is shared by choice."""
        return self._greenroom_has_temporary_folder() or await super()._greenroom_is_private()

    @abstractmethod
    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        """Run the blocks in order, up to the first that fails."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None: ...

    @abstractmethod
    async def restart(self) -> None: ...

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


class SavedFiles:
    """Remembers which temporary folder an agent's code has saved files in, to tell its model once they go.

    The folder ends with its executor, and the agent's history outlives that in a saved state. So `folder`
    is saved beside the history. It is learned from results alone, which a replay reads back.
    """

    def __init__(self) -> None:
        self.folder: str | None = None

    def notice(self, result: CodeResult) -> str:
        """Take note of a run, and give the words that go before its output, if any."""
        folder, has_files = getattr(result, "temporary_folder", None), getattr(result, "left_files", False)
        are_gone = self.folder is not None and self.folder != folder
        self.folder = folder if has_files else None
        return _FILES_ARE_GONE if are_gone else ""

    def save(self) -> dict[str, str]:
        return {"files_in": self.folder} if self.folder else {}

    def load(self, state: Mapping[str, Any]) -> None:
        self.folder = state.get("files_in")


def _recorded(execute: Callable[..., Awaitable[CodeResult]]) -> Callable[..., Any]:
    @wraps(execute)
    async def wrapper(
        executor: CodeExecutor,
        code_blocks: list[CodeBlock],
        cancellation_token: CancellationToken,
        **options: Any,
    ) -> CodeResult:
        blocks = [asdict(block) for block in code_blocks]
        step = Step.begin("step", "execute_code_blocks", lambda: blocks)
        note = note_call("execute_code_blocks", json.dumps(blocks, ensure_ascii=False))
        note.started = bool(step and step.may_have_started)

        async def call() -> CodeResult:
            note.started = True
            with note.around():
                result = await execute(executor, code_blocks, cancellation_token, **options)
            if step:
                cancellation_token.raise_if_cancelled()  # a run that was cut short has no result to keep
            return result

        result = await record(step, call, _dump, _load, partial(CodeResult, 0))
        if not cancellation_token.is_cancelled():
            note.end(result.output, failed=bool(result.exit_code))
        return result

    return wrapper


def _dump(result: CodeResult) -> dict[str, Any]:
    record: dict[str, Any] = {"exit_code": result.exit_code, "output": result.output}
    if isinstance(result, CommandLineCodeResult):
        record["code_file"] = result.code_file
        if result.temporary_folder:
            record |= {"temporary_folder": result.temporary_folder, "left_files": result.left_files}
    return record


def _load(record: dict[str, Any]) -> CodeResult:
    return CommandLineCodeResult(**record) if "code_file" in record else CodeResult(**record)
