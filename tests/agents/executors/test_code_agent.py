import shutil

import pytest

from greenroom.agents import ApprovalResponse, CodeExecutorAgent, SharedStateError
from greenroom.agents.executors import (
    CodeBlock,
    CodeExecutor,
    CodeResult,
    LocalCommandLineCodeExecutor,
    PythonCodeExecutionTool,
)
from greenroom.agents.messages import TextMessage
from greenroom.runtime import LocalRuntime
from greenroom.state import DivergenceError, StateError, open_store
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat, TeamHost, replay
from support.acting import cut_off, run_example
from support.chat import Model, assistant, calls, kinds, said, through_json
from support.model_server import ModelServer
from support.programs import need

FAILS = "```sh\necho oops; exit 3\n```"
COUNTS = "```sh\nprintf x >> runs; cat runs\n```"
WAITS = "```sh\ntest -e began || { touch began; sleep 100; }; echo done\n```"


@pytest.fixture
def executor(tmp_path):
    return LocalCommandLineCodeExecutor(work_dir=tmp_path / "work")


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "runs.db") as store:
        yield store


class Gone(LocalCommandLineCodeExecutor):
    async def execute_code_blocks(self, code_blocks, cancellation_token):
        raise AssertionError("code was run")


def alone(agent):
    return RoundRobinGroupChat([agent], max_turns=1)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("a\n```python\nx\n```\nb ```SH\r\ny\r\n``` done", [("x\n", "python"), ("y\n", "sh")]),
        ("1. Run:\n   ```python\n   x\n   ```", [("x\n", "python")]),
        ("```python\nprint('```')\nx```", [("print('```')\nx", "python")]),
        ("````markdown\n```python\nx\n```\n````", []),
        ("```\nx\n```\n```ruby\ny\n```", []),
        ("```python\ncut short", []),
        pytest.param("a```python\n" * 100_000, [], id="huge"),
    ],
)
async def test_blocks_are_found_in_markdown(executor, text, found):
    messages = [TextMessage(content=text, source="coder"), TextMessage(content=FAILS, source="stranger")]
    agent = CodeExecutorAgent("runner", executor, sources=["coder"])
    assert await agent.extract_code_blocks_from_messages(messages) == [CodeBlock(*each) for each in found]


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        ("```python\nprint(6 * 7)\n```", "42\n"),
        (FAILS, "The script failed with exit code 3. Its output was:\noops\n"),
        ("```sh\ntrue\n```", "The script ended with exit code 0 and printed nothing"),
        ("```bash\necho hi\n```", "No code blocks found"),
    ],
)
async def test_with_no_model_it_replies_with_the_output(executor, task, reply):
    assert said(await CodeExecutorAgent("runner", executor).run(task=task))[-1].startswith(reply)


async def test_a_model_writes_corrects_and_explains(executor):
    model = Model(FAILS, '{"reason": "a typo", "retry": true}', COUNTS, "All done.")
    agent = CodeExecutorAgent(
        "coder", executor, model_client=model, max_retries_on_error=2, system_message=None
    )
    *_, result = [item async for item in agent.run_stream(task=f"Not this: {COUNTS}")]
    assert [(m.type, m.retry_attempt) for m in result.messages[1:-1]] == [
        ("CodeGenerationEvent", 0),
        ("CodeExecutionEvent", 0),
        ("CodeGenerationEvent", 0),
        ("CodeGenerationEvent", 1),
        ("CodeExecutionEvent", 1),
    ]
    failure = "The script failed with exit code 3. Its output was:\noops\n"
    assert model.prompts[-1] == [f"Not this: {COUNTS}", FAILS, failure, COUNTS, "x"]
    assert said(result)[-1] == "All done."


@pytest.mark.parametrize(
    ("retries", "replies"),
    [
        (0, [FAILS]),
        (3, [FAILS, '{"reason": "no", "retry": false}']),
        (1, [FAILS, "not JSON", FAILS]),
        (1, []),
    ],
)
async def test_retries_end(executor, retries, replies):
    model = Model(*replies, "The end.")
    agent = CodeExecutorAgent("coder", executor, model_client=model, max_retries_on_error=retries)
    assert said(await agent.run(task="Go")) == ["Go", "The end."]


