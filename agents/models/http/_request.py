"""One call in no API's terms, checked, with its history in the form that its provider takes."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic import BaseModel

from .._encoding import ascii_name, call_arguments, wire_name
from .._image import Image
from .._info import ModelInfo
from .._profiles import Profile
from .._types import CreateResult, JsonOutput, LLMMessage, SystemMessage, ToolSchema
from ._schemas import argument_aliases, plain_schema, with_aliases


@dataclass(frozen=True)
class Request:
    """`options` are the client's settings, with the call's on top."""

    messages: Sequence[LLMMessage]
    tools: list[ToolSchema]
    tool_choice: str | ToolSchema
    json_output: JsonOutput
    options: dict[str, Any]
    stream: bool


def check_request(request: Request, info: ModelInfo) -> None:
    names = [tool["name"] for tool in request.tools]
    for name in names:
        if not name or ascii_name(name) != wire_name(ascii_name(name)):
            raise ValueError(f"The tool name {name!r} must be 1 to 64 letters, digits, '_' or '-'.")
    choice = request.tool_choice
    if isinstance(choice, str):
        if choice not in ("auto", "required", "none"):
            raise ValueError(f"tool_choice must be 'auto', 'required', 'none' or a tool, not {choice!r}.")
    elif choice["name"] not in names:
        raise ValueError(f"tool_choice names {choice['name']!r}, which is not among the tools.")
    output = request.json_output
    structured = isinstance(output, type) and issubclass(output, BaseModel)
    if not (structured or output is None or isinstance(output, bool)):
        raise ValueError(f"json_output must be a bool or a pydantic model class, not {output!r}.")
    lacking = {
        "function_calling": request.tools and not info["function_calling"],
        "json_output": output is True and not info["json_output"],
        "structured_output": structured and not info["structured_output"],
        "vision": not info["vision"] and any(map(has_image, request.messages)),
    }
    for ability, lacks in lacking.items():
        if lacks:
            raise ValueError(f"The call needs {ability}, which the client's model_info says the model lacks.")


def with_plain_tools(request: Request, profile: Profile) -> Request:
    """With names and schemas that the server takes. `restore_names` undoes it for the reply's calls."""

    def spelled(tool: ToolSchema) -> ToolSchema:
        name, plain = tool["name"], tool.copy()
        if not name.isascii():
            plain |= {"name": ascii_name(name), "description": f"{name}: {tool.get('description', '')}"}
        if "parameters" in tool:
            schema, rules = plain_schema(tool["parameters"])
            plain["parameters"] = cast(Any, with_aliases(schema) if profile.plain_argument_names else schema)
            if rules:
                plain["description"] = f"{plain.get('description', '')}\n{rules}".lstrip()
        return plain

    choice = request.tool_choice
    choice = choice if isinstance(choice, str) else spelled(choice)
    return replace(request, tools=list(map(spelled, request.tools)), tool_choice=choice)


def restore_names(result: CreateResult, request: Request) -> None:
    tools = {ascii_name(tool["name"]): tool for tool in request.tools}
    for call in () if isinstance(result.content, str) else result.content:
        if (tool := tools.get(call.name)) is None:
            continue
        call.name = tool["name"]
        aliases = argument_aliases(plain_schema(tool.get("parameters", {}))[0])
        names = {alias: name for name, alias in aliases.items()}
        if names and names.keys() & (given := json.loads(call_arguments(call))):
            arguments = {names.get(name, name): value for name, value in given.items()}
            call.arguments = json.dumps(arguments, ensure_ascii=False)


def has_image(message: LLMMessage) -> bool:
    return isinstance(message.content, list) and any(isinstance(part, Image) for part in message.content)


def conform(messages: Sequence[LLMMessage], profile: Profile, info: ModelInfo) -> Sequence[LLMMessage]:
    if profile.blank_text == "drop":
        messages = [message for message in messages if not _is_blank(message)]
    if profile.call_id:
        messages = list(_with_valid_ids(messages, profile.call_id))
    if not info.get("multiple_system_messages"):
        messages = _with_one_system_message(messages, at_start=profile.one_system_message)
    return messages


def _is_blank(message: LLMMessage) -> bool:
    parts = [message.content] if isinstance(message.content, str) else message.content
    return all(isinstance(part, str) and not part.strip() for part in parts)


def _with_one_system_message(messages: Sequence[LLMMessage], at_start: bool) -> Sequence[LLMMessage]:
    system = [m for m in messages if m.type == "SystemMessage"]
    if not system:
        return messages
    joined = system[0]
    if len(system) > 1:
        joined = SystemMessage(content="\n".join(m.content for m in system).rstrip())
    rest: list[LLMMessage] = [m for m in messages if m.type != "SystemMessage"]
    rest.insert(0 if at_start else messages.index(system[0]), joined)
    return rest


def _with_valid_ids(messages: Sequence[LLMMessage], pattern: str) -> Iterator[LLMMessage]:
    """Another provider's calls may be in the history, through a handoff or a fallback."""
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    for message in messages:
        if message.type == "AssistantMessage" and isinstance(message.content, list):
            renamed = {}
            for call in message.content:
                if call.id in seen or not re.fullmatch(pattern, call.id):
                    renamed[call.id] = hashlib.sha256(f"{len(seen)} {call.id!a}".encode()).hexdigest()[:9]
                seen.add(renamed.get(call.id, call.id))
            if renamed:
                calls = [replace(call, id=renamed.get(call.id, call.id)) for call in message.content]
                message = message.model_copy(update={"content": calls})
        elif message.type == "FunctionExecutionResultMessage" and renamed:
            results = [
                result.model_copy(update={"call_id": renamed.get(result.call_id, result.call_id)})
                for result in message.content
            ]
            message = message.model_copy(update={"content": results})
        yield message
