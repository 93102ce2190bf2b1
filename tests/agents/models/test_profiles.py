"""Each provider's rules, and what a client learns from a refusal."""

import json
import re

import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel, ValidationError

from greenroom.agents import AssistantAgent, OpenAIAgent
from greenroom.agents.messages import MultiModalMessage
from greenroom.agents.models import (
    AssistantMessage,
    FunctionCall,
    Image,
    ModelAuthenticationError,
    ModelRateLimitError,
    ModelRefusalError,
    ModelRequestError,
    OpenAIChatCompletionClient,
    OpenAIResponsesClient,
    SystemMessage,
    UserMessage,
)
from greenroom.agents.tools import FunctionTool
from support.model_calls import PIXEL, WEATHER, answered, ask, complete, streamed
from support.model_server import ModelServer, Raw, calls, error

PICTURE = ask(["Look:", Image.from_base64(PIXEL)])


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Verdict(BaseModel):
    answer: str


async def sent(model, messages, **call):
    with ModelServer("ok", allow=["reasoning_content"]) as server:
        await server.client(model=model).create(messages, **call)
    return server.requests[0]["messages"]


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "anthropic/claude-opus-5", "devstral-2", "qwen3:8b"])
async def test_the_speaker_is_in_the_text_and_the_user_has_the_last_word(model):
    history = [UserMessage(content="No.", source="legal"), AssistantMessage(content="Hm.", source="me")]
    messages = await sent(model, [*history, SystemMessage(content="Remember this.")])
    assert "legal said:\nNo." in [each["content"] for each in messages]
    assert messages[-1] == {"role": "user", "content": "Continue."}
    assert (await sent("gpt-4.1", history))[-1]["role"] == "assistant"


async def test_chinese_names_stay_apart():
    first, second = await sent(
        "gpt-4.1", [UserMessage(content="好", source=name) for name in ("销售", "法务")]
    )
    assert first["name"] != second["name"] and second["content"] == "法务 said:\n好"


async def test_mistral_takes_another_providers_history():
    call = FunctionCall("call_1", "{}", "look", {"chat_message": {"reasoning_content": "Hm."}})
    history = [*ask(), *answered([call]), *answered([call]), SystemMessage(content="Be brief.")]
    messages = await sent("mistral-large-latest", history)
    ids = [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    assert len(set(ids)) == 2 and all(re.fullmatch(r"[a-zA-Z0-9]{9}", each) for each in ids)
    assert messages[0]["role"] == "system" and "reasoning_content" not in str(messages)
    assert history[1].content[0].id == "call_1"


async def test_deepseek_gets_reasoning_with_every_reply():
    history = [*ask(), *answered([FunctionCall("1", "{}", "look")])]
    history += [AssistantMessage(content="Red.", thought="It is red.", source="bot"), *ask()]
    replies = [each for each in await sent("deepseek-v4-pro", history) if each["role"] == "assistant"]
    assert [each["reasoning_content"] for each in replies] == ["", "It is red."]


@pytest.mark.parametrize(
    "arguments", ['{"a": "cut', "[1]", '{"a": NaN}', '{"a": "\\ud83d"}', "[" * 100_000, ""]
)
async def test_a_malformed_call_is_not_sent_back_as_it_was(arguments):
    messages = await sent("m", [*ask("\ud83d"), *answered([FunctionCall("1", arguments, "no such.tool")])])
    assert messages[0]["content"] == "\ufffd"
    assert messages[1]["tool_calls"][0]["function"] == {"name": "no_such_tool", "arguments": "{}"}


async def test_a_model_known_to_lack_schemas_is_asked_in_words():
    assert not OpenAIChatCompletionClient("o3-mini").model_info["vision"]
    with ModelServer('{"answer": "42"}') as server:
        agent = AssistantAgent("a", server.client(model="gpt-4"), output_content_type=Verdict)
        assert (await agent.run(task="?")).messages[-1].content == Verdict(answer="42")
    (body,) = server.requests
    assert "response_format" not in body and '"required": ["answer"]' in body["messages"][-2]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("call", "complaint", "trace"),
    [
        ({"json_output": Verdict}, "This response_format type is unavailable now", "json_schema"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "tool_choice is not supported", ': "required"'),
    ],
)
async def test_a_refusal_is_remembered(call, complaint, trace, stream, caplog):
    with ModelServer(error(400, complaint), "a", "b") as server:
        client = server.client()
        info = dict(client.model_info)
        assert [(await complete(client, stream, **call)).content for _ in "ab"] == ["a", "b"]
    assert [trace in json.dumps(body) for body in server.requests] == [True, False, False]
    assert client.model_info == info and caplog.text.count("refused") == 1


