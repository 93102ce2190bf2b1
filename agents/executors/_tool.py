from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from greenroom.runtime import CancellationToken

from .._code_blocks import CodeBlock
from ..tools import BaseTool
from ._base import CodeExecutor, SavedFiles


class CodeExecutionInput(BaseModel):
    code: str = Field(description="A whole Python script. Print whatever you need to see.")


class CodeExecutionResult(BaseModel):
    success: bool
    output: str


class PythonCodeExecutionTool(BaseTool[CodeExecutionInput, CodeExecutionResult]):
    """Lets a model run Python in `executor`. The model sees the output."""

    def __init__(self, executor: CodeExecutor) -> None:
        description = "Run a Python script and get what it prints."
        super().__init__(CodeExecutionInput, CodeExecutionResult, "CodeExecutor", description)
        self._executor, self.__files = executor, SavedFiles()

    async def run(
        self, args: CodeExecutionInput, cancellation_token: CancellationToken
    ) -> CodeExecutionResult:
        block = CodeBlock(args.code, "python")
        result = await self._executor.execute_code_blocks([block], cancellation_token)
        cancellation_token.raise_if_cancelled()
        output = self.__files.notice(result) + result.output
        return CodeExecutionResult(success=result.exit_code == 0, output=output)

    def _greenroom_keeps_state(self) -> bool:
        """Only a temporary folder needs remembering, so a tool with a `work_dir` may still be shared."""
        is_own = type(self).save_state_json is not PythonCodeExecutionTool.save_state_json
        return is_own or self._executor._greenroom_has_temporary_folder()

    async def save_state_json(self) -> Mapping[str, Any]:
        return self.__files.save()

    async def load_state_json(self, state: Mapping[str, Any]) -> None:
        self.__files.load(state)

    def return_value_as_string(self, value: CodeExecutionResult) -> str:
        return value.output if value.output or value.success else "The script failed and printed nothing."
