import pytest
from pydantic import BaseModel

from greenroom.agents.models import (
    AssistantMessage,
    ContextOverflowError,
    FunctionCall,
    Image,
    ModelRateLimitError,
    ModelRefusalError,
    ModelUnavailableError,
    OpenAIResponsesClient,
    RequestUsage,
    SystemMessage,
)
from support.model_calls import PIXEL, WEATHER, answered, ask, complete, streamed
from support.model_server import ModelServer, Raw

REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "hm"}],
    "encrypted_content": "opaque",
}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "get_weather", "arguments": "{}"}


def said(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}


def response(*output, **fields):
    body = {
        "status": "completed",
        "output": output,
        "usage": {"input_tokens": 5, "output_tokens": 3},
        **fields,
    }
    return lambda request: Raw(
        [{"type": f"response.{body['status']}", "response": body}] if request["stream"] else body
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_returns_with_its_call(stream):
    with ModelServer(
        response(REASONING, said("Checking."), CALL), response(REASONING, said("Sunny."))
    ) as server:
        client = server.client(OpenAIResponsesClient, reasoning={"effort": "low"})
        first = await complete(client, stream, tools=[WEATHER], tool_choice=WEATHER)
        assert (first.finish_reason, first.thought) == ("function_calls", "Checking.")
        history = [*ask(), *answered(first.content, "sun", first.thought)]
        second = await complete(client, stream, history, tools=[WEATHER], tool_choice="none")
    assert (second.content, second.thought, client.total_usage()) == ("Sunny.", "hm", RequestUsage(10, 6))
    assert server.requests[1]["store"] is False
    assert server.requests[1]["input"] == [
        {"role": "user", "content": "user said:\nhi"},
        REASONING,
        said("Checking."),
        CALL,
        {"type": "function_call_output", "call_id": "c1", "output": "sun"},
    ]


async def test_images_structured_output_and_another_clients_history():
    class Answer(BaseModel):
        colour: str

    history = [
        SystemMessage(content="Be brief."),
        *ask([Image.from_base64(PIXEL)]),
        *answered(
            [FunctionCall("1", "{}", "look", {"chat_call": {"extra_content": {}}})], thought="Looking."
        ),
        AssistantMessage(content="Red.", source="bot"),
    ]
    cut = response(said("{"), status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    with ModelServer(cut) as server:
        client = server.client(OpenAIResponsesClient, text={"verbosity": "low"})
        assert (await client.create(history, json_output=Answer)).finish_reason == "length"
    (body,) = server.requests
    assert body["input"][1]["content"][1]["image_url"].endswith(PIXEL)
    assert body["input"][2] == {"role": "assistant", "content": "Looking."}
    assert (body["text"]["verbosity"], body["text"]["format"]["name"]) == ("low", "Answer")


async def test_deltas_are_streamed():
    events = [
        {"type": "response.reasoning_summary_text.delta", "delta": "hm"},
        *({"type": "response.output_text.delta", "delta": delta} for delta in "ab"),
        {"type": "response.output_item.done", "item": said("ab")},
        {"type": "response.completed", "response": {"output": []}},
    ]
    with ModelServer(Raw(events)) as server:
        chunks, result = await streamed(server.client(OpenAIResponsesClient))
    assert (chunks, result.content, result.thought) == (["<think>hm", "</think>", "a", "b"], "ab", "hm")


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (response({**said(""), "content": [{"type": "refusal", "refusal": "No"}]}), ModelRefusalError),
        (
            response(status="failed", error={"code": "rate_limit_exceeded", "message": "Wait"}),
            ModelRateLimitError,
        ),
        (
            Raw([{"type": "error", "code": "context_length_exceeded", "message": "Long"}]),
            ContextOverflowError,
        ),
        (Raw([{"type": "response.output_text.delta", "delta": "a"}]), ModelUnavailableError),
    ],
)
async def test_failures(reply, kind):
    with ModelServer(reply) as server, pytest.raises(kind):
        await streamed(server.client(OpenAIResponsesClient))