async def test_a_fault_of_one_request_teaches_nothing():
    faults = [error(400, "Invalid schema"), error(400, "no schemas"), error(400, "Something else")]
    with ModelServer(*faults, "ok", error(400, "no schemas")) as server:
        client = server.client()
        for text in "Invalid schema", "Something else":
            with pytest.raises(ModelRequestError, match=text):
                await client.create(ask(), json_output=Verdict)
        await client.create(ask(), json_output=Verdict)
        assert "json_schema" in str(server.requests[-1])
        with pytest.raises(ModelRequestError, match="no schemas"):
            await server.client(model_info=client.model_info).create(ask(), json_output=Verdict)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_refused_picture_fails_the_call_and_the_advice_works(stream):
    with ModelServer(error(400, "image_url is only supported by some models"), "ok") as server:
        client = server.client()
        with pytest.raises(ModelRequestError, match=r"(?s)only supported.*vision=False"):
            await complete(client, stream, PICTURE)
        blind = server.client(model_info={**client.model_info, "vision": False})
        await AssistantAgent("a", blind).run(
            task=MultiModalMessage(content=PICTURE[0].content, source="user")
        )
    assert server.requests[-1]["messages"][-1]["content"] == "Look:\n<image>"


async def test_a_reply_that_was_asked_for_in_words_is_still_checked():
    with ModelServer(error(400, "no schemas"), "It is 42.") as server, pytest.raises(ValidationError):
        await AssistantAgent("a", server.client(), output_content_type=Verdict).run(task="?")


def message(phase, text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    fields = {"id": f"msg_{phase}", "role": "assistant", "status": "completed", "phase": phase}
    return {"type": "message", "content": content, **fields}


async def test_commentary_is_a_thought_and_returns_with_its_phase():
    output = [message("commentary", "Checking."), message("final_answer", "42.")]
    events = []
    for item in output:
        events.append({"type": "response.output_item.added", "item": item})
        events.append({"type": "response.output_text.delta", "delta": item["content"][0]["text"]})
    events.append({"type": "response.completed", "response": {"output": output}})
    with ModelServer(*[Raw(events)] * 3) as server:
        client = server.client(OpenAIResponsesClient)
        chunks, result = await streamed(client)
        assert ("".join(chunks), result.content) == ("<think>Checking.</think>42.", "42.")
        first, second = (AssistantAgent("a", client) for _ in "12")
        await first.run(task="?")
        await second.load_state(json.loads(json.dumps(await first.save_state())))
        await second.run(task="Again?")
    echoed = [(each["phase"], each["content"]) for each in server.requests[2]["input"][2:4]]
    assert echoed == [("commentary", "Checking."), ("final_answer", "42.")]


async def test_a_call_that_has_left_its_reasoning_behind_drops_its_id():
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}]
    output += [{"type": "function_call", "id": f"fc_{n}", "call_id": n, "name": "f"} for n in "12"]
    with ModelServer(Raw({"output": output}), Raw({"output": []})) as server:
        client = server.client(OpenAIResponsesClient)
        await client.create([*ask(), *answered((await client.create(ask())).content[1:])])
    assert server.requests[1]["input"][1] == {
        "type": "function_call",
        "call_id": "2",
        "name": "f",
        "arguments": "{}",
    }


async def test_a_hosted_tool_that_wants_approval_is_no_empty_answer():
    asked = {"type": "mcp_approval_request", "id": "1", "name": "ask", "server_label": "wiki"}
    with ModelServer(Raw({"output": [asked]})) as server:
        async with AsyncOpenAI(base_url=server.url, api_key="test") as sdk:
            with pytest.raises(ModelRequestError, match=r"'wiki'.*require_approval"):
                await OpenAIAgent("a", "", sdk, "m", "Help.").run(task="Go")


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Raw({"error": {"code": "bio_policy", "message": "Flagged."}}), ModelRefusalError),
        (Raw({"error": {"code": "invalid_image", "message": "Not valid."}}), ModelRequestError),
        (error(400, "API key not valid. Please pass a valid API key."), ModelAuthenticationError),
        (error(403, "This model requires moderation and your input was flagged"), ModelRefusalError),
        (error(402, "Insufficient credits"), ModelRateLimitError),
    ],
)
async def test_each_providers_error_has_its_class(reply, kind):
    with ModelServer(reply) as server, pytest.raises(kind):
        await server.client().create(ask())


async def test_a_strict_tool_closes_every_object():
    class Address(BaseModel):
        city: str
        floor: int | None = None

    def ship(to: list[Address]) -> str:
        return to[0].city

    def tag(labels: dict[str, str]) -> None: ...

    with ModelServer(calls(("ship", {"to": [{"city": "Oslo", "floor": None}]}))) as server:
        agent = AssistantAgent("a", server.client(), tools=[FunctionTool(ship, "Ships.", strict=True)])
        assert (await agent.run(task="Go")).messages[-1].content == "Oslo"
    address = server.requests[0]["tools"][0]["function"]["parameters"]["properties"]["to"]["items"]
    assert (address["additionalProperties"], address["required"]) == (False, ["city", "floor"])
    with pytest.raises(ValueError, match="can't take a dict"):
        _ = FunctionTool(tag, "Tags.", strict=True).schema
