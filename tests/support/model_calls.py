"""Small things that the tests of model clients share."""

from greenroom.agents.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    UserMessage,
)

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def ask(text="hi"):
    return [UserMessage(content=text, source="user")]


def answered(calls, output="done", thought=None):
    """The history that follows a reply with tool calls, as it would be after a save and a load."""
    request = AssistantMessage(content=calls, thought=thought, source="bot")
    results = [FunctionExecutionResult(content=output, name=call.name, call_id=call.id) for call in calls]
    return [
        AssistantMessage.model_validate_json(request.model_dump_json()),
        FunctionExecutionResultMessage(content=results),
    ]


async def streamed(client, messages=None, **options):
    *chunks, result = [item async for item in client.create_stream(messages or ask(), **options)]
    return chunks, result


async def complete(client, stream, messages=None, **options):
    if stream:
        return (await streamed(client, messages, **options))[1]
    return await client.create(messages or ask(), **options)
