"""`show` and `diff`."""

import json
from dataclasses import asdict
from difflib import unified_diff
from itertools import zip_longest
from typing import Any

from click import IntRange, argument, option

from greenroom.state import Recording

from . import _options as options
from ._asks import describe_ask
from ._exits import Exit
from ._output import count, note, one_line, say, say_json
from ._sources import read_source, read_source_and_queue
from ._transcript import Transcript, last_turn, lines, read_turns, select, usage_of

_turn = option("--turn", type=IntRange(0), metavar="N", help="Only this turn.")

_SOURCE_HELP = "A conversation's id, an exported conversation or a state file."
_NO_TRANSCRIPT = "it holds no transcript, as its top-level 'type' is not TeamState or AssistantAgentState"


@argument("source", help=_SOURCE_HELP)
@_turn
@options.until
@options.store
@options.as_json
async def show(source: str, turn: int | None, until: int | None, location: str, as_json: bool) -> None:
    """Print a conversation or a saved state as a transcript, with its tool calls and tokens."""
    record, queued = await read_source_and_queue(source, location)
    if (whole := read_turns(source, record)) is None:
        note(f"{source}: {_NO_TRANSCRIPT}. Showing it as a custom agent's state.")
        if as_json:
            say_json({"state": record})
        else:
            say(json.dumps(record, indent=2, ensure_ascii=False))
        return
    _check_turns(last_turn(whole), turn, until)
    turns = select(whole, turn, until)
    usages = [usage for _, message in turns if (usage := usage_of(message))]
    read, written = sum(read for read, _ in usages), sum(written for _, written in usages)
    if isinstance(record, Recording) and turn is until is None:  # with the calls that no message reports
        read, written = record.usage.prompt_tokens, record.usage.completion_tokens
    if as_json:
        facts = _facts(record, queued) if isinstance(record, Recording) else {"turns": last_turn(whole)}
        messages = [{"turn": number, "message": message} for number, message in turns]
        say_json({**facts, "prompt_tokens": read, "completion_tokens": written, "messages": messages})
        return
    for _, line in lines(turns, tokens=True):
        say(line)
    say(f"\n{count(len(turns), 'message')}" + (f", {read:,} tokens in, {written:,} out" if usages else ""))
    if isinstance(record, Recording):
        _say_standing(record, queued)


@argument("first", help=_SOURCE_HELP)
@argument("second", help=_SOURCE_HELP)
@_turn
@options.until
@options.store
@options.as_json
async def diff(
    first: str, second: str, turn: int | None, until: int | None, location: str, as_json: bool
) -> Exit:
    """Compare two transcripts, apart from ids, times and tokens. Exits with 1 if they differ."""
    both = [await _transcript(source, location) for source in (first, second)]
    _check_turns(max(map(last_turn, both)), turn, until)
    old, new = (list(lines(select(turns, turn, until), tokens=False)) for turns in both)
    unequal = next((pair for pair in zip_longest(old, new) if pair[0] != pair[1]), ())
    parted = min((line[0] for line in unequal if line), default=None)
    changes = unified_diff([text for _, text in old], [text for _, text in new], first, second, lineterm="")
    if as_json:
        say_json({"same": parted is None, "turn": parted, "diff": list(changes)})
    else:
        for line in changes:
            say(line)
    return Exit.DONE if parted is None else Exit.DIFFERENT


async def _transcript(source: str, location: str) -> Transcript:
    if (turns := read_turns(source, await read_source(source, location))) is None:
        raise ValueError(f"{source}: {_NO_TRANSCRIPT}")
    return turns


def _check_turns(last: int, *wanted: int | None) -> None:
    if (furthest := max(turn or 0 for turn in wanted)) > last:
        raise ValueError(f"There are turns 0 to {last}, and no turn {furthest}")


def _facts(recording: Recording, queued: int) -> dict[str, Any]:
    parent = recording.parent
    return {
        "id": recording.id,
        "label": recording.label,
        "parent": parent and {"id": parent[0], "turn": parent[1]},
        "status": recording.status,
        "reason": recording.reason,
        "turns": recording.turns,
        "waiting": [asdict(ask) for ask in recording.waiting],
        "queued": queued,
    }


def _say_standing(recording: Recording, queued: int) -> None:
    origin = ", forked from {} at turn {},".format(*recording.parent) if recording.parent else ""
    reason = f": {recording.reason}" if recording.reason and recording.status != "running" else ""
    say(
        one_line(
            f"{recording.id}{origin} is {recording.status} after {count(recording.turns, 'turn')}{reason}"
        )
    )
    if recording.rerun_of is not None:
        say(
            one_line(
                f"A rerun of {recording.rerun_of}: its results are from that record, or from live tools."
            )
        )
    for ask in recording.waiting:
        say(describe_ask(ask))
    if queued:
        say(f"Queued: {count(queued, 'task')}")
