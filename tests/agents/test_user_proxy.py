import subprocess
import sys

import pytest

from greenroom.agents import UserProxyAgent
from greenroom.agents.messages import HandoffMessage
from support.chat import kinds, said


async def with_token(prompt, cancellation_token):
    return UserProxyAgent.InputRequestContext.request_id()


async def without_token(prompt):
    return UserProxyAgent.InputRequestContext.request_id()


def blocking(prompt):
    return UserProxyAgent.InputRequestContext.request_id()


class Inbox:
    async def __call__(self, prompt, cancellation_token):
        return UserProxyAgent.InputRequestContext.request_id()


@pytest.mark.parametrize("input_func", [with_token, without_token, blocking, Inbox()])
async def test_a_request_is_announced_and_then_answered(input_func):
    *items, _ = [item async for item in UserProxyAgent("me", input_func=input_func).run_stream()]
    assert kinds(items) == ["UserInputRequestedEvent", "TextMessage"]
    assert items[1].content == items[0].request_id


async def test_a_handoff_is_answered_with_a_handoff():
    task = HandoffMessage(content="help", source="bot", target="me")
    result = await UserProxyAgent("me", input_func=lambda prompt: "here").run(task=task)
    assert (said(result), result.messages[-1].target) == (["help", "here"], "bot")


async def test_an_input_error_is_wrapped():
    with pytest.raises(RuntimeError, match="user input") as caught:
        await UserProxyAgent("me", input_func=int).run()
    assert isinstance(caught.value.__cause__, ValueError)


PROGRAM = """
import anyio, os, sys, threading
from greenroom.agents import UserProxyAgent
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken

async def give_up(call):
    with anyio.move_on_after(0.1):
        await call

def stuck():
    threading.Event().wait()

async def main():
    reader, writer = os.pipe()
    os.dup2(reader, 0)
    proxy = UserProxyAgent("me")
    await give_up(proxy.run())
    os.write(writer, b"late\\n")
    await anyio.sleep(0.1)
    print((await proxy.run()).messages[-1].content)
    await give_up(UserProxyAgent("you", input_func=lambda prompt: input()).run())
    await give_up(FunctionTool(stuck, "").run_json({}, CancellationToken()))

anyio.run(main, backend=sys.argv[1])
"""


def test_abandoned_prompts_and_tools_lose_no_line_and_let_the_process_end(anyio_backend):
    command = [sys.executable, "-c", PROGRAM, anyio_backend]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("Enter your response: late\n")
