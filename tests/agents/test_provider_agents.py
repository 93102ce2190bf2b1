"""The two OpenAI agents, against a loopback server that checks every request."""

import openai
import pytest

from greenroom.agents import OpenAIAgent, OpenAIAssistantAgent
from greenroom.agents.models import ModelAuthenticationError, ModelRequestError, ModelUnavailableError
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.state import DivergenceError, StateError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from support.acting import cut_off, run_example
from support.chat import Gate, kinds, said, through_json
from support.hosted_server import HANG, KEY, HostedServer

both = pytest.mark.parametrize("kind", [OpenAIAgent, OpenAIAssistantAgent])
ADD = ("add", {"a": 1, "b": 2})
TOKEN = CancellationToken()


@pytest.fixture
def server():
    with HostedServer() as server:
        yield server


@pytest.fixture
async def client(server):
    async with server.client() as client:
        yield client


@pytest.fixture
def make(client):
    def make(kind=OpenAIAssistantAgent, instructions="Be brief.", **options):
        return kind("helper", "Helps.", client, "some-model", instructions, **options)

    return make


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "runs.db") as store:
        yield store


def add(a: int, b: int) -> int:
    return a + b


def alone(agent):
    return RoundRobinGroupChat([agent], max_turns=1)


@both
async def test_it_calls_functions_streams_and_remembers(server, make, kind):
    server.replies += [ADD, "It is 3.", "Yes."]
    agent = make(kind, tools=[add, "web_search"], model_client_stream=True)
    *items, result = [item async for item in agent.run_stream(task="Sum?")]
    assert kinds(result.messages) == [
        "TextMessage",
        "ToolCallRequestEvent",
        "ToolCallExecutionEvent",
        "TextMessage",
    ]
    assert [item.content for item in items if "Chunk" in item.type] == ["It ", "is ", "3."]
    assert result.messages[-1].models_usage.prompt_tokens == 11
    await agent.run(task="Sure?")
    assert server.prompts[-1] == ["Sum?", "add()", "3", "It is 3.", "Sure?"]
    request = server.requests[-1]
    assert ([t["type"] for t in request["tools"]], request["instructions"]) == (
        ["web_search", "function"],
        "Be brief.",
    )
    assert (len(request["input"]), len(server.threads)) == ((5, 0) if kind is OpenAIAgent else (1, 1))


async def test_settings_reach_the_server(server, make):
    server.replies += ["{}", "{}"]
    plain = {"temperature": 0, "max_output_tokens": 50, "store": False, "truncation": "auto"}
    await make(OpenAIAgent, json_mode=True, **plain).run(task="Go")
    assert server.requests[0].items() >= {**plain, "text": {"format": {"type": "json_object"}}}.items()
    schema, shared = {"name": "any", "schema": {}}, {"temperature": 0, "top_p": 0.5, "metadata": {"a": "b"}}
    await make(response_format={"type": "json_schema", "json_schema": schema}, **shared).run(task="Go")
    assert (
        server.requests[1].items()
        >= {**shared, "text": {"format": {"type": "json_schema", **schema}}}.items()
    )


@both
async def test_one_state_loads_into_agents_that_run_apart(server, make, kind):
    server.replies += ["1", "2", "3", "4"]
    first, second = make(kind), make(kind)
    await first.run(task="a")
    await second.load_state(state := through_json(await first.save_state()))
    assert await second.save_state() == state
    await second.run(task="b")
    await first.run(task="c")
    await second.on_reset(TOKEN)
    await second.run(task="d")
    assert server.prompts[1:] == [["a", "1", "b"], ["a", "1", "c"], ["d"]]


@both
async def test_a_cancelled_request_hangs_up_and_leaves_nothing(server, make, kind):
    server.replies += ["1", HANG, "2"]
    team = alone(make(kind))
    await team.run(task="a")
    await cut_off(lambda token: team.run(task="b", cancellation_token=token), server.hanging.is_set)
    assert server.hung_up.wait(60)
    assert said(await team.run()) == ["2"]
    assert server.prompts[-1] == ["a", "1", "b"]


