"""`replay`."""

from greenroom import teams
from greenroom.state import DivergenceError, Recording

from ._options import DEFAULT_STORE, AsJson, Location, Source, TeamName, Trusted, Until
from ._output import count, note, say, say_json, stdout_reserved
from ._saved import is_team_state
from ._sources import faults_in, read_source
from ._teams import load_team
from ._transcript import read_turns


async def replay(
    team: TeamName,
    source: Source,
    until: Until = None,
    trusted: Trusted = False,
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Run today's team on a record, with no model, tool or person. Exits with 1 where they part."""
    record = await read_source(source, location)
    if not isinstance(record, Recording):
        read_turns(source, record)  # names a fault before any of the team's code runs
        if not is_team_state(record):
            raise ValueError(
                f"{source}: a replay needs a TeamState, and this has no top-level 'agent_states'"
            )
    try:
        with stdout_reserved(as_json), faults_in(source):
            async with await load_team(team, trusted) as built:
                result = await teams.replay(built, record, until=until)
    except DivergenceError as error:
        if as_json:
            say_json(
                {"same": False, "turn": error.turn, "actor": error.actor, "difference": error.difference}
            )
        raise
    if as_json:
        checked = {"turns": result.turns, "steps": result.steps, "open_turn": result.open_turn}
        say_json({"same": True, "messages": len(result.messages), **checked})
    else:
        turns = count(result.turns, "turn") + (" and an open one" if result.open_turn else "")
        say(f"Replayed {count(len(result.messages), 'message')}, all as recorded.")
        note(f"Checked {turns}, with {count(result.steps, 'step')}.")
