"""Reading a request, and noticing that its client has gone."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

_MOST_VALUES = 30_000  # checking a megabyte of tiny ones would hold every other request up for seconds


async def checked_json(request: Request) -> Any:
    """Unlike the standard parser, this one refuses lone surrogates and deep nesting."""
    try:
        values = [from_json(await request.body())]
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}") from None
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > _MOST_VALUES:
            raise HTTPException(413, f"The body has more than the limit of {_MOST_VALUES:,} JSON values")
    return values[0]


async def parsed(request: Request, shape: type[Body]) -> Body:
    try:
        return shape.model_validate(await checked_json(request))
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, each['loc'])) or 'body':.100}: {each['msg']:.200}"
            for each in error.errors()[:5]
        )
        raise HTTPException(400, "; ".join(faults)) from None


async def while_connected(request: Request, work: Callable[[], Awaitable[T]]) -> T:
    """Stop waiting for a reply once nobody is there to take it. The run goes on."""
    await request.body()
    results: list[T] = []
    failure: Exception = HTTPException(499, "The client has gone")

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        try:
            results.append(await work())
        except Exception as error:  # raised below, where no group wraps it
            failure = error
        tasks.cancel_scope.cancel()
    if not results:
        raise failure
    return results[0]
