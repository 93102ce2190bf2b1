"""Plays many records at once, for `replay` and `rerun`."""

import os
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

import anyio

from greenroom.agents.models import RequestUsage
from greenroom.state import Recording, Status, Store, UnknownConversationError, open_store, read_file
from greenroom.teams import BaseGroupChat, Change, CostCapError, TurnPair

from ._exits import Exit
from ._options import read_age
from ._output import note, one_line
from ._saved import is_team_state, read_state
from ._teams import TeamMaker

Record = Recording | dict[str, Any]
Verdict = Literal["same", "changed", "failed", "capped", "skipped"]

UNCHECKED = "{} was not checked: its saved messages stood in."

_SUFFIXES = (".journal", ".json")
_MOST_NAMED = 5


@dataclass(slots=True)
class Outcome:
    name: str
    verdict: Verdict = "same"
    changes: list[Change] = field(default_factory=list)
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    """What is worth knowing, and is no change."""
    turns: int = 0
    usage: RequestUsage = field(default_factory=lambda: RequestUsage(0, 0))
    seconds: float = 0
    pairs: list[TurnPair] = field(default_factory=list)
    is_reworded: bool = False

    @property
    def cause(self) -> str | None:
        """That of its first change, from which the others may follow."""
        return self.problem or (self.changes[0].cause if self.changes else None)


@dataclass(frozen=True, slots=True)
class Batch:
    command: str
    team: str
    outcomes: list[Outcome]
    usage: RequestUsage
    seconds: float

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter[str](outcome.verdict for outcome in self.outcomes)
        return {verdict: counts[verdict] for verdict in ("same", "changed", "failed", "capped", "skipped")}

    @property
    def groups(self) -> list[list[Outcome]]:
        """The outcomes that have a cause in common: changes first, and the commonest first."""
        groups: dict[tuple[Verdict, str], list[Outcome]] = {}
        for outcome in self.outcomes:
            if outcome.cause is not None:
                groups.setdefault((outcome.verdict, outcome.cause), []).append(outcome)
        order = list(self.counts)
        return sorted(groups.values(), key=lambda group: (order.index(group[0].verdict), -len(group)))

    @property
    def notes(self) -> list[tuple[str, int]]:
        return Counter(note for outcome in self.outcomes for note in outcome.notes).most_common()

    @property
    def exit(self) -> Exit:
        counts = self.counts
        if counts["changed"]:
            return Exit.DIFFERENT
        if counts["failed"] or counts["capped"]:
            return Exit.TEAM_FAILED
        return Exit.DONE if counts["same"] else Exit.BAD_INPUT


@dataclass(frozen=True, slots=True)
class Selection:
    """Which records to play: those that `sources` name, or else those of the store that pass the filters."""

    sources: Sequence[str]
    location: str
    everything: bool
    of_team: str | None
    owner: str | None
    status: Status | None
    newer_than: str | None
    older_than: str | None

    @property
    def is_filtered(self) -> bool:
        filters = self.of_team, self.owner, self.status, self.newer_than, self.older_than
        return self.everything or any(each is not None for each in filters)

    @property
    def is_one(self) -> bool:
        return len(self.sources) == 1 and not self.is_filtered and not os.path.isdir(self.sources[0])

    async def find(self, stack: AsyncExitStack) -> tuple[list[str | Path], Store | None]:
        """The ids and files, with the store if there are ids."""
        if self.is_filtered == bool(self.sources):
            raise ValueError(
                "Name conversations, files or folders, or else pick from the store, as with --all"
            )
        found: list[str | Path] = []
        for source in self.sources:
            if os.path.isdir(source):
                found += _records_in(Path(source))
            else:
                found.append(Path(source) if os.path.exists(source) else source)
        store = None
        if self.is_filtered or any(isinstance(each, str) for each in found):
            store = await stack.enter_async_context(open_store(self.location, create=False))
        if store and self.is_filtered:
            found += await self._listed(store)
        if not found:
            raise UnknownConversationError(
                "No conversation matches. In a folder, each is a .journal or a .json."
            )
        return list(dict.fromkeys(found)), store

    async def _listed(self, store: Store) -> list[str]:
        most = timedelta.max if self.newer_than is None else read_age(self.newer_than)
        least = timedelta.min if self.older_than is None else read_age(self.older_than)
        listed = await store.conversations(team=self.of_team, owner=self.owner, status=self.status)
        now = datetime.now(UTC)
        return [each.id for each in listed if least <= now - each.updated <= most]


def _records_in(folder: Path) -> list[Path]:
    """macOS keeps a file's attributes beside it, as `._NAME`, in archives and on shared drives."""
    files = sorted(each for each in folder.rglob("*") if not (each.is_dir() or each.name.startswith("._")))
    others = [each.relative_to(folder) for each in files if each.suffix.lower() not in _SUFFIXES]
    if others := [each for each in others if not any(part.startswith(".") for part in each.parts)]:
        names = ", ".join(map(str, others[:_MOST_NAMED]))
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        note(one_line(f"Left out of {folder}, as neither .journal nor .json: {names}{more}"))
    return [each for each in files if each.suffix.lower() in _SUFFIXES]


Play = Callable[[BaseGroupChat, Record, Outcome], Awaitable[None]]


async def play_all(selection: Selection, make_team: TeamMaker, play: Play, jobs: int) -> list[Outcome]:
    """Each on a team of its own. One that fails does not stop the others."""
    async with AsyncExitStack() as stack:
        found, store = await selection.find(stack)
        outcomes = [Outcome(str(each)) for each in found]
        queue = zip(found, outcomes, strict=True)

        async def work(advance: Callable[[], None]) -> None:
            for source, outcome in queue:
                began = time.perf_counter()
                try:
                    await _play_one(source, store, make_team, play, outcome)
                except CostCapError as error:
                    outcome.verdict, outcome.problem = "capped", str(error)
                except Exception as error:
                    # Less its name, so that equal failures fall into one group.
                    problem = str(error).removeprefix(f"{source}: ").replace(repr(outcome.name), "...")
                    outcome.verdict, outcome.problem = "failed", f"{type(error).__name__}: {problem}"
                outcome.seconds = time.perf_counter() - began
                advance()

        with _progress(len(found)) as advance:
            async with anyio.create_task_group() as group:
                for _ in range(min(jobs, len(found))):
                    group.start_soon(work, advance)
    return outcomes


async def _play_one(
    source: str | Path, store: Store | None, make_team: TeamMaker, play: Play, outcome: Outcome
) -> None:
    record = await store.read(source) if store and isinstance(source, str) else read_file(source)
    if isinstance(record, Recording) and record.rerun_of is not None:
        outcome.verdict, outcome.problem = "skipped", "It is the record of a rerun"
    elif isinstance(record, Recording) and not record.turns and not record.speakers(1):
        outcome.verdict, outcome.problem = "skipped", "It has no turn"
    elif not isinstance(record, Recording) and not is_team_state(record):
        outcome.verdict, outcome.problem = "skipped", "It is not a TeamState"
    else:
        if not isinstance(record, Recording):
            read_state(record)  # names the field at fault before any model is paid
        async with await make_team(record.context if isinstance(record, Recording) else None) as team:
            await play(team, record, outcome)
        outcome.verdict = "changed" if outcome.changes else "same"


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda: progress.advance(task)