async def test_a_cancelled_tool_leaves_no_call_without_a_result(server, make):
    async def wait() -> None:
        await gate()

    server.replies += [("wait", {}), "Hello."]
    gate, agent = Gate(), make(tools=[wait])
    await cut_off(lambda token: agent.run(task="a", cancellation_token=token), gate.reached.is_set)
    await agent.run(task="b")
    first, call, result, second = server.prompts[-1]
    assert (first, call, second) == ("a", "wait()", "b") and "outcome is unknown" in result
    await agent.delete_assistant(TOKEN)
    assert server.threads == {}


@both
async def test_a_conversation_resumes_and_then_replays_with_the_server_gone(store, kind):
    def count() -> int:
        runs.append(1)
        return len(runs)

    def team(instructions="Be brief."):
        return alone(kind("helper", "Helps.", client, "some-model", instructions, [count]))

    runs = []
    with HostedServer(("count", {}), HANG, "One.", "Bye.") as server:
        client = server.client()
        async with Conversation(team(), store, "c") as chat:
            await cut_off(lambda token: chat.run(task="a", cancellation_token=token), server.hanging.is_set)
        async with Conversation(team(), store, "c") as chat:
            await chat.run()
        async with Conversation(team(), store, "c") as chat:
            await chat.run(task="b")
    await client.close()
    assert server.prompts[-1] == ["a", "count()", "1", "One.", "b"]
    assert said(await replay(team(), store, "c")) == ["a", "One.", "b", "Bye."]
    assert runs == [1]
    with pytest.raises(DivergenceError, match="Be rude"):
        await replay(team("Be rude."), store, "c")


async def test_the_thread_is_kept_across_a_wait_for_approval(server, make, store):
    server.replies += [ADD, "It is 3."]
    tools = [FunctionTool(add, "Add.", needs_approval=True)]
    async with Conversation(alone(make(tools=tools)), store, "c") as chat:
        await chat.run(task="Sum?")
        await chat.answer(chat.waiting[0].id, True)
    async with Conversation(alone(agent := make(tools=tools)), store, "c") as chat:
        assert said(await chat.run()) == ["It is 3."]
    assert list(server.threads) == [agent.thread_id]


async def test_threads_that_were_left_are_deleted_by_a_later_process(server, make, store):
    server.replies += ["1", HANG, "2"]
    async with Conversation(alone(make()), store, "c") as chat:
        await chat.run(task="a")
        server.threads.clear()  # so that the turn that is cut off has a thread of its own
        await cut_off(lambda token: chat.run(task="b", cancellation_token=token), server.hanging.is_set)
        server.threads[next(iter(server.threads))].clear()
        assert said(await chat.run()) == ["2"]
    assert len(server.threads) == 2
    assert said(await replay(alone(make()), store, "c")) == ["a", "1", "b", "2"]
    async with Conversation(alone(later := make()), store, "c"):
        await later.delete_assistant(TOKEN)
    assert server.threads == {}


async def test_a_given_thread_is_carried_on_and_never_deleted(server, client, make, store):
    server.replies += ["3", "4"]
    roles = {"a": "user", "1": "assistant", "b": "user"}
    given = await client.conversations.create(items=[{"role": r, "content": t} for t, r in roles.items()])
    async with Conversation(alone(agent := make(thread_id=given.id)), store, "c") as chat:
        await chat.run(task="c")
    assert agent.thread_id == given.id
    await agent.delete_assistant(TOKEN)
    assert len(server.threads.pop(given.id)) == 5
    await replay(team := alone(make(thread_id=given.id)), store, "c")
    await team.run(task="d")
    assert server.prompts == [["a", "1", "b", "c"], ["a", "1", "b", "c", "3", "d"]]
    with pytest.raises(ModelRequestError, match="was not found"):
        await make(thread_id=given.id).run(task="e")


