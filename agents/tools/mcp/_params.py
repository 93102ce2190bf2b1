"""Where an MCP server is. Times are in seconds."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field


class _Params(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid", hide_input_in_errors=True)


class StdioServerParams(_Params):
    """A program to start. It gets `env`, and only a few harmless variables of the host's."""

    component_risk: ClassVar[str] = "starts a program"

    type: Literal["StdioServerParams"] = "StdioServerParams"
    command: str
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] | None = Field(default=None, repr=False)
    cwd: str | Path | None = None
    encoding: str = "utf-8"
    encoding_error_handler: Literal["strict", "ignore", "replace"] = "replace"
    read_timeout_seconds: float = Field(default=5, gt=0)


class SseServerParams(_Params):
    """A server on the older HTTP transport."""

    type: Literal["SseServerParams"] = "SseServerParams"
    url: str
    headers: dict[str, Any] | None = Field(default=None, repr=False)
    timeout: float = Field(default=5, gt=0)
    sse_read_timeout: float = Field(default=300, gt=0)


class StreamableHttpServerParams(_Params):
    """`timeout` is for connecting and sending, and `sse_read_timeout` for an answer."""

    type: Literal["StreamableHttpServerParams"] = "StreamableHttpServerParams"
    url: str
    headers: dict[str, Any] | None = Field(default=None, repr=False)
    timeout: float = Field(default=30, gt=0)
    sse_read_timeout: float = Field(default=300, gt=0)
    terminate_on_close: bool = True


McpServerParams = Annotated[
    StdioServerParams | SseServerParams | StreamableHttpServerParams, Field(discriminator="type")
]
