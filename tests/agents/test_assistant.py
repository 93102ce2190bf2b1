import anyio
import pytest
from pydantic import BaseModel, ValidationError

from greenroom.agents import AssistantAgent, Handoff, Response
from greenroom.agents.memory import ListMemory, MemoryContent
from greenroom.agents.messages import MultiModalMessage, TextMessage
from greenroom.agents.models import ContextOverflowError, Image, ReplayChatCompletionClient
from greenroom.runtime import CancellationToken
from greenroom.state import StateError
from support.chat import Gate, Model, assistant, calls, kinds, reply, said, through_json, token_error
from support.model_calls import PIXEL


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


ADD = ("add", {"a": 1, "b": 2})


class Order(BaseModel):
    item: str


async def test_the_default_prompt_asks_for_the_stop_word():
    model = Model("hello")
    result = await AssistantAgent("a", model).run(task="hi")
    assert (said(result), result.stop_reason) == (["hi", "hello"], None)
    assert "TERMINATE" in model.prompts[0][0]


async def test_a_stream_gives_memory_thought_calls_results_and_reply_in_order():
    memory = ListMemory(memory_contents=[MemoryContent(content="metric", mime_type="text/plain")])
    agent = assistant("a", calls(ADD, ADD, thought="hm"), tools=[add], memory=[memory])
    *items, result = [item async for item in agent.run_stream(task="sum")]
    assert kinds(items) == [
        "TextMessage",
        "MemoryQueryEvent",
        "ThoughtEvent",
        "ToolCallRequestEvent",
        "ToolCallExecutionEvent",
        "ToolCallSummaryMessage",
    ]
    assert (result.messages, items[-1].content) == (items, "3\n3")
    assert "metric" in agent.model.prompts[0][1]


async def test_chunks_precede_their_message_and_are_not_kept():
    agent = assistant("a", "one two", model_client_stream=True)
    first, second, message, result = [i async for i in agent.run_stream(task="x", output_task_messages=False)]
    assert (first.content + second.content, first.full_message_id) == ("one two", message.id)
    assert result.messages == [message]


async def test_on_messages_stream_ends_with_the_response():
    agent = assistant("a", calls(ADD), "3 it is", tools=[add], reflect_on_tool_use=True)
    *events, response = [item async for item in agent.on_messages_stream([], CancellationToken())]
    assert isinstance(response, Response)
    assert (response.inner_messages, response.chat_message.content) == (events, "3 it is")
    assert [call["tool_choice"] for call in agent.model.create_calls] == ["auto", "none"]


@pytest.mark.parametrize(("limit", "last"), [(1, "3"), (2, "3"), (3, "done"), (9, "done")])
async def test_tool_rounds_end_at_text_or_the_limit(limit, last):
    agent = assistant("a", calls(ADD), calls(ADD), "done", tools=[add], max_tool_iterations=limit)
    assert said(await agent.run(task="go"))[-1] == last
    assert len(agent.model.prompts) == min(limit, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"tool_call_summary_format": "{tool_name}={result}"},
        {"tool_call_summary_formatter": lambda call, result: f"{call.name}={result.content}"},
    ],
)
async def test_the_summary_can_be_formatted(options):
    assert said(await assistant("a", calls(ADD), tools=[add], **options).run()) == ["add=3"]


async def test_calls_run_at_once_and_results_keep_their_order():
    gate = Gate()

    async def first() -> str:
        await gate()
        return "first"

    async def second() -> str:
        gate.open()
        return "second"

    agent = assistant("a", calls(("first", {}), ("second", "")), tools=[first, second])
    assert said(await agent.run()) == ["first\nsecond"]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (("add", "{"), "Error: Expecting"),
        (("add", "[1]"), "JSON object"),
        (("add", "[" * 100_000), "Error: "),
        (("add", {"a": 1}), "Field required"),
        (("nope", {}), "tool 'nope' not found"),
        (("fail", {}), "no luck"),
    ],
    ids=["json", "list", "deep", "arguments", "unknown", "raises"],
)
async def test_a_bad_call_goes_back_to_the_model_as_an_error(call, text):
    def fail():
        raise OSError("no luck")

    result = await assistant("a", calls(call, ADD), tools=[add, fail]).run()
    bad, good = result.messages[-1].results
    assert (bad.is_error, good.is_error) == (True, False)
    assert text in bad.content


