"""`rerun`."""

import math
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from click import IntRange, option

from greenroom import teams
from greenroom.state import ConversationExistsError, Recording, UnknownConversationError, open_store

from . import _options as options
from ._batch import UNCHECKED, Batch, Outcome, Record, Selection, play_all
from ._exits import Exit
from ._output import stdout_reserved
from ._reports import Reports
from ._teams import find_function, team_maker

_UNJUDGED = "The wording differs, and may mean something else. Add --judge to compare that too."


@options.team
@options.records
@option("--from-turn", type=IntRange(1), default=1, metavar="N", help="The first turn to play live.")
@options.edit
@option("--live-tool", multiple=True, metavar="NAME", help="Let this tool really run.")
@option("--judge", metavar="MODULE:FUNCTION", help="Compares two wordings.")
@option("--max-cost", type=float, metavar="USD", help="Call no model past this.")
@option("--save", metavar="NAME", help="Store each result as ID-NAME, to view.")
@options.jobs
@options.junit
@options.html
@options.trusted
@options.store
@options.as_json
async def rerun(
    team: str,
    from_turn: int,
    edit: Sequence[str],
    live_tool: Sequence[str],
    judge: str | None,
    max_cost: float | None,
    save: str | None,
    jobs: int,
    junit: Path | None,
    html: Path | None,
    trusted: bool,
    location: str,
    as_json: bool,
    **records: Any,
) -> Exit:
    """Run today's models on records, with no effects. Exits with 1 if the team would do otherwise."""
    selection = Selection(location=location, **records)
    reports, edits, began = Reports(as_json, junit, html), options.read_edits(edit), time.perf_counter()
    cap = teams.CostCap(math.inf if max_cost is None else max_cost)  # it counts those that fail too

    async def play(built: teams.BaseGroupChat, record: Record, outcome: Outcome) -> None:
        id = f"{record.id if isinstance(record, Recording) else Path(outcome.name).stem}-{save}"
        if store is not None:
            with suppress(UnknownConversationError):  # say so before any model is paid
                await store.overview(id)
                raise ConversationExistsError(f"A rerun is saved as {save!r} already")
        result = await teams.rerun(
            built,
            record,
            from_turn=from_turn,
            edit=edits,
            live_tools=live_tool,
            judge=agrees,
            cap=cap,
            factory=make_team,
        )
        outcome.changes, outcome.turns, outcome.usage = result.changes, result.turns, result.usage
        outcome.pairs = result.pairs if html else []
        outcome.is_reworded = any(pair.is_reworded for pair in result.pairs)
        if outcome.is_reworded and result.same and agrees is None:
            outcome.notes.append(_UNJUDGED)
        outcome.notes += map(UNCHECKED.format, result.unchecked)
        if store is not None:
            await store.add(result.recording, to=id)

    async with AsyncExitStack() as stack:
        stack.enter_context(stdout_reserved(as_json))
        agrees = None if judge is None else find_function(judge)
        make_team = team_maker(team, trusted)
        store = None if save is None else await stack.enter_async_context(open_store(location))
        outcomes = await play_all(selection, make_team, play, jobs)
    return reports.give(Batch("rerun", team, outcomes, cap.spent, time.perf_counter() - began))
