"""`check`."""

from typing import Annotated

from typer import Option

from greenroom import teams
from greenroom.state import ConversationError, Store, open_store
from greenroom.teams._internal import Upgrade

from ._exits import Exit, TeamCodeError
from ._options import DEFAULT_STORE, AsJson, Location, TeamName, Trusted
from ._output import count, note, one_line, say, say_json, stdout_reserved
from ._teams import TeamMaker, UpgradeName, load_upgrade, team_maker


async def check(
    team: TeamName,
    label: Annotated[
        str | None,
        Option(metavar="NAME", help="The name that the team is served under. By default, the factory's."),
    ] = None,
    upgrade: UpgradeName = None,
    trusted: Trusted = False,
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> Exit:
    """Say which conversations would not carry on under this code. It makes no call, and writes nothing."""
    make, mend = team_maker(team, trusted), load_upgrade(upgrade)
    async with open_store(location, create=False) as store:
        if not (found := await store.conversations(team=label or team)):
            others = sorted({each.label for each in await store.conversations(newest=True, limit=1000)})
            if others:
                raise ValueError(f"No conversation is {label or team}'s. Pass one of {others} as --label.")
        with stdout_reserved(as_json):
            problems = {each.id: await _problem(store, each.id, make, mend) for each in found}
    stuck = [each for each in found if problems[each.id]]
    if as_json:
        listed = [{"id": each.id, "status": each.status, "problem": problems[each.id]} for each in stuck]
        say_json({"checked": len(found), "stuck": listed})
    else:
        for each in stuck:
            say(one_line(f"{each.id} ({each.status}): {problems[each.id]}"))
        note(f"Checked {count(len(found), 'conversation')}: {len(stuck) or 'none'} would not carry on.")
    return Exit.DIFFERENT if stuck else Exit.DONE


async def _problem(store: Store, id: str, make: TeamMaker, upgrade: Upgrade | None) -> str | None:
    try:
        recording = await store.read(id)
        async with await make(recording.task_context) as team:
            return await teams.check(team, recording, upgrade=upgrade)
    except (ConversationError, TeamCodeError) as error:
        return str(error)
