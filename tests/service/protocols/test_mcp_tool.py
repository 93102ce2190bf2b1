"""A team as an MCP tool, through the official client, in the protocol of 2026 and the one before it."""

from contextlib import ExitStack
from pathlib import Path

import anyio
import anyio.to_thread
import pytest
from mcp import MCPError, types

from greenroom.state import open_store
from support.served import SECRET, read, until
from support.till import ANSWER, TENANTS, mcp_client, paid, serving, till_process

each_era = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


def person(*responses):
    """Answers each form with the next response: the fields to accept it with, or another action."""
    waiting = list(responses)

    async def respond(context, form):
        respond.forms.append(form)
        if isinstance(response := waiting.pop(0), str):
            return types.ElicitResult(action=response)
        return types.ElicitResult(action="accept", content=response)

    respond.forms = []
    return respond


async def call(client, team, task=None, **arguments):
    return (await client.call_tool(team, {"task": task, **arguments})).structured_content


@each_era
async def test_a_team_is_a_tool_whose_calls_can_share_a_conversation(mode):
    with serving("mcp") as (_, url):
        async with mcp_client(url, mode=mode) as client:
            tools = {tool.name: tool.description for tool in (await client.list_tools()).tools}
            assert tools["parrot"] == "Repeats all that it has been told."
            first, other = await client.call_tool("parrot", {"task": "a"}), await call(client, "parrot", "a")
            id = first.structured_content["conversation"]
            assert [each.text for each in first.content] == ["a", f"Conversation: {id}"]
            assert other["conversation"] != id
            assert (await call(client, "parrot", "b", conversation=id))["reply"] == "a|b"
            Path("apart").touch()
            assert (await call(client, "thinker", "apart"))["reply"] == ANSWER


@each_era
async def test_asks_are_put_to_the_person(mode):
    respond = person({"approved": True}, "decline", {"text": "Ada"})
    with serving("mcp") as (_, url):
        async with mcp_client(url, mode=mode, elicitation_callback=respond) as client:
            done = await call(client, "till", "Refund 7 8")
            greeted = await call(client, "interview", "Hi")
    [order] = paid()
    assert str(order) in respond.forms[0].message and f"refunded {order}" in done["reply"]
    assert (done["status"], done["asks"]) == ("done", [])
    assert "Your name?" in respond.forms[2].message
    assert "greeter: Hello, Ada" in greeted["reply"]


@each_era
async def test_an_ask_that_is_not_answered_here_stays_open_and_no_model_can_approve(mode):
    with serving("mcp") as (page, url):
        for order, respond in (7, None), (8, person("cancel")):
            async with mcp_client(url, mode=mode, elicitation_callback=respond) as client:
                asked = await call(client, "till", f"Refund {order}")
                id, [ask] = asked["conversation"], asked["asks"]
                assert (await client.call_tool("till", {"task": "yes", "conversation": id})).is_error
                assert order not in paid()
                page.answer(id, ask, True).raise_for_status()
                assert (await call(client, "till", conversation=id))["reply"] == f"Done: refunded {order}"
        async with mcp_client(url, mode=mode) as client:
            id = (await call(client, "interview", "Hi"))["conversation"]
            assert (await call(client, "interview", "Ada", conversation=id))["status"] == "done"


async def test_an_approval_survives_a_kill_and_a_repeat_pays_once():
    def attempt(client, **repeat):
        return client.session.call_tool("till", {"task": "Refund 7"}, allow_input_required=True, **repeat)

    with till_process("mcp") as server:
        async with mcp_client(server.url, elicitation_callback=person()) as client:
            asked = await attempt(client)
    yes = dict.fromkeys(asked.input_requests, types.ElicitResult(action="accept", content={"approved": True}))
    with till_process("mcp") as server:
        async with mcp_client(server.url, elicitation_callback=person()) as client:
            for _ in range(2):
                done = await attempt(client, input_responses=yes, request_state=asked.request_state)
                assert done.content[0].text == "Done: refunded 7"
    assert paid() == [7]


@each_era
async def test_only_the_owners_manager_approves(mode):
    with serving("mcp", **TENANTS) as (_, url):

        async def approve(token, **arguments):
            respond = person({"approved": True})
            async with mcp_client(url, token, mode=mode, elicitation_callback=respond) as client:
                return await client.call_tool("till", arguments)

        asked = await approve("acme-clerk", task="Refund 7")
        id = asked.structured_content["conversation"]
        assert "not approve" in asked.content[0].text
        assert "no conversation" in (await approve("rival-manager", conversation=id)).content[0].text
        assert paid() == []
        await approve("acme-manager", conversation=id)
    assert paid() == [7]


@each_era
async def test_cancelling_a_call_cancels_its_run(mode):
    with serving("mcp") as (page, url):
        async with mcp_client(url, mode=mode, elicitation_callback=person()) as client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call, client, "teller", "A story")
                await anyio.to_thread.run_sync(until, lambda: read("story.calls"))
                tasks.cancel_scope.cancel()
            [listed] = page.get("/conversations").json()["conversations"]
            await anyio.to_thread.run_sync(page.settled, listed["id"])
            assert (await call(client, "teller", conversation=listed["id"]))["status"] == "cancelled"


async def test_a_server_that_stops_keeps_the_runs_of_its_calls():
    async def interrupted(url, mode):
        async with mcp_client(url, mode=mode, elicitation_callback=person()) as client:
            with pytest.raises(MCPError):
                await call(client, "teller", "A story")

    async with anyio.create_task_group() as tasks:
        server = ExitStack()
        _, url = server.enter_context(serving("mcp"))
        for mode in "auto", "legacy":
            tasks.start_soon(interrupted, url, mode)
        try:
            await anyio.to_thread.run_sync(until, lambda: read("story.calls") == "..")
        finally:
            await anyio.to_thread.run_sync(server.close)
    async with open_store("runs.db") as store:
        assert [each.status for each in await store.conversations()] == ["running", "running"]


async def test_errors_name_their_cause_and_hide_their_text():
    with serving("mcp", token="key") as (page, url):
        assert page.post("/mcp", json={}).status_code == 401
        async with mcp_client(url, "key", elicitation_callback=person({"approved": "yes"})) as client:
            with pytest.raises(MCPError, match="no team 'nobody'"):
                await call(client, "nobody", "Hi")
            for team, arguments, cause in [
                ("parrot", {}, "Give a task"),
                ("parrot", {"task": " "}, "message is empty"),
                ("parrot", {"task": 7}, "task: Input should be a valid string"),
                ("parrot", {"prompt": "Hi"}, "prompt: Extra inputs"),
                ("parrot", {"task": "Hi", "conversation": "1"}, "Leave it out"),
                ("till", {"task": "Refund 7"}, "needs the field 'approved'"),
                ("fragile", {"task": "Hi"}, "PermissionError"),
            ]:
                result = await client.call_tool(team, arguments)
                assert result.is_error and cause in result.content[0].text and SECRET not in str(result)
    assert paid() == []