async def test_files_are_uploaded_used_and_deleted_after_a_load(server, make, tmp_path):
    server.replies += ["Nothing yet.", "Read."]
    server.files["file_mine"], server.stores["vs_mine"] = b"mine", []
    (file := tmp_path / "a.csv").write_bytes(b"1,2")
    resources = {"code_interpreter": {"file_ids": ["file_mine"]}}
    options = {"tools": ["code_interpreter", "file_search"], "tool_resources": resources}
    agent = make(**options)
    await agent.run(task="a")
    await agent.on_upload_for_code_interpreter(str(file), TOKEN)
    await agent.on_upload_for_file_search([file, file], TOKEN)
    await agent.run(task="b")
    (mine, code, *searched), (_, store) = server.files, server.stores
    assert server.requests[-1]["tools"] == [
        {"type": "code_interpreter", "container": {"type": "auto", "file_ids": [mine, code]}},
        {"type": "file_search", "vector_store_ids": [store]},
    ]
    assert (server.stores[store], server.files.pop(code)) == (searched, b"1,2")

    later = make(**options)
    await later.load_state(through_json(await agent.save_state()))
    for delete in 2 * [later.delete_uploaded_files, later.delete_vector_store, later.delete_assistant]:
        await delete(TOKEN)
    assert (list(server.files), list(server.stores), server.threads) == (["file_mine"], ["vs_mine"], {})


async def test_a_bad_upload_is_named_and_can_be_cleaned_up(server, make, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    agent = make(tools=["file_search"])
    with pytest.raises(ValueError, match="add 'code_interpreter'"):
        await agent.on_upload_for_code_interpreter(empty, TOKEN)
    with pytest.raises(FileNotFoundError, match=r"gone\.txt"):
        await agent.on_upload_for_file_search([empty, tmp_path / "gone.txt"], TOKEN)
    assert server.files == {}
    with pytest.raises(ModelRequestError, match=r"empty\.txt: The file is empty"):
        await agent.on_upload_for_file_search(empty, TOKEN)
    await agent.delete_uploaded_files(TOKEN)
    assert server.files == {}


@both
async def test_a_failure_is_a_model_error_without_the_key(server, make, kind):
    server.replies += [401, "Hello."]
    agent = make(kind)
    with pytest.raises(ModelAuthenticationError) as caught:
        await agent.run(task="a")
    assert KEY not in str(caught.value)
    await agent.run(task="a")
    assert server.prompts[-1] == ["a"]


@both
async def test_a_server_that_is_gone_is_a_model_error(kind):
    with HostedServer() as server:
        client = server.client()
    with pytest.raises(ModelUnavailableError, match="connection"):
        await kind("helper", "Helps.", client, "some-model", "Be brief.").run(task="a")


async def test_autogens_states_load_or_say_how_to_move(server, make):
    server.replies += ["2"]
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "1"}]
    agent = make(OpenAIAgent)
    await agent.load_state({"type": "OpenAIAgentState", "response_id": "resp_1", "history": history})
    await agent.run(task="b")
    assert server.prompts == [["a", "1", "b"]]
    with pytest.raises(StateError, match=r"conversations\.create"):
        await make().load_state({"type": "OpenAIAssistantAgentState", "thread_id": "thread_1"})
    server.files["file_old"], agent = b"old", make()
    await agent.load_state({"type": "OpenAIAssistantAgentState", "uploaded_file_ids": ["file_old"]})
    await agent.delete_uploaded_files(TOKEN)
    assert server.files == {}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"assistant_id": "asst_1"}, "instructions and tools"),
        ({"thread_id": "thread_1"}, r"conversations\.create"),
        ({"tools": ["local_shell"]}, "Python function"),
        ({"tools": [{"name": "search"}]}, "'type'"),
        ({"tool_resources": {"file_search": {"vector_store_ids": ["vs_1"]}}}, "add 'file_search'"),
        ({"response_format": "json"}, "response_format"),
        ({"kind": OpenAIAgent, "tools": ["file_search"]}, "vector_store_ids"),
    ],
)
async def test_a_setting_that_cannot_work_says_what_to_do(make, options, advice):
    with pytest.raises(ValueError, match=advice):
        make(**options)


def test_a_client_that_is_not_async_is_refused(server):
    with pytest.raises(TypeError, match="AsyncOpenAI"):
        OpenAIAgent("helper", "Helps.", openai.OpenAI(api_key=KEY, base_url=server.url), "some-model", "")


def test_the_example_cleans_up(server, tmp_path):
    server.replies += ["Closed on Mondays."]
    output = run_example("hosted_assistant.py", tmp_path, OPENAI_BASE_URL=server.url, OPENAI_API_KEY=KEY)
    assert "Closed on Mondays." in output
    assert [tool["type"] for tool in server.requests[0]["tools"]] == ["file_search"]
    assert server.files == server.stores == server.threads == {}
