"""`check`."""

from click import argument, option

from greenroom import teams
from greenroom.state import ActorCheck, ConversationError, Store, check_actors, open_store
from greenroom.teams._internal import Upgrade

from . import _options as options
from ._exits import Exit, TeamCodeError
from ._output import count, note, one_line, say, say_json, stdout_reserved
from ._teams import TeamMaker, actors_of, load_upgrade, team_maker


@argument("team", required=False, help="module:factory, path/to/file.py:factory or a config.")
@options.actors
@option("--label", metavar="NAME", help="The name that the team is served under. By default, the factory's.")
@options.upgrade
@options.trusted
@options.store
@options.as_json
async def check(
    team: str | None,
    actors: str | None,
    label: str | None,
    upgrade: str | None,
    trusted: bool,
    location: str,
    as_json: bool,
) -> Exit:
    """Say which conversations and actors would not carry on under this code. It calls and writes nothing."""
    if team is None and actors is None:
        raise ValueError("Name a TEAM, or --actors, or both")
    make, mend = team_maker(team, trusted) if team else None, load_upgrade(upgrade)
    register = actors_of(actors) if actors else None
    async with open_store(location, create=False) as store:
        found = await store.conversations(team=label or team) if team else []
        if team and not found:
            others = sorted({each.label for each in await store.conversations(newest=True, limit=1000)})
            if others:
                raise ValueError(f"No conversation is {label or team}'s. Pass one of {others} as --label.")
        with stdout_reserved(as_json):
            problems = {each.id: await _problem(store, each.id, make, mend) for each in found if make}
            of_actors = await check_actors(store, register) if register else ActorCheck()
    stuck = [each for each in found if problems[each.id]]
    if as_json:
        listed = [{"id": each.id, "status": each.status, "problem": problems[each.id]} for each in stuck]
        in_json = {
            "checked": of_actors.checked,
            "stuck": [{"id": str(id), "problem": problem} for id, problem in of_actors.problems.items()],
            "unsure": [{"id": str(id), "problem": doubt} for id, doubt in of_actors.unsure.items()],
            "other_types": sorted(of_actors.other_types),
        }
        say_json({"checked": len(found), "stuck": listed, **({"actors": in_json} if actors else {})})
    else:
        for each in stuck:
            say(one_line(f"{each.id} ({each.status}): {problems[each.id]}"))
        if team:
            note(f"Checked {count(len(found), 'conversation')}: {_verdict(len(stuck))}.")
        if actors:
            _report(of_actors)
    return Exit.DIFFERENT if stuck or of_actors.problems else Exit.DONE


def _report(result: ActorCheck) -> None:
    for id, problem in result.problems.items():
        say(one_line(f"{id}: {problem}"))
    for id, doubt in result.unsure.items():
        note(one_line(f"{id} can't be followed to its end: {doubt}"))
    note(f"Checked {count(result.checked, 'actor')}: {_verdict(len(result.problems))}.")
    if result.other_types:
        note(one_line(f"Not registered, and so not checked: {', '.join(sorted(result.other_types))}"))


async def _problem(store: Store, id: str, make: TeamMaker, upgrade: Upgrade | None) -> str | None:
    try:
        recording = await store.read(id)
        async with await make(recording.task_context) as team:
            return await teams.check(team, recording, upgrade=upgrade)
    except (ConversationError, TeamCodeError) as error:
        return str(error)


def _verdict(stuck: int) -> str:
    return f"{stuck} would not carry on" if stuck else "all would carry on"
