"""Running the code that a model writes."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from .._code_blocks import CodeBlock, CodeResult, CommandLineCodeResult
from .._requirements import (
    Alias,
    FunctionWithRequirements,
    FunctionWithRequirementsStr,
    Import,
    ImportFromModule,
    with_requirements,
)
from ._base import CodeExecutor

if TYPE_CHECKING:
    from ._local import LocalCommandLineCodeExecutor
    from ._sandbox import SandboxedCodeExecutor
    from ._tool import CodeExecutionInput, CodeExecutionResult, PythonCodeExecutionTool
else:
    __getattr__, __dir__ = load_on_use(__name__, "._local", "._sandbox", "._tool")

__all__ = [
    "Alias",
    "CodeBlock",
    "CodeExecutionInput",
    "CodeExecutionResult",
    "CodeExecutor",
    "CodeResult",
    "CommandLineCodeResult",
    "FunctionWithRequirements",
    "FunctionWithRequirementsStr",
    "Import",
    "ImportFromModule",
    "LocalCommandLineCodeExecutor",
    "PythonCodeExecutionTool",
    "SandboxedCodeExecutor",
    "with_requirements",
]
