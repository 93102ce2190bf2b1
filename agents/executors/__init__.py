"""Running the code that a model writes."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._base import CodeBlock, CodeExecutor, CodeResult, CommandLineCodeResult
from ._functions import (
    Alias,
    FunctionWithRequirements,
    FunctionWithRequirementsStr,
    Import,
    ImportFromModule,
    with_requirements,
)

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
