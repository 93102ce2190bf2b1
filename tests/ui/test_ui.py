import io
import re
import subprocess
import sys
from contextlib import redirect_stdout

import anyio
import PIL.Image
import pytest

from greenroom.agents import AssistantAgent, Response, TaskResult, UserProxyAgent
from greenroom.agents.messages import (
    HandoffMessage,
    ModelClientStreamingChunkEvent,
    MultiModalMessage,
    TextMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from greenroom.agents.models import (
    FunctionCall,
    FunctionExecutionResult,
    Image,
    ReplayChatCompletionClient,
    RequestUsage,
)
from greenroom.teams import RoundRobinGroupChat
from greenroom.ui import Console, UserInputManager, print_message

USAGE = RequestUsage(prompt_tokens=1000, completion_tokens=4)
STYLE = re.compile(r"\x1b\[[\d;]*m")


class Terminal(io.StringIO):
    def isatty(self):
        return True


both_outputs = pytest.mark.parametrize("kind", [io.StringIO, Terminal])


@pytest.fixture(autouse=True)
def terminal_settings(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TERM_PROGRAM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "40")


def said(text, source="ann", **fields):
    return TextMessage(content=text, source=source, **fields)


def chunk(text, source="ann"):
    return ModelClientStreamingChunkEvent(content=text, source=source)


def tool_use(arguments='{"a": 1}', result="2", is_error=False):
    call = FunctionCall(id="1", name="add", arguments=arguments)
    outcome = FunctionExecutionResult(call_id="1", name="add", content=result, is_error=is_error)
    return [
        ToolCallRequestEvent(content=[call], source="ann", models_usage=USAGE),
        ToolCallExecutionEvent(content=[outcome], source="ann"),
    ]


async def stream(*items):
    for item in items:
        yield item


async def shown(kind, *messages, result=None, **options):
    result = result or TaskResult(messages=messages, stop_reason="Done.")
    with redirect_stdout(kind()) as out:
        assert await Console(stream(*messages, result), **options) is result
    return re.sub(r"\d+\.\d+ s", "0 s", out.getvalue())


def writer(reply):
    return AssistantAgent("ann", ReplayChatCompletionClient([reply]), model_client_stream=True)


async def test_a_pipe_gets_autogens_format():
    messages = [
        said("Add.", "user"),
        *tool_use(),
        chunk("It is "),
        chunk("2."),
        said("It is 2.", models_usage=USAGE),
    ]
    assert (await shown(io.StringIO, *messages, output_stats=True)).splitlines() == [
        "---------- TextMessage (user) ----------",
        "Add.",
        "---------- ToolCallRequestEvent (ann) ----------",
        """[FunctionCall(id='1', arguments='{"a": 1}', name='add')]""",
        "[Prompt tokens: 1000, Completion tokens: 4]",
        "---------- ToolCallExecutionEvent (ann) ----------",
        "[FunctionExecutionResult(content='2', name='add', call_id='1', is_error=False)]",
        "---------- ModelClientStreamingChunkEvent (ann) ----------",
        "It is 2.",
        "[Prompt tokens: 1000, Completion tokens: 4]",
        "---------- Summary ----------",
        "Number of messages: 6",
        "Finish reason: Done.",
        "Total prompt tokens: 2000",
        "Total completion tokens: 8",
        "Duration: 0 seconds",
    ]


async def test_a_pipe_gets_a_response_under_the_agents_name():
    response = Response(chat_message=said("Hi.", models_usage=USAGE))
    assert await shown(io.StringIO, result=response) == "---------- ann ----------\nHi.\n"
    text = await shown(io.StringIO, result=response, output_stats=True)
    assert "Number of inner messages: 0\nTotal prompt tokens: 1000\n" in text


async def test_a_terminal_gets_short_lines_under_each_speaker():
    messages = [
        said("Add.", "user"),
        *tool_use(result="one\ntwo " * 50),
        *tool_use(result="No.", is_error=True),
        HandoffMessage(content="Over to you.", source="ann", target="bob"),
    ]
    assert STYLE.sub("", await shown(Terminal, *messages, output_stats=True)).splitlines() == [
        "",
        "● user",
        "Add.",
        "",
        "● ann",
        '  → add {"a": 1}',
        "  ← add one two one two one two one two…",
        '  → add {"a": 1}',
        "  ✗ add No.",
        "Over to you.",
        "  next: bob",
        "",
        "2,000 tokens in, 8 out · 0 s · Done.",
    ]


async def test_a_speaker_keeps_its_colour():
    text = await shown(Terminal, said("1"), said("2", "bob")) + await shown(
        Terminal, said("3", "bob"), said("4")
    )
    ann, bob, *again = re.findall(r"(\x1b\S+)● ", text)
    assert ann != bob
    assert again == [bob, ann]


async def test_speakers_in_one_run_differ_in_colour():
    text = await shown(Terminal, *(said("Hi.", f"agent{n * n}") for n in range(12)))
    assert len(set(re.findall(r"(\x1b\S+)● ", text))) == 12


@both_outputs
async def test_streamed_text_is_shown_once_and_nothing_else_is_lost(kind):
    thought = [chunk("Hmm."), ThoughtEvent(content="Hmm.", source="ann")]
    answers = [chunk("Yes."), said("Aside.", "bob"), said("Yes."), chunk("Draft."), said("Final.")]
    text = await shown(kind, *thought, *tool_use(arguments="{7}"), *answers)
    assert [text.count(part) for part in ("Hmm.", "{7}", "Yes.", "Aside.", "Draft.", "Final.")] == [1] * 6


@both_outputs
async def test_a_chunk_is_shown_before_the_next_arrives(kind):
    async def slow():
        yield chunk("Hel")
        assert out.getvalue().endswith("Hel")
        yield TaskResult(messages=[])

    with redirect_stdout(kind()) as out:
        await Console(slow())
    assert out.getvalue().endswith("Hel\n")


@both_outputs
async def test_text_stays_text(kind):
    odd = "[red]:cat:[/x]\x1b[2J\x9b\a\r\ud800"
    messages = [said(odd, source=odd), chunk("\x1b"), chunk("[31m"), *tool_use(odd, odd)]
    result = TaskResult(messages=[], stop_reason=odd)
    text = await shown(kind, *messages, result=result, output_stats=True)
    text = STYLE.sub("", text) if kind is Terminal else text
    assert text.replace("\n", "").isprintable()
    assert "\n" + r"[red]:cat:[/x]\x1b[2J\x9b\x07\r\ud800" + "\n" in text
    assert r"\x1b[31m" in text


@both_outputs
async def test_print_message_prints_as_the_console_does(kind):
    for message in (said("Hi."), chunk("H"), *tool_use()):
        with redirect_stdout(kind()) as out:
            print_message(message)
        assert out.getvalue() == await shown(kind, message)


async def test_images_are_drawn_only_in_iterm(monkeypatch):
    image = Image(PIL.Image.new("RGB", (1, 1)))
    message = MultiModalMessage(content=["Look.", image], source="ann")
    assert "Look.\n<image>" in await shown(Terminal, message)
    monkeypatch.setenv("TERM_PROGRAM", "iTerm.app")
    assert f"\x1b]1337;File=inline=1:{image.to_base64()}\a" in await shown(Terminal, message)
    assert "<image>" in await shown(Terminal, message, no_inline_images=True)
    assert "<image>" in await shown(io.StringIO, message)


async def test_a_stream_with_no_result_is_an_error():
    with pytest.raises(ValueError, match="no TaskResult or Response"):
        await Console(stream(said("Hi.")))


async def test_a_failure_to_print_closes_the_stream():
    messages = stream(said("1"), said("2"))
    with redirect_stdout(io.StringIO()) as out, pytest.raises(ValueError, match="closed file"):

        def write(text):
            raise ValueError("closed file")

        out.write = write
        await Console(messages)
    assert await anext(messages, None) is None


async def test_cancelling_stops_the_run():
    ended = []

    async def wait(prompt, token):
        scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    team = RoundRobinGroupChat([UserProxyAgent("you", input_func=wait)])
    with anyio.CancelScope() as scope:
        await Console(team.run_stream(task="Go."))
    assert ended == [True]


def answer(prompt):
    print(prompt)
    return "Fine."


async def answer_later(prompt, token):
    return answer(prompt)


@both_outputs
@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize("callback", [answer, answer_later])
async def test_a_prompt_has_a_line_of_its_own_after_what_was_said(kind, managed, callback):
    manager = UserInputManager(callback) if managed else None
    person = UserProxyAgent("you", input_func=manager.get_wrapped_callback() if manager else callback)
    team = RoundRobinGroupChat([writer("A long draft."), person], max_turns=2)
    with redirect_stdout(kind()) as out:
        result = await Console(team.run_stream(task="Go."), user_input_manager=manager)
    assert "\nA long draft.\nEnter your response: \n" in out.getvalue()
    assert "UserInputRequestedEvent" not in out.getvalue()
    assert result.messages[-1].content == "Fine."


async def test_a_managed_prompt_waits_to_be_released(capsys):
    manager = UserInputManager(answer_later)
    team = RoundRobinGroupChat(
        [UserProxyAgent("you", input_func=manager.get_wrapped_callback())], max_turns=1
    )
    messages = team.run_stream()
    request = await anext(messages)
    await anyio.wait_all_tasks_blocked()
    assert capsys.readouterr().out == ""
    manager.notify_event_received(request.request_id)
    reply, _ = [item async for item in messages]
    assert reply.content == "Fine."


def test_an_unanswered_prompt_does_not_hold_the_process_open():
    program = """
import anyio, threading
from greenroom.agents import UserProxyAgent
from greenroom.ui import Console, UserInputManager

asked = threading.Event()
manager = UserInputManager(lambda prompt: asked.set() or threading.Event().wait())
person = UserProxyAgent("you", input_func=manager.get_wrapped_callback())

async def main():
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: Console(person.run_stream(), user_input_manager=manager))
        await anyio.to_thread.run_sync(asked.wait)
        tasks.cancel_scope.cancel()

anyio.run(main)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
