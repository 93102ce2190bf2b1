"""A token limit holds and keeps the task, with or without summaries."""

import json
import random
import signal
import subprocess
import sys

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.context import SummarizingChatCompletionContext, TokenLimitedChatCompletionContext
from greenroom.agents.models import (
    AssistantMessage,
    ContextOverflowError,
    FunctionCall,
    Image,
    ModelUnavailableError,
    OpenAIChatCompletionClient,
    SystemMessage,
    UserMessage,
)
from greenroom.state import StateError, open_store
from greenroom.teams import replay
from support.chat import through_json
from support.long_talk import TASK, TURNS, WINDOW, counting, is_summary, ledger, make_team, tokens_in
from support.model_calls import PIXEL, answered, ask
from support.model_server import ModelServer, calls, error
from support.programs import child_environment

both_contexts = pytest.mark.parametrize(
    "kind", [TokenLimitedChatCompletionContext, SummarizingChatCompletionContext]
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def always(answer, window=WINDOW):
    return ModelServer(*[counting(answer, window)] * 2000)


@both_contexts
async def test_the_servers_count_stays_within_the_limit_and_a_restored_agent_sends_the_same(kind):
    def agent():
        context = kind(client, token_limit=1200)
        return AssistantAgent(
            "a", client, tools=[ledger], system_message="Policy. " * 100, model_context=context
        )

    with always(lambda body: "Noted.") as server:
        client = server.client()
        first, second = agent(), agent()
        for n in range(25):
            await first.run(task=f"Question {n}: " + "qz " * 40)
        await second.load_state(through_json(await first.save_state()))
        await first.run(task="Last.")
        expected = server.requests[-1]
        await second.run(task="Last.")
    assert server.requests[-1] == expected and "Question 0" in str(expected)
    assert 900 < max(map(tokens_in, server.requests)) <= 1200


@both_contexts
async def test_a_long_result_is_shortened_with_a_mark_and_kept_whole_in_the_state(kind):
    script = iter([calls(("ledger", {"rows": 5000}))])
    with always(lambda body: next(script, "Done.")) as server:
        context = kind(server.client(context_window=WINDOW))
        agent = AssistantAgent(
            "a", server.client(), tools=[ledger], model_context=context, max_tool_iterations=2
        )
        await agent.run(task=TASK)
    _, task, _, result = server.requests[1]["messages"]
    assert task["content"] == TASK and len(server.requests) == 2
    assert result["content"].startswith("0,0.00") and result["content"].endswith(ledger(5000)[-20:])
    assert "characters left out" in result["content"]
    assert (await context.save_state())["messages"][2]["content"][0]["content"] == ledger(5000)


async def test_any_history_fits_and_keeps_the_task_and_the_newest_message():
    rng, meter = random.Random(3), OpenAIChatCompletionClient("m")

    def text():
        return rng.choice(["word ", "1,2\n", "字"]) * rng.choice([1, 20, 3000])

    def exchange():
        return rng.choice(
            [
                [UserMessage(content=[text(), Image.from_base64(PIXEL)], source="bob")],
                [AssistantMessage(content=text(), source="a")],
                [SystemMessage(content=text())],
                answered([FunctionCall(n, json.dumps({"text": text()}), "f") for n in "12"], text(), text()),
            ]
        )

    for _ in range(60):
        history = ask(f"First task. {text()}")
        for at in range(12):
            history += ask(f"Second task. {text()}") if at == 6 else exchange()
        limit = rng.choice([900, 2000, 9000])
        context = TokenLimitedChatCompletionContext(meter, token_limit=limit, initial_messages=history)
        shown = await context.get_messages()
        assert meter.count_tokens(shown) <= limit and shown[-1].type == history[-1].type
        assert "First task." in shown[0].content and "Second task." in str(shown)
        for message, after in zip(shown, [*shown[1:], None], strict=True):
            if message.type == "AssistantMessage" and isinstance(message.content, list):
                assert all(json.loads(call.arguments) for call in message.content)
                assert after.type == "FunctionExecutionResultMessage"


async def test_an_old_long_result_does_not_hide_the_talk_around_it():
    history = [*ask("a"), *ask("b"), *answered([FunctionCall("1", "{}", "f")], "x" * 99_999), *ask("c")]
    meter = OpenAIChatCompletionClient("m")
    context = TokenLimitedChatCompletionContext(meter, token_limit=500, initial_messages=history)
    assert len(await context.get_messages()) == 5


async def test_a_system_message_that_leaves_no_room_is_an_error():
    with ModelServer() as server, pytest.raises(ContextOverflowError, match="system message"):
        context = TokenLimitedChatCompletionContext(server.client(), token_limit=50)
        await AssistantAgent("a", server.client(), system_message="Rule. " * 99, model_context=context).run(
            task="?"
        )


async def test_a_request_that_the_server_finds_too_long_is_sent_again_with_less():
    with always(lambda body: "Noted.", window=700) as server:
        context = TokenLimitedChatCompletionContext(server.client(), initial_messages=ask("word " * 50) * 20)
        agent = AssistantAgent("a", server.client(), model_context=context)
        assert (await agent.run(task="Go")).messages[-1].content == "Noted."
        before = len(server.requests)
        await agent.run(task="Again")
    assert before > 1 and len(server.requests) == before + 1


async def test_each_message_reaches_one_summary_and_each_summary_the_next():
    with always(lambda body: f"Summary {len(server.requests)}.") as server:
        facts = [UserMessage(content=f"Fact {n}. " + "word " * 30, source="bob") for n in range(40)]
        history = [*ask(TASK), *facts]
        context = SummarizingChatCompletionContext(server.client(), token_limit=600, initial_messages=history)
        task, summary, *recent = shown = await context.get_messages()
        assert await context.get_messages() == shown
    prompts = [body["messages"][1]["content"] for body in server.requests]
    assert all(f"Summary {n}." in prompt for n, prompt in enumerate(prompts[1:], 1)) and len(prompts) > 1
    assert task.content == TASK and summary.content.endswith(f"Summary {len(prompts)}.")
    assert [f"{prompts} {recent}".count(f"Fact {n}.") for n in range(40)] == [1] * 40
    await context.clear()
    assert await context.get_messages() == []


@pytest.mark.parametrize("failure", [error(503, "Down"), ""])
async def test_a_summary_that_fails_changes_nothing(failure):
    with ModelServer("A start.", failure) as server:
        history = ask("word " * 30) * 40
        context = SummarizingChatCompletionContext(server.client(), token_limit=600, initial_messages=history)
        before = await context.save_state()
        with pytest.raises(ModelUnavailableError):
            await context.get_messages()
    assert await context.save_state() == before


@pytest.mark.parametrize("fault", [{"summary": {"covers": 1}}, {"budget": {"correction": 0}}])
async def test_a_bad_state_is_refused(fault):
    context = SummarizingChatCompletionContext(OpenAIChatCompletionClient("m"))
    with pytest.raises(StateError, match=r"summary\.covers|budget\.correction"):
        await context.load_state({"messages": [], **fault})


@pytest.mark.timeout(600)
async def test_500_turns_on_a_small_window_never_overflow_survive_kills_and_replay(tmp_path):
    rng, location = random.Random(7), str(tmp_path / "runs.db")
    # Each kill waits for this many requests, and then for a summary's or for a reply's.
    kills = [(60, True), (250, False), (400, True)]
    lost = []

    def answer(body):
        if kills and len(server.requests) >= kills[0][0] and is_summary(body) == kills[0][1]:
            del kills[0]
            lost.append(len(server.requests) - 1)
            process.kill()
            process.wait()
        if is_summary(body):
            return "The audit goes on. " * rng.choice([5, 20, 400])
        if body["messages"][-1]["role"] != "tool" and rng.random() < 0.1:
            return calls(("ledger", {"rows": rng.choice([10, 100, 5000])}))
        return f"Finding {len(server.requests)}: " + "all in order. " * rng.randint(1, 40)

    with always(answer) as server:
        codes = []
        for task in [TASK], [], [], []:
            command = [sys.executable, "-m", "support.long_talk", server.url, location, *task]
            with subprocess.Popen(command, env=child_environment()) as process:
                try:
                    codes.append(await anyio.to_thread.run_sync(process.wait))
                finally:
                    process.kill()
        requests = list(server.requests)
        async with open_store(location) as store:
            replayed = await replay(make_team(server.url), store, "audit")
    assert codes == [-signal.SIGKILL] * 3 + [0]
    assert max(map(tokens_in, requests)) <= WINDOW
    assert all(TASK in str(body) for body in requests if not is_summary(body))
    assert all(requests[at] == requests[at + 1] for at in lost)
    assert sum(map(is_summary, requests)) > 20 and server.requests == requests
    assert sum(message.to_text().startswith("Finding") for message in replayed.messages) == TURNS
