"""What a model is told of a tool's result. Nothing is left out without a mark."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from greenroom.runtime import call_function

MAX_ITEMS = 10_000


def result_text(value: Any) -> str:
    if not isinstance(value, BaseModel):
        return str(_unabridged(value))
    with suppress(ValueError):  # it holds bytes that are not text, say, or an array
        return json.dumps(value.model_dump(mode="json"), ensure_ascii=False)
    plain = to_jsonable_python(_unabridged(value.model_dump()), bytes_mode="base64", fallback=str)
    return json.dumps(plain, ensure_ascii=False)


async def drained(value: Any) -> Any:
    """The items of a generator, which does its work only as it is read. Any other value as it is."""
    if isinstance(value, AsyncIterator):
        items, end = list[Any](), object()
        while len(items) <= MAX_ITEMS and (item := await anext(value, end)) is not end:
            items.append(item)
    elif isinstance(value, Iterator) and not hasattr(value, "read"):  # an open file is its caller's
        items = await call_function(partial(list, islice(value, MAX_ITEMS + 1)))
    else:
        return value
    return [*items[:MAX_ITEMS], f"(cut off after {MAX_ITEMS:,} items)"] if len(items) > MAX_ITEMS else items


def _unabridged(value: Any) -> Any:
    """Arrays and data frames print with `...` for most of their content."""
    kind = type(value)
    if kind is dict:
        return {key: _unabridged(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(_unabridged, value))
    match kind.__module__.partition(".")[0]:
        case "numpy" if hasattr(value, "tolist"):
            return value.tolist()
        case "pandas" if hasattr(value, "to_csv"):
            return value.to_csv()
        case "pandas" | "polars" if hasattr(value, "to_list"):
            return value.to_list()
        case "polars" if hasattr(value, "write_csv"):
            return value.write_csv()
    return value
