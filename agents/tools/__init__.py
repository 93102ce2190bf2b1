"""Tools that a model may call, and workbenches that hold them."""

from ..models import ParametersSchema, ToolSchema
from ._base import BaseStreamTool, BaseTool, BaseToolWithState, StreamTool, Tool
from ._function import FunctionTool
from ._recording import NotApprovedError
from ._runner import AgentTool, TeamTool
from ._static import StaticStreamWorkbench, StaticWorkbench
from ._workbench import ImageResultContent, TextResultContent, ToolOverride, ToolResult, Workbench

__all__ = [
    "AgentTool",
    "BaseStreamTool",
    "BaseTool",
    "BaseToolWithState",
    "FunctionTool",
    "ImageResultContent",
    "NotApprovedError",
    "ParametersSchema",
    "StaticStreamWorkbench",
    "StaticWorkbench",
    "StreamTool",
    "TeamTool",
    "TextResultContent",
    "Tool",
    "ToolOverride",
    "ToolResult",
    "ToolSchema",
    "Workbench",
]
