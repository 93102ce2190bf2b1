"""`run`."""

import asyncio
import shlex
from contextlib import suppress
from dataclasses import asdict
from typing import Any
from uuid import uuid4

from click import argument, option

from greenroom.agents import TaskResult
from greenroom.agents.messages import AnyMessage, TextMessage
from greenroom.state import (
    AlreadyAnsweredError,
    Ask,
    OpenTurnError,
    Store,
    StoreError,
    UnknownConversationError,
    open_store,
)
from greenroom.teams import Conversation
from greenroom.teams._internal import as_reply
from greenroom.ui import Console

from . import _options as options
from ._asks import advise, commit_answer, prompt
from ._exits import Exit
from ._output import count, note, one_line, say_json, stdout_reserved
from ._teams import load_team, load_upgrade


@options.team
@argument("task", required=False, help="With none, the conversation carries on.")
@option("--id", metavar="ID", help="By default, a new one.")
@option("--abandon", is_flag=True, help="Give up an unfinished turn.")
@option("--more", is_flag=True, help="Take more turns, though the last run finished.")
@options.upgrade
@options.trusted
@options.store
@options.as_json
async def run(
    team: str,
    task: str | None,
    id: str | None,
    abandon: bool,
    more: bool,
    upgrade: str | None,
    trusted: bool,
    location: str,
    as_json: bool,
) -> Exit:
    """Run a team durably, or carry a conversation on.

    Asks are answered at the prompt. When input ends, or with --json, the conversation is left waiting
    and the exit code is 3.
    """
    if id is None and task is None:
        raise ValueError("Give a task, or the --id of a conversation to carry on")
    id = uuid4().hex[:12] if id is None else id
    messages: list[AnyMessage] = []
    with stdout_reserved(as_json):
        async with (
            await load_team(
                team, trusted, await _context_of(location, id, has_task=task is not None)
            ) as built,
            open_store(location, create=task is not None) as store,
        ):
            if task is None:
                await store.read(id)  # a mistyped id must not start a conversation
            chat = Conversation(built, store, id, label=team, resumable=True, upgrade=load_upgrade(upgrade))
            note(f"Conversation {one_line(id)}")
            while True:
                async with chat:
                    if abandon:
                        await chat.abandon()
                    if task is not None or more or not (abandon or await _has_finished(chat, store)):
                        messages += (await _play(chat, task, quiet=as_json)).messages
                    waiting = chat.waiting
                # The conversation is closed while a person thinks, so another process may answer too.
                if not waiting or as_json or not await _answer_all(store, id, waiting):
                    break
                task, abandon, more = None, False, False
            end = await store.read(id)
    if as_json:
        facts = {"id": id, "status": end.status, "reason": end.reason, "turns": end.turns}
        say_json(
            facts | {"waiting": list(map(asdict, end.waiting)), "messages": [m.dump() for m in messages]}
        )
    if not waiting:
        turns = count(end.turns, "turn")
        note(one_line(f"Finished after {turns}: {end.reason}") if end.reason else f"Stopped after {turns}.")
        return Exit.DONE
    advise(id, team, location, end.waiting, trusted)
    return Exit.WAITING


async def _context_of(location: str, id: str, *, has_task: bool) -> dict[str, Any]:
    """The team is built before the store is made, so that a broken one leaves no file."""
    with suppress(StoreError, UnknownConversationError, ValueError):  # opening it for the run says why
        async with open_store(location, create=False) as store:
            recording = await store.read(id)
            return recording.context if has_task else recording.task_context
    return {}


async def _has_finished(chat: Conversation, store: Store) -> bool:
    """Carrying on must not start another round if the run had in fact ended, or was given up."""
    head = (await store.read(chat.id))._head
    has_ended = head.reason is not None or head.turn_record.attempt > 0  # a fork from mid-run has neither
    return head.status == "idle" and has_ended and not head.turn_is_open


async def _play(chat: Conversation, text: str | None, *, quiet: bool) -> TaskResult:
    task = None if text is None else await as_reply(TextMessage(source="user", content=text), chat.team)
    try:
        return await (chat.run(task=task) if quiet else Console(chat.run_stream(task=task)))
    except OpenTurnError:
        raise OpenTurnError(
            f"Turn {chat.turns + 1} of {chat.id!r} is unfinished. Give no task to carry on, or add --abandon."
        ) from None
    except asyncio.CancelledError:
        note(f"Interrupted. To carry on, run again with no task and --id {shlex.quote(chat.id)}")
        raise


async def _answer_all(store: Store, id: str, waiting: list[Ask]) -> bool:
    """Says whether any was answered."""
    waiting = [ask for ask in waiting if ask.kind != "signal"]
    for ask in waiting:
        if (value := prompt(ask)) is None:
            return False
        try:
            await commit_answer(store, id, ask.id, value)
        except AlreadyAnsweredError:
            note("Someone else answered first, and their answer stands.")
    return bool(waiting)
