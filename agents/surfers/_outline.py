"""A web page as a model reads it."""

import hashlib
import re
from dataclasses import dataclass

# The start of an element's line: its role, its quoted name and its attributes. What follows is the page's.
_ELEMENT = re.compile(r"""^( *- '?[\w-]+(?: "(?:[^"\\\n]|\\.)*")?)((?: \[[^\]\n]*\])+)""", re.MULTILINE)
_REF = re.compile(r" \[ref=(\w+)\]")
_NOISE = re.compile(r" \[(?:active|cursor=pointer)\]")


@dataclass(frozen=True)
class Outline:
    """An accessibility snapshot whose elements are numbered in order.

    The browser's own references depend on what it has shown before. The numbers are the same in any
    browser that shows the same page.
    """

    url: str
    title: str
    text: str
    refs: list[str]

    @classmethod
    def of(cls, url: str, title: str, snapshot: str) -> "Outline":
        refs: list[str] = []

        def number(ref: re.Match[str]) -> str:
            refs.append(ref[1])
            return f" [id={len(refs)}]"

        text = _ELEMENT.sub(lambda line: line[1] + _REF.sub(number, _NOISE.sub("", line[2])), snapshot)
        return cls(url, _encodable(title), _encodable(text), refs)

    @property
    def digest(self) -> str:
        return _hash(self.url, self.text)

    @property
    def layout(self) -> str:
        """The same for as long as each id means the same element, whatever is typed or ticked."""
        return _hash(self.url, *(start for start, notes in _ELEMENT.findall(self.text) if "[id=" in notes))

    def selector(self, target_id: int) -> str:
        if not 1 <= target_id <= len(self.refs):
            raise LookupError(f"The page has no element with the id {target_id}.")
        return f"aria-ref={self.refs[target_id - 1]}"


def _hash(*lines: str) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _encodable(text: str) -> str:
    """JavaScript's strings may hold half of a surrogate pair."""
    return text.encode(errors="replace").decode()
