"""Tools that a model may call, and workbenches that hold them."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ..models import ParametersSchema, ToolSchema
from ._approval import NotApprovedError
from ._base import BaseStreamTool, BaseTool, BaseToolWithState, StreamTool, Tool
from ._errors import ToolError
from ._function import FunctionTool
from ._runner import AgentTool, TeamTool
from ._static import StaticStreamWorkbench, StaticWorkbench
from ._workbench import ImageResultContent, TextResultContent, ToolOverride, ToolResult, Workbench

if TYPE_CHECKING:
    from ._agent import (
        InvalidToolArgumentsException,
        ToolAgent,
        ToolException,
        ToolExecutionException,
        ToolNotFoundException,
        tool_agent_caller_loop,
    )
    from ._http import HttpTool
    from ._langchain import LangChainToolAdapter
else:
    __getattr__, __dir__ = load_on_use(__name__, "._agent", "._http", "._langchain")

__all__ = [
    "AgentTool",
    "BaseStreamTool",
    "BaseTool",
    "BaseToolWithState",
    "FunctionTool",
    "HttpTool",
    "ImageResultContent",
    "InvalidToolArgumentsException",
    "LangChainToolAdapter",
    "NotApprovedError",
    "ParametersSchema",
    "StaticStreamWorkbench",
    "StaticWorkbench",
    "StreamTool",
    "TeamTool",
    "TextResultContent",
    "Tool",
    "ToolAgent",
    "ToolError",
    "ToolException",
    "ToolExecutionException",
    "ToolNotFoundException",
    "ToolOverride",
    "ToolResult",
    "ToolSchema",
    "Workbench",
    "tool_agent_caller_loop",
]
