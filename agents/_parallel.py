from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskStatus

from greenroom.state import Suspended

T = TypeVar("T")
Job = tuple[AbstractContextManager[None], Callable[[], Awaitable[T]]]


async def run_parallel(jobs: Sequence[Job[T]]) -> list[T]:
    """Run each call in its scope, all at once, and give their results in order.

    The first error cancels the rest and is raised as it is. A call that must wait for a person lets
    the others finish first, so that their steps are committed.
    """
    if len(jobs) == 1:
        with jobs[0][0]:
            return [await jobs[0][1]()]
    results: list[Any] = [None] * len(jobs)
    errors: list[BaseException] = []

    async def run(index: int, *, task_status: TaskStatus[None]) -> None:
        scope, call = jobs[index]
        task_status.started()
        try:
            with scope:
                results[index] = await call()
        except Suspended as error:
            errors.append(error)
        except BaseException as error:
            if isinstance(error, anyio.get_cancelled_exc_class()) and anyio.current_effective_deadline() < 0:
                raise
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for index in range(len(jobs)):
            await group.start(run, index)  # one by one, since trio would shuffle them
    if errors:
        raise next((error for error in errors if not isinstance(error, Suspended)), errors[0])
    return results
