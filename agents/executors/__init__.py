"""Running the code that a model writes."""

from typing import TYPE_CHECKING, Any

from ._base import CodeBlock, CodeExecutor, CodeResult, CommandLineCodeResult
from ._functions import (
    Alias,
    FunctionWithRequirements,
    FunctionWithRequirementsStr,
    Import,
    ImportFromModule,
    with_requirements,
)
from ._local import LocalCommandLineCodeExecutor
from ._sandbox import SandboxedCodeExecutor

if TYPE_CHECKING:
    from ._tool import CodeExecutionInput, CodeExecutionResult, PythonCodeExecutionTool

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


def __getattr__(name: str) -> Any:
    # Tools import messages, which import this package, so the tool's names load on first use.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _tool

    return getattr(_tool, name)