async def test_chunks_belong_to_the_message_that_follows(executor):
    agent = CodeExecutorAgent(
        "coder", executor, model_client=Model(COUNTS, "One run."), model_client_stream=True
    )
    *items, result = [item async for item in agent.run_stream(task="Go")]
    assert kinds(result.messages) == [
        "TextMessage",
        "CodeGenerationEvent",
        "CodeExecutionEvent",
        "TextMessage",
    ]
    for message in result.messages[1], result.messages[3]:
        chunks = [item.content for item in items if getattr(item, "full_message_id", None) == message.id]
        assert "".join(chunks).split() == message.content.split()


@pytest.mark.parametrize("approved", [True, False])
async def test_code_runs_only_if_approved(executor, approved):
    asked = []

    def judge(request):
        asked.append(request.code)
        return ApprovalResponse(approved=approved, reason="Mine.")

    result = await CodeExecutorAgent("runner", executor, approval_func=judge).run(task=COUNTS)
    assert said(result)[-1] == ("x" if approved else "Code execution was not approved. Reason: Mine.")
    assert (executor.work_dir / "runs").exists() == approved
    assert asked == ["```sh\nprintf x >> runs; cat runs\n\n```"]


async def test_an_unclear_approval_runs_nothing(executor):
    with pytest.raises(ValueError, match="ApprovalResponse"):
        await CodeExecutorAgent("runner", executor, approval_func=lambda _: "no").run(task=COUNTS)
    assert not (executor.work_dir / "runs").exists()


async def test_a_cancelled_turn_leaves_no_history(executor):
    agent = CodeExecutorAgent("coder", executor, model_client=Model(WAITS))
    await cut_off(
        lambda token: agent.run(task="Go", cancellation_token=token), (executor.work_dir / "began").exists
    )
    assert await agent.model_context.get_messages() == []


async def test_state_is_saved_and_loaded(executor):
    first = CodeExecutorAgent("coder", executor, model_client=Model(COUNTS, "One run."))
    await first.run(task="Go")
    state, model = through_json(await first.save_state()), Model("Yes.")
    second = CodeExecutorAgent("coder", executor, model_client=model, system_message=None)
    await second.load_state(state)
    with pytest.raises(StateError, match="llm_context"):
        await second.load_state({**state, "llm_context": {"messages": [1]}})
    assert await second.save_state() == state
    await second.run(task="Sure?")
    assert model.prompts == [["Go", COUNTS, "x", "One run.", "Sure?"]]
    await second.load_state({"type": "BaseState", "version": "1.0.0"})
    assert await second.model_context.get_messages() == []


async def test_a_resumed_turn_repeats_no_approval_or_run_and_replays(executor, store):
    asked = []

    async def judge(request):
        asked.append(request.context[-1].content)
        return ApprovalResponse(approved=True, reason="")

    def team(executor, *replies):
        return alone(CodeExecutorAgent("coder", executor, model_client=Model(*replies), approval_func=judge))

    async with Conversation(team(executor, COUNTS, OSError("cut off")), store, "c") as chat:
        with pytest.raises(AgentError):
            await chat.run(task="Go")
    async with Conversation(team(executor, "One run."), store, "c") as chat:
        assert said(await chat.run()) == ["One run."]
    assert (executor.work_dir / "runs").read_text() == "x"
    result = await replay(team(Gone()), store, "c")
    assert [message.to_text() for message in result.messages] == ["Go", COUNTS, "x", "One run."]
    assert asked == [COUNTS]


async def test_a_run_that_was_cut_off_runs_again(executor, store):
    async with Conversation(alone(CodeExecutorAgent("runner", executor)), store, "c") as chat:
        await cut_off(
            lambda token: chat.run(task=WAITS, cancellation_token=token), (executor.work_dir / "began").exists
        )
    async with Conversation(alone(CodeExecutorAgent("runner", executor)), store, "c") as chat:
        assert said(await chat.run()) == ["done\n"]


