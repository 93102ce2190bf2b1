"""What a model is told of results that are hard to put in words, and what is made of its own output."""

import itertools
import json

import numpy
import pandas
import pytest
from pydantic import BaseModel, ValidationError

from greenroom.agents.tools import BaseStreamTool, FunctionTool, StaticWorkbench
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from support.chat import assistant, calls


class Logo(BaseModel):
    name: str
    data: bytes


class Count(BaseModel):
    n: int


async def numbers():
    for n in range(3):
        yield n


class Pages(BaseStreamTool):
    def __init__(self):
        super().__init__(Count, str, "work", "Fetches pages.")

    async def run(self, args, cancellation_token):
        raise NotImplementedError

    async def run_stream(self, args, cancellation_token):
        yield "page one"
        yield "page two"
        raise OSError("the third is missing")


async def recorded(tool, arguments=None):
    """The result of one call, which must be the same in a replay."""

    def team():
        return RoundRobinGroupChat(
            [assistant("a", calls(("work", arguments or {})), tools=[tool])], max_turns=1
        )

    async with open_store(":memory:") as store:
        async with Conversation(team(), store, "c") as chat:
            [result] = (await chat.run(task="go")).messages[-1].results
        assert (await replay(team(), store, "c")).messages[-1].results == [result]
    return result


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Logo(name="logo", data=b"\x89\xff"), '{"name": "logo", "data": "if8="}'),
        (lambda: numpy.arange(2000), str(list(range(2000)))),
        (lambda: {"rows": numpy.arange(2000)}, str({"rows": list(range(2000))})),
        (lambda: pandas.DataFrame({"n": range(99)}), ",n\n" + "".join(f"{n},{n}\n" for n in range(99))),
        (lambda: (n * n for n in range(3)), "[0, 1, 4]"),
        (numbers, "[0, 1, 2]"),
        (lambda: itertools.count(), str([*range(10_000), "(cut off after 10,000 items)"])),
    ],
    ids=["bytes", "array", "nested array", "frame", "generator", "async generator", "endless"],
)
async def test_a_result_reaches_the_model_whole_or_with_a_mark(make, expected):
    result = await recorded(FunctionTool(make, "", name="work"))
    assert (result.is_error, result.content) == (False, expected)


async def test_a_streaming_tool_that_fails_keeps_what_it_had_yielded():
    result = await recorded(Pages(), {"n": 3})
    assert (result.is_error, result.content) == (
        True,
        "page one\npage two\nThen it failed: the third is missing",
    )


async def test_two_tools_with_one_name_are_an_error_until_one_has_a_prefix():
    def bench(answer, **options):
        return StaticWorkbench([FunctionTool(lambda: answer, "", name="open")], **options)

    with pytest.raises(ValueError, match=r"workbench 1 .* and workbench 2 .* named 'open'"):
        await assistant("a", workbench=[bench("bug"), bench("sale")]).run(task="go")
    benches = [bench("bug"), bench("sale", prefix="sales_")]
    agent = assistant("a", calls(("open", {}), ("sales_open", {})), workbench=benches)
    assert (await agent.run(task="go")).messages[-1].content == "bug\nsale"


@pytest.mark.parametrize("text", ['```json\n{"n": 1}\n```', 'Here:\r\n```\r\n{"n": 1}\r\n```\r\nDone.'])
async def test_output_in_a_fence_is_read(text):
    result = await assistant("a", text, output_content_type=Count).run(task="go")
    assert result.messages[-1].content == Count(n=1)


async def test_two_fences_are_not_guessed_between():
    agent = assistant("a", '```\n{"n": 1}\n```\nor\n```\n{"n": 2}\n```', output_content_type=Count)
    with pytest.raises(ValidationError):
        await agent.run(task="go")


async def test_invalid_output_is_asked_for_again_with_the_error_so_many_times():
    wrong, right = json.dumps({"n": "many"}), json.dumps({"n": 2})
    agent = assistant("a", wrong, right, output_content_type=Count, output_retries=1)
    reply = (await agent.run(task="go")).messages[-1]
    assert reply.content == Count(n=2)
    assert "n: Input should be a valid integer" in agent.model.prompts[-1][-1]
    assert reply.models_usage == agent.model.total_usage()
    assert [message.content for message in await agent.model_context.get_messages()] == ["go", right]
    with pytest.raises(ValidationError):
        await assistant("a", wrong, wrong, right, output_content_type=Count, output_retries=1).run(task="go")
