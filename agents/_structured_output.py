"""Reading a model's reply as the type that was asked for."""

import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

ModelT = TypeVar("ModelT", bound=BaseModel)

_FENCE = re.compile(r"^(`{3,}+)[\w-]*+[ \t\r]*+\n(.*?)\n?\1[ \t\r]*+$", re.DOTALL | re.MULTILINE)


def read_output(kind: type[ModelT], text: str) -> ModelT:
    """Some models put their JSON in a Markdown fence. With several fences, none is guessed at."""
    fenced = [] if text.lstrip().startswith(("{", "[")) else _FENCE.findall(text)
    return kind.model_validate_json(fenced[0][1] if len(fenced) == 1 else text)


def correction(error: ValidationError) -> str:
    problems = (f"{'.'.join(map(str, each['loc'])) or 'the reply'}: {each['msg']}" for each in error.errors())
    return "\n".join(["That reply does not fit the schema. Send the whole JSON again, corrected.", *problems])