async def test_a_users_executor_is_recorded_with_its_code(store):
    class Remote:
        async def execute_code_blocks(self, code_blocks, cancellation_token):
            runs.append(code_blocks)
            return CodeResult(0, "ran")

        start = stop = restart = None

    class Mixed(Remote, CodeExecutor):
        pass

    runs, task = [], f"{FAILS}\n```python\npass\n```"
    async with Conversation(alone(CodeExecutorAgent("runner", Mixed())), store, "c") as chat:
        await chat.run(task=task)
    assert said(await replay(alone(CodeExecutorAgent("runner", Mixed())), store, "c")) == [task, "ran"]
    with pytest.raises(DivergenceError, match="execute_code_blocks"):
        await replay(alone(CodeExecutorAgent("runner", Mixed(), supported_languages=["sh"])), store, "c")
    assert len(runs) == 1


async def test_the_tool_gives_the_model_the_output_and_replays(executor, store):
    def team(executor, *replies):
        return alone(assistant("coder", *replies, tools=[PythonCodeExecutionTool(executor)]))

    reply = calls(
        ("CodeExecutor", {"code": "print(6 * 7)"}), ("CodeExecutor", {"code": "raise SystemExit(1)"})
    )
    async with Conversation(team(executor, reply), store, "c") as chat:
        assert said(result := await chat.run(task="Go"))[-1] == "42\n\nThe script failed and printed nothing."
    assert said(await replay(team(Gone()), store, "c")) == said(result)


def test_the_example_runs_the_models_code_in_the_sandbox(tmp_path):
    need(shutil.which("bwrap"), "bubblewrap")
    code = "```python\nprint(sum(int(line.split(',')[1]) for line in open('sales.csv').readlines()[1:]))\n```"
    with ModelServer(code, lambda request: f"Total: {request['messages'][-1]['content']}") as server:
        assert "Total: 405" in run_example("run_code.py", tmp_path, OPENAI_BASE_URL=server.url)


def runner(code):
    return CodeExecutorAgent("coder", LocalCommandLineCodeExecutor())


def tool_user(code):
    tool = PythonCodeExecutionTool(LocalCommandLineCodeExecutor())
    return assistant("coder", *2 * [calls(("CodeExecutor", {"code": code}))], tools=[tool])


@pytest.mark.parametrize("make", [runner, tool_user])
@pytest.mark.parametrize(("first", "is_told"), [("open('a', 'w'); print(1)", True), ("print(1)", False)])
async def test_a_model_is_told_once_that_its_files_did_not_outlive_the_executor(store, make, first, is_told):
    replies = []
    for code in first, "import os; print(os.path.exists('a'))":
        async with Conversation(alone(make(code)), store, "c") as chat:
            for _ in range(2):
                replies += said(await chat.run(task=f"```python\n{code}\n```"))[-1:]
    notice = "This code ran in a new work folder. The files that earlier code saved are gone.\n" * is_told
    assert replies == ["1\n", "1\n", f"{notice}False\n", "False\n"]
    assert (await replay(alone(make("")), store, "c")).turns == 4


async def test_a_temporary_folder_serves_one_conversation_and_a_named_one_may_serve_many(store, executor):
    async def host_twice(executor, name):
        async with LocalRuntime(store=store) as runtime:
            host = await TeamHost.register(runtime, {name: lambda: alone(CodeExecutorAgent("a", executor))})
            for id in f"{name}-1", f"{name}-2":
                await host.send(id, COUNTS)
                await host.wait(id)

    await host_twice(executor, "named")
    assert (executor.work_dir / "runs").read_text() == "xx"
    with pytest.raises(SharedStateError, match="LocalCommandLineCodeExecutor"):
        await host_twice(LocalCommandLineCodeExecutor(), "temporary")
