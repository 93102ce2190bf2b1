"""Between MCP's types and ours."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from ..._inference import ask_model
from ...models import (
    AssistantMessage,
    ChatCompletionClient,
    Image,
    LLMMessage,
    ParametersSchema,
    SystemMessage,
    ToolSchema,
    UserMessage,
)
from ...models._encoding import wire_name
from .._workbench import ToolResult, result_of

if TYPE_CHECKING:
    from mcp import types


def tool_schema(tool: types.Tool) -> ToolSchema:
    """The server's own schema, under a name that model servers accept."""
    parameters = cast(ParametersSchema, {"type": "object", "properties": {}, **tool.input_schema})
    return ToolSchema(name=wire_name(tool.name), description=tool.description or "", parameters=parameters)


def tool_result(name: str, result: types.CallToolResult) -> ToolResult:
    return result_of(name, map(_part, blocks_of(result)), result.is_error)


def blocks_of(result: types.CallToolResult) -> list[types.ContentBlock]:
    from mcp import types

    if result.content or result.structured_content is None:
        return result.content
    return [types.TextContent(text=json.dumps(result.structured_content, ensure_ascii=False))]


def _part(block: Any) -> str | Image:
    if block.type == "text":
        return str(block.text)
    if block.type == "image":
        with suppress(ValueError):
            return Image.from_base64(block.data)
    return describe(block)


def describe(block: Any) -> str:
    """The block as JSON, without the bytes that no model could read as text."""
    exclude = {"data": True, "resource": {"blob"}}
    return str(block.model_dump_json(by_alias=True, exclude_none=True, exclude=exclude))


async def sample(
    client: ChatCompletionClient, context: object, request: types.CreateMessageRequestParams
) -> types.CreateMessageResult:
    """Answer a server's request for a model's reply. The client's own settings apply, not the server's."""
    from mcp import types

    prompt: list[LLMMessage] = [SystemMessage(content=request.system_prompt)] if request.system_prompt else []
    for message in request.messages:
        parts = [_part(block) for block in message.content_as_list]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if message.role == "assistant":
            prompt.append(AssistantMessage(content=text, source="assistant"))
        else:
            has_image = any(isinstance(part, Image) for part in parts)
            prompt.append(UserMessage(content=parts if has_image else text, source="user"))
    reply = await ask_model(client, prompt)
    return types.CreateMessageResult(
        role="assistant",
        content=types.TextContent(text=str(reply.content)),
        model=getattr(client, "model_name", None) or client.model_info["family"],
        stop_reason="maxTokens" if reply.finish_reason == "length" else "endTurn",
    )
