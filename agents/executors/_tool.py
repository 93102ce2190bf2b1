from pydantic import BaseModel, Field

from greenroom.runtime import CancellationToken

from .._code_blocks import CodeBlock
from ..tools import BaseTool
from ._base import CodeExecutor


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
        self._executor = executor

    async def run(
        self, args: CodeExecutionInput, cancellation_token: CancellationToken
    ) -> CodeExecutionResult:
        block = CodeBlock(args.code, "python")
        result = await self._executor.execute_code_blocks([block], cancellation_token)
        cancellation_token.raise_if_cancelled()
        return CodeExecutionResult(success=result.exit_code == 0, output=result.output)

    def return_value_as_string(self, value: CodeExecutionResult) -> str:
        return value.output if value.output or value.success else "The script failed and printed nothing."
