"""A reply that stops early is never taken for a whole one."""

import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.models import ModelUnavailableError
from support.chat import Model, calls
from support.model_calls import ask
from support.model_server import DONE, ModelServer, Raw, chunk

MARK = "[Cut off by the token limit.]"


async def test_a_cut_off_call_never_runs_whichever_client_gave_it():
    ran = []

    def purge(older_than_days: int = 0) -> str:
        ran.append(older_than_days)
        return "Deleted."

    wire = Raw([chunk({"tool_calls": [{"id": "1", "function": {"name": "purge"}}]}, "length"), DONE])
    with ModelServer(wire, wire) as server:
        assert (await server.client().create(ask())).content == ""
        own = Model(calls(("purge", {})).model_copy(update={"finish_reason": "length"}))
        for client in server.client(), own:
            result = await AssistantAgent("a", client, tools=[purge]).run(task="Go")
            assert result.messages[-1].content == MARK
    assert ran == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("finish", "reason", "mark"),
    [
        ("length", "length", MARK),
        ("model_length", "length", MARK),
        ("content_filter", "content_filter", "[Cut off by a content filter.]"),
    ],
)
async def test_cut_off_text_says_so_to_every_reader(finish, reason, mark, stream, caplog):
    with ModelServer(Raw([chunk({"content": "Do not"}, finish), DONE]), "ok") as server:
        agent = AssistantAgent("a", server.client(), model_client_stream=stream)
        reply = (await agent.run(task="Go")).messages[-1]
        await agent.run(task="And?")
    assert (reply.content, reply.metadata) == (f"Do not\n\n{mark}", {"finish_reason": reason})
    assert server.requests[1]["messages"][2]["content"] == reply.content and "cut off" in caplog.text


async def test_a_reply_that_the_server_gave_up_is_a_failure():
    reply = Raw([chunk({"content": "Do not"}, "insufficient_system_resource"), DONE])
    with ModelServer(reply) as server, pytest.raises(ModelUnavailableError, match="insufficient"):
        await server.client().create(ask())
