"""`answer`, and how asks are put to a person."""

import os
import shlex
import signal
import sys

from click import argument

from greenroom.state import Ask, Store, open_store

from . import _options as options
from ._options import DEFAULT_STORE, STORE_VARIABLE, is_address, is_config
from ._output import note, one_line, say

_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_FORMS = {
    "input": "text",
    "approval": "yes or no",
    "outcome": "yes if it took effect, no to run it again, or its result",
    "signal": "no answer, only its signal",
}


@options.conversation
@argument("ask", help="The ask's id, which `show` prints.")
@argument("answer", help="Text, or yes or no.")
@options.store
async def answer(id: str, ask: str, answer: str, location: str) -> None:
    """Answer an ask that a conversation waits on. This needs no team: the next `run` acts on it."""
    async with open_store(location, create=False) as store:
        recording = await store.read(id)
        # If no such ask is waiting, the journal says why.
        waiting = next((each for each in recording.waiting if each.id == ask), None)
        await commit_answer(store, id, ask, parse_answer(waiting, answer) if waiting else answer)
        await store.refresh(recording)
    say(f"Answered {ask}.")
    advise(id, recording.label, location, recording.waiting)


async def commit_answer(store: Store, id: str, ask_id: str, value: str | bool) -> None:
    async with store.journal(id) as journal:
        await journal.answer(ask_id, value)


def describe_ask(ask: Ask) -> str:
    return one_line(f"Ask {ask.id} from {ask.actor}: {ask.prompt.strip()} ({_FORMS[ask.kind]})")


def prompt(ask: Ask) -> str | bool | None:
    """A person's answer, or None when the input ends or they press Ctrl-C."""
    # asyncio's handler would only cancel the task, which a blocked read does not notice.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        note(describe_ask(ask))
        while True:
            line = _read_line()
            try:
                return parse_answer(ask, line)
            except ValueError as error:
                note(str(error))
    except (EOFError, KeyboardInterrupt):
        note("")
        return None
    finally:
        signal.signal(signal.SIGINT, previous)


def advise(id: str, label: str, location: str, waiting: list[Ask], trusted: bool = False) -> None:
    """Print the open asks, and the commands that take a conversation further."""
    store = []
    if location != os.environ.get(STORE_VARIABLE, DEFAULT_STORE):
        store = ["--store", "URL" if is_address(location) else location]
    for ask in waiting:
        note(describe_ask(ask))
        if ask.kind != "signal":
            note("To answer: " + one_line(shlex.join(["greenroom", "answer", id, ask.id, "ANSWER", *store])))
        elif ask.signal:
            note(one_line(f"To send it: `signal({ask.signal!r}, value)` on the Conversation, or on a host"))
    team = [label if ":" in label or is_config(label) else "TEAM", *["--trusted"] * trusted]
    note("To carry on: " + one_line(shlex.join(["greenroom", "run", *team, "--id", id, *store])))


def parse_answer(ask: Ask, text: str) -> str | bool:
    if ask.kind == "input":
        return text
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    if ask.kind == "outcome" and word:
        return text
    raise ValueError(f"Answer {_FORMS[ask.kind]}, not {text!r}")


def _read_line() -> str:
    print("> ", end="", file=sys.stderr, flush=True)
    line = input()
    if not sys.stdin.isatty():
        note("")  # a terminal would have echoed the line's end
    return line.removesuffix("\r")
