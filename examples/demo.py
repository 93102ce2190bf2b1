"""A team books a table with a tool and is saved as JSON. A new process loads it and asks about the booking.

python examples/demo.py               # a small local model, with no key
python examples/demo.py --model NAME  # the server that the OPENAI_* variables name
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import AnyMessage
from greenroom.agents.models import (
    ChatCompletionClient,
    LocalChatCompletionClient,
    ModelError,
    OpenAIChatCompletionClient,
)
from greenroom.teams import AgentError, SelectorGroupChat
from greenroom.teams.conditions import SourceMatchTermination
from greenroom.ui import Console


def next_speaker(messages: Sequence[AnyMessage]) -> str:
    """The clerk books once. From then on the host talks to the guest."""
    return "host" if any(message.source == "clerk" for message in messages) else "clerk"


def make_team(client: ChatCompletionClient, folder: Path) -> SelectorGroupChat:
    def book_table(name: str, guests: int) -> str:
        """Book a table at the restaurant."""
        number = random.randint(1000, 9999)  # no model can guess it
        with (folder / "bookings.txt").open("a") as bookings:
            print(number, file=bookings)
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
        system_message="You are a restaurant's host. Answer the guest in one friendly sentence.",
        model_client_stream=True,
    )
    return SelectorGroupChat(
        [clerk, host],
        client,
        selector_func=next_speaker,
        termination_condition=SourceMatchTermination(["host"]),
    )


async def book(team: SelectorGroupChat, folder: Path) -> None:
    await Console(team.run_stream(task="Book a table for 4 guests under the name Ada."), output_stats=True)
    if not (folder / "bookings.txt").exists():
        sys.exit("The demo failed: the model did not call the tool.")
    (folder / "team.json").write_text(json.dumps(await team.save_state(), indent=2))
    print(f"\nSaved the team to {folder / 'team.json'}.", flush=True)


async def recall(team: SelectorGroupChat, folder: Path) -> None:
    await team.load_state(json.loads((folder / "team.json").read_text()))
    print("A new process has loaded it.")
    result = await Console(team.run_stream(task="What is my booking number?"), output_stats=True)
    number = (folder / "bookings.txt").read_text().split()[0]
    if number not in result.messages[-1].to_text():
        sys.exit(f"The demo failed: the answer lacks the booking number, {number}.")
    print(f"\nThe team remembered booking {number}.")


ACTS = {"book": book, "recall": recall}


async def play(act: str, folder: Path, model: str | None) -> None:
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    try:
        await ACTS[act](make_team(client, folder), folder)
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
        for act in ACTS:  # each in a process of its own
            command = [sys.executable, *sys.argv, "--act", act, "--folder", folder]
            if status := subprocess.call(command):
                sys.exit(status)


if __name__ == "__main__":
    try:
        main()
    except (AgentError, ModelError) as error:
        sys.exit(f"The demo failed: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
