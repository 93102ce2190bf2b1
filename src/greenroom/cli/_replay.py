"""`replay`."""

import time
from pathlib import Path
from typing import Any

from greenroom import teams
from greenroom.agents.models import RequestUsage
from greenroom.state import DivergenceError, Recording

from . import _options as options
from ._batch import UNCHECKED, Batch, Outcome, Record, Selection, play_all
from ._exits import Exit
from ._output import count, note, say, say_json, stdout_reserved
from ._reports import Reports
from ._saved import is_team_state
from ._sources import faults_in, read_source
from ._teams import team_maker
from ._transcript import read_turns


@options.team
@options.records
@options.until
@options.jobs
@options.junit
@options.html
@options.trusted
@options.store
@options.as_json
async def replay(
    team: str,
    until: int | None,
    jobs: int,
    junit: Path | None,
    html: Path | None,
    trusted: bool,
    location: str,
    as_json: bool,
    **records: Any,
) -> Exit:
    """Run today's team on records, with no model, tool or person. Exits with 1 where they part."""
    selection = Selection(location=location, **records)
    if selection.is_one and not (junit or html):
        return await _replay_one(team, selection.sources[0], until, trusted, location, as_json)

    async def play(built: teams.BaseGroupChat, record: Record, outcome: Outcome) -> None:
        try:
            result = await teams.replay(built, record, until=until, factory=make_team)
        except DivergenceError as error:
            outcome.changes, outcome.turns = [_as_change(error)], error.turn - 1
        else:
            outcome.turns, outcome.notes = result.turns, _notes(result)

    reports, began = Reports(as_json, junit, html), time.perf_counter()
    with stdout_reserved(as_json):
        make_team = team_maker(team, trusted)
        outcomes = await play_all(selection, make_team, play, jobs)
    return reports.give(Batch("replay", team, outcomes, RequestUsage(0, 0), time.perf_counter() - began))


async def _replay_one(
    team: str, source: str, until: int | None, trusted: bool, location: str, as_json: bool
) -> Exit:
    record = await read_source(source, location)
    if not isinstance(record, Recording):
        read_turns(source, record)  # names a fault before any of the team's code runs
        if not is_team_state(record):
            raise ValueError(
                f"{source}: a replay needs a TeamState, and this has no top-level 'agent_states'"
            )
    context = record.context if isinstance(record, Recording) else None
    try:
        with stdout_reserved(as_json), faults_in(source):
            make_team = team_maker(team, trusted)
            async with await make_team(context) as built:
                result = await teams.replay(built, record, until=until, factory=make_team)
    except DivergenceError as error:
        if as_json:
            say_json(
                {"same": False, "turn": error.turn, "actor": error.actor, "difference": error.difference}
            )
        raise
    if as_json:
        checked = {"turns": result.turns, "steps": result.steps, "open_turn": result.open_turn}
        say_json({"same": True, "messages": len(result.messages), **checked, "notes": _notes(result)})
    else:
        turns = count(result.turns, "turn") + (" and an open one" if result.open_turn else "")
        say(f"Replayed {count(len(result.messages), 'message')}, all as recorded.")
        note("\n".join([f"Checked {turns}, with {count(result.steps, 'step')}.", *_notes(result)]))
    return Exit.DONE


def _notes(result: teams.ReplayResult) -> list[str]:
    unchecked = map(UNCHECKED.format, result.unchecked)
    return [*(f"{change.cause}." for change in result.model_changes), *unchecked]


def _as_change(error: DivergenceError) -> teams.Change:
    """Its cause has the lines that differ and none around them, which may quote one conversation."""
    heading, *lines = error.difference.split("\n")
    changed = [line for line in lines[2:] if line.startswith(("-", "+"))]
    before, after = ("\n".join(line[1:] for line in changed if line[0] == sign) for sign in "-+")
    cause = "\n".join([f"{error.actor}: {heading}", *changed])
    return teams.Change("divergence", error.turn, error.actor, before or None, after or heading, cause)
