"""A notebook's code cells: where each stands in the JSON text, and what in it is Python."""

import io
import json
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._findings import Edit

_GAP = re.compile(r"[\s,:]*")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_MAGIC = re.compile(r"\s*(?:[%!?]|[\w.,()\[\] ]+=\s*[%!]|[\w.*]+\?\??\s*$)")


@dataclass
class Cell:
    number: int
    code: str
    start: int
    raw: str

    def replace(self, code: str) -> Edit:
        """The edit to the notebook's text that gives this cell new code, in the old code's JSON layout."""
        escaped = self.raw.isascii()
        if self.raw.startswith('"'):
            raw = json.dumps(code, ensure_ascii=escaped)
        else:
            old = [(start, end) for _, start, end in _members(self.raw, 0)]
            spelled = {json.loads(self.raw[start:end]): self.raw[start:end] for start, end in old}
            opening, closing = self.raw[: old[0][0]], self.raw[old[-1][1] :]
            joint = self.raw[old[0][1] : old[1][0]] if len(old) > 1 else f",{opening[1:]}"
            lines = [
                spelled.get(line) or json.dumps(line, ensure_ascii=escaped) for line in _LINE.findall(code)
            ]
            raw = opening + joint.join(lines) + closing
        return Edit(self.start, self.start + len(self.raw), raw)


def code_cells(text: str) -> list[Cell]:
    notebook = json.loads(text.removeprefix("\ufeff"))
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise ValueError("this is not a notebook of format 4: it has no list of cells")
    cells = []
    places = _members(text, _member(text, text.index("{"), "cells")[0])
    for number, (cell, (_, at, _)) in enumerate(zip(notebook["cells"], places, strict=True), 1):
        if not isinstance(cell, dict) or cell.get("cell_type") not in ("code", "markdown", "raw"):
            raise ValueError(f"cell {number}: its cell_type is not code, markdown or raw")
        if cell["cell_type"] == "code":
            source = cell.get("source")
            if not isinstance(source, str | list) or not all(isinstance(line, str) for line in source):
                raise ValueError(f"cell {number}: its source is not text")
            start, end = _member(text, at, "source")
            cells.append(Cell(number, "".join(source), start, text[start:end]))
    return cells


def without_magics(code: str) -> str:
    """The code with each IPython-only line made a Python statement of the same length."""
    done, continued = "", False
    for line in _LINE.findall(code):
        if continued or (_MAGIC.match(line) and _between_statements(done)):
            blank = re.sub(r"\S", " ", line)
            margin = len(line) - len(line.lstrip())
            done += blank if continued else f"{blank[:margin]}0{blank[margin + 1 :]}"
            continued = line.rstrip("\r\n").endswith("\\")
        else:
            done += line
    return done


def _between_statements(code: str) -> bool:
    try:
        list(tokenize.generate_tokens(io.StringIO(code).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _member(text: str, at: int, key: str) -> tuple[int, int]:
    return {name: (start, end) for name, start, end in _members(text, at)}[key]


def _members(text: str, at: int) -> Iterator[tuple[Any, int, int]]:
    """The key, if any, and the span of each value in the valid JSON object or array that opens at `at`."""
    decoder, keyed, key = json.JSONDecoder(), text[at] == "{", None
    at = _skip(text, at + 1)
    while text[at] not in "]}":
        if keyed:
            key, at = decoder.raw_decode(text, at)
            at = _skip(text, at)
        end = decoder.raw_decode(text, at)[1]
        yield key, at, end
        at = _skip(text, end)


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    assert gap
    return gap.end()
