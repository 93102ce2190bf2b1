"""A refund waits for approval, is killed, carries on and is replayed. Each act is a process of its own.

python examples/demo.py               # a small local model, with no key
python examples/demo.py --model NAME  # the server that the OPENAI_* variables name
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from greenroom import Approval, AssistantAgent, Conversation, RoundRobinGroupChat, open_store
from greenroom.agents import TaskResult
from greenroom.agents.messages import AnyMessage, TextMessage, ToolCallExecutionEvent, ToolCallRequestEvent
from greenroom.agents.models import (
    ChatCompletionClient,
    LocalChatCompletionClient,
    ModelError,
    OpenAIChatCompletionClient,
)
from greenroom.agents.tools import FunctionTool
from greenroom.state import DivergenceError, Store
from greenroom.teams import AgentError, replay
from greenroom.testing import scripted

TASK = "My kettle arrived broken. Please refund 64 euros for order 4821."
PROMPT = "You work at a shop's help desk. Use your tool to refund orders. Then confirm it in one sentence."


class Desk:
    """What each act starts from. Only the files in `folder` pass from one act to the next."""

    def __init__(self, model: ChatCompletionClient, store: Store, folder: Path) -> None:
        self.model, self.store, self.bank = model, store, folder / "bank.txt"

    def team(self, model: ChatCompletionClient, prompt: str = PROMPT) -> RoundRobinGroupChat:
        def refund(order: int, euros: int) -> str:
            with self.bank.open("a") as file:  # this bank is careless, and would pay a repeat too
                print(order, euros, file=file)
            return f"Refunded {euros} euros for order {order}."

        tool = FunctionTool(refund, "Refund an order.", needs_approval=True)
        clerk = AssistantAgent("clerk", model, tools=[tool], system_message=prompt, reflect_on_tool_use=True)
        return RoundRobinGroupChat([clerk], max_turns=1)

    def ticket(self) -> Conversation:
        return Conversation(self.team(self.model), self.store, "ticket-1")

    def expect_payments(self, expected: int) -> None:
        made = len(self.bank.read_text().splitlines()) if self.bank.exists() else 0
        say("bank", f"Payments so far: {made}")
        if made != expected:
            sys.exit(f"The demo failed: the bank has made {made} payments, and not {expected}.")


def say(who: str, text: str) -> None:
    print(f"   {who:<9} {text}".replace("\n", "\n" + " " * 13), flush=True)


def show(message: AnyMessage | TaskResult) -> None:
    if isinstance(message, ToolCallRequestEvent):
        for call in message.content:
            say(message.source, f"Wants to call {call.name}({' '.join(call.arguments.split())})")
    elif isinstance(message, ToolCallExecutionEvent):
        for result in message.content:
            say("tool", result.content)
    elif isinstance(message, TextMessage):
        say("customer" if message.source == "user" else message.source, message.content)


async def wait(desk: Desk) -> None:
    """1. A customer asks for a refund, which needs a manager's approval."""
    async with desk.ticket() as ticket:
        async for message in ticket.run_stream(task=TASK):
            show(message)
        if ticket.status != "waiting":
            sys.exit("The demo failed: the model did not call the tool.")
    desk.expect_payments(0)
    say("", "The process exits. The ticket waits in a SQLite file, and could do so for weeks.")


async def crash(desk: Desk) -> None:
    """2. The manager approves, and the process is killed at a bad moment."""
    async with desk.ticket() as ticket:
        for ask in ticket.waiting:
            say("manager", f"{ask.prompt} Yes.")
            await ticket.answer(ask.id, Approval(True, by="manager"))
        async for message in ticket.run_stream():
            show(message)
            if isinstance(message, ToolCallExecutionEvent):
                desk.expect_payments(1)
                say("kill -9", "The money has gone, and the customer has not been told.")
                os.kill(os.getpid(), signal.SIGKILL)
    sys.exit("The demo failed: the tool did not run.")


async def resume(desk: Desk) -> None:
    """3. Another process carries on from the middle of the clerk's turn."""
    async with desk.ticket() as ticket:
        show((await ticket.resume()).messages[-1])
    desk.expect_payments(1)
    say("", "The refund was read back from its record, and nobody was asked or paid twice.")


async def check(desk: Desk) -> None:
    """4. The ticket is now a test, which needs no model, no manager and no bank."""
    no_model = scripted()  # any call to this fails
    result = await replay(desk.team(no_model), desk.store, "ticket-1")
    say("replay", f"Today's code gives the same {len(result.messages)} messages.")
    try:
        await replay(
            desk.team(no_model, PROMPT.replace("refund orders", "offer vouchers")), desk.store, "ticket-1"
        )
    except DivergenceError as error:
        say("replay", f"After an edit to the prompt, it fails and shows where:\n{error}")
    else:
        sys.exit("The demo failed: the replay missed a change to the prompt.")
    desk.expect_payments(1)


ACTS = {"wait": wait, "crash": crash, "resume": resume, "replay": check}


async def play(act: str, folder: Path, name: str | None) -> None:
    print(f"\n{ACTS[act].__doc__} (process {os.getpid()})\n", flush=True)
    model: ChatCompletionClient
    model = OpenAIChatCompletionClient(model=name) if name else LocalChatCompletionClient()
    try:
        async with open_store(folder / "runs.db") as store:
            await ACTS[act](Desk(model, store, folder))
    finally:
        await model.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a model on the server that the OPENAI_* variables name")
    parser.add_argument("--act", choices=ACTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.act:
        asyncio.run(play(args.act, args.folder, args.model))
        return
    with tempfile.TemporaryDirectory(prefix="greenroom-demo-") as folder:
        for act in ACTS:
            command = [sys.executable, *sys.argv, "--act", act, "--folder", folder]
            if (status := subprocess.call(command)) != (-signal.SIGKILL if act == "crash" else 0):
                sys.exit(status)


if __name__ == "__main__":
    try:
        main()
    except (AgentError, ModelError) as error:
        sys.exit(f"The demo failed: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
