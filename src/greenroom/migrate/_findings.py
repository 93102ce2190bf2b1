"""What a pass over some code gives: changes to make, and things to tell its author."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, order=True)
class Finding:
    """Something to look at. `cell` counts a notebook's cells from 1, and is 0 in a program.

    `line` is that of the rewritten code. `blocking` means that the code there still needs AutoGen, or
    will fail on greenroom.
    """

    cell: int
    line: int
    message: str
    blocking: bool


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Remark(NamedTuple):
    """A finding that is still placed by its offset in the old text."""

    at: int
    message: str
    blocking: bool = False


def apply(text: str, edits: Iterable[Edit]) -> str:
    pieces: list[str] = []
    done = 0
    for edit in sorted(edits):
        pieces += text[done : edit.start], edit.text
        done = edit.end
    return "".join(pieces) + text[done:]
