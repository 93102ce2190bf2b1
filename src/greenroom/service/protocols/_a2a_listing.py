"""A2A's ListTasks. The store indexes conversations and not their tasks, so it reads the most recent ones."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from a2a.types import a2a_pb2 as pb
from a2a.utils import errors
from a2a.utils.task import decode_page_token, encode_page_token, validate_history_length, validate_page_size

from greenroom.state import UnknownConversationError

from .._routes import Visit
from ._a2a_tasks import changed_at, state_of, task_id, task_view
from ._session import ProtocolSession

_PAGE_SIZE = 50
_COUNTED = 200  # conversations that are read for `totalSize`, even if the page needs fewer

_Place = tuple[int, str]
"""A task's time and id. The list is in falling order of these."""


async def list_tasks(visit: Visit, team: str, wish: pb.ListTasksRequest) -> pb.ListTasksResponse:
    size = wish.page_size if wish.HasField("page_size") else _PAGE_SIZE
    validate_page_size(size)
    validate_history_length(wish)
    before = _place(wish.page_token) if wish.page_token else None
    since = wish.status_timestamp_after.ToMicroseconds()
    page: list[tuple[_Place, pb.Task]] = []  # and one more, to tell whether there is another page
    total = read = 0
    async with aclosing(_conversations(visit, team, wish.context_id)) as conversations:
        async for session, written in conversations:
            # No task of this conversation, or of one that follows, has changed since it was written to.
            if written < since or (read >= _COUNTED and len(page) > size and written < page[-1][0][0]):
                break
            read += 1
            for exchange in reversed(session.own_exchanges):
                place = changed_at(exchange), task_id(session, exchange)
                if place[0] < since or wish.status not in (0, state_of(session, exchange)):
                    continue
                total += 1
                if (before is None or place < before) and (len(page) <= size or place > page[-1][0]):
                    page.append((place, task_view(session, exchange)))
                    page = sorted(page, key=lambda each: each[0], reverse=True)[: size + 1]
    tasks = [task for _, task in page[:size]]
    if not wish.include_artifacts:
        for task in tasks:
            del task.artifacts[:]
    token = encode_page_token("{} {}".format(*page[size - 1][0])) if len(page) > size else ""
    return pb.ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=total)


async def _conversations(
    visit: Visit, team: str, context_id: str
) -> AsyncGenerator[tuple[ProtocolSession, float]]:
    """Those that the request may read, latest first, each with the microsecond of its last write."""
    if context_id:
        with suppress(UnknownConversationError):
            yield await ProtocolSession.open(visit, team, context_id), math.inf
        return
    async with aclosing(visit.conversations("", _COUNTED, team=team, newest=True)) as found:
        async for each in found:
            if session := await ProtocolSession.existing(visit, team, each.id):
                yield session, each.updated.timestamp() * 1e6 + 1


def _place(token: str) -> _Place:
    time, _, id = decode_page_token(token).partition(" ")
    if not (time.isdecimal() and len(time) < 20 and id):
        raise errors.InvalidParamsError(message="pageToken is not the nextPageToken of an earlier page")
    return int(time), id