async def test_structured_output():
    agent = assistant(
        "a", '{"item": "tea"}', "{}", output_content_type=Order, output_content_type_format="one {item}"
    )
    [message] = (await agent.run()).messages
    assert (message.content, message.to_text()) == (Order(item="tea"), "one tea")
    with pytest.raises(ValidationError):
        await agent.run()


async def test_images_are_saved_and_hidden_from_a_model_that_cannot_see():
    task = MultiModalMessage(content=["look", Image.from_base64(PIXEL)], source="user")
    seeing, model = assistant("a", "ok"), Model("ok", "ok", vision=False)
    await seeing.run(task=task)
    blind = AssistantAgent("a", model, system_message=None)
    await blind.load_state(through_json(await seeing.save_state()))
    assert await blind.save_state() == await seeing.save_state()
    await blind.run()
    assert isinstance(seeing.model.prompts[0][0][1], Image)
    await blind.run(task=task)
    assert model.prompts == [["look\n<image>", "ok"], ["look\n<image>", "ok", "ok", "look\n<image>"]]


async def test_a_handoff_carries_the_other_calls_to_its_target():
    handoffs = [Handoff(target="b", message="yours"), "c"]
    sender = assistant("a", calls(ADD, ("transfer_to_b", {})), tools=[add], handoffs=handoffs)
    message = (await sender.run()).messages[-1]
    assert (message.target, message.content) == ("b", "yours")
    receiver = assistant("b", reply("ok"))
    await receiver.run(task=message)
    [call], [result], text = receiver.model.prompts[0]
    assert (call.name, result.content, text) == ("add", "3", "yours")


@pytest.mark.parametrize("clear", [False, True])
async def test_a_task_given_again_after_a_failure_is_seen_once(clear):
    agent = assistant("a", ContextOverflowError("long"), "ok", "again")
    with pytest.raises(ContextOverflowError):
        await agent.run(task="go")
    if clear:
        await agent.model_context.clear()
    await agent.run(task="go")
    await agent.run(task="go")
    assert agent.model.prompts[1:] == [["go"], ["go", "ok", "go"]]


@pytest.mark.parametrize("streaming", [False, True])
async def test_cancelling_stops_every_tool_and_leaves_no_call_without_a_result(streaming):
    gates, token = [Gate(), Gate()], CancellationToken()

    async def wait(n: int):
        await gates[n]()

    async def cancel():
        await gates[1].reached.wait()
        token.cancel()

    agent = assistant("a", calls(("wait", {"n": 0}), ("wait", {"n": 1})), tools=[wait])
    async with anyio.create_task_group() as group:
        group.start_soon(cancel)
        with pytest.raises(token_error()):
            if streaming:
                [item async for item in agent.run_stream(task="go", cancellation_token=token)]
            else:
                await agent.run(task="go", cancellation_token=token)
    assert [gate.unwound for gate in gates] == [True, True]
    _, asked, answered = await agent.model_context.get_messages()
    assert [call.id for call in asked.content] == [result.call_id for result in answered.content]
    assert all(result.is_error and "outcome is unknown" in result.content for result in answered.content)


async def test_a_bad_state_changes_nothing():
    agent = assistant("a", "ok")
    await agent.run(task="go")
    before, bad = await agent.save_state(), await agent.save_state()
    del bad["llm_context"]["messages"][1]["source"]
    with pytest.raises(StateError, match=r"llm_context\.messages\[1\].*source"):
        await agent.load_state(bad)
    assert await agent.save_state() == before
    await agent.on_reset(CancellationToken())
    assert await agent.model_context.get_messages() == []


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: AssistantAgent("two words", Model()), "identifier"),
        (lambda: AssistantAgent("a", ReplayChatCompletionClient([]), tools=[add]), "function calling"),
        (lambda: assistant("a", tools=[add, add]), "unique"),
        (lambda: assistant("a", handoffs=["b", "b"]), "unique"),
        (lambda: assistant("a", tools=[add], handoffs=[Handoff(target="b", name="add")]), "unique"),
        (lambda: assistant("a", tools=["add"]), "Unsupported"),
        (lambda: assistant("a", max_tool_iterations=0), "at least 1"),
    ],
)
def test_bad_settings_are_refused(build, text):
    with pytest.raises(ValueError, match=text):
        build()


async def test_a_task_must_be_chat_messages():
    with pytest.raises(ValueError, match="not str"):
        await assistant("a").run(task=[TextMessage(content="x", source="user"), "y"])
