"""A team books a table with a tool. Each act runs in a process of its own.

The team is saved as JSON, loaded, and asked about the booking. Then it books again in a conversation, is
killed halfway, carries on without booking twice, and is replayed with the model off. Last, its prompt is
changed, and a rerun shows what it would have done, with no table booked.

python examples/demo.py               # a small local model, with no key
python examples/demo.py --model NAME  # the server that the OPENAI_* variables name
"""

import argparse
import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from greenroom.agents import AssistantAgent, TaskResult
from greenroom.agents.messages import AnyMessage, ToolCallExecutionEvent
from greenroom.agents.models import (
    ChatCompletionClient,
    LocalChatCompletionClient,
    ModelError,
    OpenAIChatCompletionClient,
    ReplayChatCompletionClient,
)
from greenroom.state import open_store
from greenroom.teams import AgentError, Conversation, RerunResult, SelectorGroupChat, replay, rerun
from greenroom.teams.conditions import SourceMatchTermination
from greenroom.ui import Console

TASK = "Book a table for 4 guests under the name Ada."
PROMPT = "You are a restaurant's host. Answer the guest in one friendly sentence."
NEW_PROMPT = "You are a restaurant's host. Answer the guest in one friendly sentence, in French."


def next_speaker(messages: Sequence[AnyMessage]) -> str:
    """The clerk books once. From then on the host talks to the guest."""
    return "host" if any(message.source == "clerk" for message in messages) else "clerk"


def make_team(client: ChatCompletionClient, folder: Path, prompt: str) -> SelectorGroupChat:
    def book_table(name: str, guests: int) -> str:
        """Book a table at the restaurant."""
        number = random.randint(1000, 9999)  # no model can guess it
        with (folder / "bookings.txt").open("a") as file:
            print(number, file=file)
        return f"Booked a table for {guests} guests under the name {name}. The booking number is {number}."

    clerk = AssistantAgent(
        "clerk",
        client,
        tools=[book_table],
        system_message="You book restaurant tables with your tool.",
        model_client_stream=True,
    )
    host = AssistantAgent(
        "host",
        client,
        system_message=prompt,
        model_client_stream=True,
    )
    return SelectorGroupChat(
        [clerk, host],
        client,
        selector_func=next_speaker,
        termination_condition=SourceMatchTermination(["host"]),
    )


def bookings(folder: Path) -> list[str]:
    return (folder / "bookings.txt").read_text().split()


async def book(team: SelectorGroupChat, folder: Path) -> None:
    await Console(team.run_stream(task=TASK), output_stats=True)
    if not (folder / "bookings.txt").exists():
        sys.exit("The demo failed: the model did not call the tool.")
    (folder / "team.json").write_text(json.dumps(await team.save_state(), indent=2))
    print(f"\nSaved the team to {folder / 'team.json'}.", flush=True)


async def recall(team: SelectorGroupChat, folder: Path) -> None:
    await team.load_state(json.loads((folder / "team.json").read_text()))
    print("A new process has loaded it.")
    result = await Console(team.run_stream(task="What is my booking number?"), output_stats=True)
    number = bookings(folder)[0]
    if number not in result.messages[-1].to_text():
        sys.exit(f"The demo failed: the answer lacks the booking number, {number}.")
    print(f"\nThe team remembered booking {number}.")


async def crash(team: SelectorGroupChat, folder: Path) -> None:
    async def until_booked(chat: Conversation) -> AsyncIterator[AnyMessage | TaskResult]:
        async for message in chat.run_stream(task=TASK):
            yield message
            if isinstance(message, ToolCallExecutionEvent):
                print("\nkill -9, in the middle of the clerk's turn.", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

    print("\nThe same job again, in a conversation.")
    async with open_store(folder / "runs.db") as store, Conversation(team, store, "dinner") as chat:
        await Console(until_booked(chat))
    sys.exit("The demo failed: the model did not call the tool.")


async def resume(team: SelectorGroupChat, folder: Path) -> None:
    before = bookings(folder)
    print("A new process carries on.")
    async with open_store(folder / "runs.db") as store, Conversation(team, store, "dinner") as chat:
        await Console(chat.run_stream())
    if bookings(folder) != before:
        sys.exit("The demo failed: the table was booked twice.")
    print("\nThe tool did not run again.")


async def check(team: SelectorGroupChat, folder: Path) -> None:
    async with open_store(folder / "runs.db") as store:
        result = await replay(team, store, "dinner")
    print(f"With the model off, a replay gave the same {len(result.messages)} messages.")


async def what_if(team: SelectorGroupChat, folder: Path) -> None:
    before = bookings(folder)
    async with open_store(folder / "runs.db") as store:
        recording = await store.read("dinner")

    print("\nWhat if Ada had asked for 6 guests?", flush=True)
    edit = {recording.transcript[0].message["id"]: TASK.replace("4", "6")}
    tell(await rerun(team, recording, edit=edit))

    print(f"\nWhat if the host's prompt had been this?\n  {NEW_PROMPT}", flush=True)
    tell(await rerun(team, recording, judge=lambda recorded, today: recorded == today))

    if bookings(folder) != before:
        sys.exit("The demo failed: a rerun booked a table.")
    print("\nThe model was live, and no table was booked to find that out.")


def tell(result: RerunResult) -> None:
    if result.same:
        print("  The team would have done the same.")
    for change in result.changes:
        print(f"  In turn {change.turn}, {change.actor}: {change.before or 'nothing'}")
        print(f"  would have been: {change.after or 'nothing'}", flush=True)


ACTS = {"book": book, "recall": recall, "crash": crash, "resume": resume, "replay": check, "rerun": what_if}


async def play(act: str, folder: Path, model: str | None) -> None:
    client: ChatCompletionClient
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    if act == "replay":
        client = ReplayChatCompletionClient([], client.model_info)  # any call to this fails
    try:
        await ACTS[act](make_team(client, folder, NEW_PROMPT if act == "rerun" else PROMPT), folder)
    finally:
        await client.close()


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
