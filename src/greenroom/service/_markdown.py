"""An agent's text as HTML. Marks become formatting only where they can hardly mean anything else."""

from collections.abc import Container, Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis

from greenroom.state import Shown

_MOST_MARKDOWN = 50_000  # characters of one message
_MOST_MARKS = 10_000  # of one message
_MOST_MARKS_AT_ONCE = 100_000
_DEEPEST = 20


class _Markdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True, "maxNesting": _DEEPEST})
        self.disable("image")  # it becomes a link, which loads nothing until it is followed
        self.disable("reference")  # a list of sources, each as `[1]: https://…`, would vanish
        self.disable(["escape", "entity"])  # `C:\Users\.config` and `&amp;` mean just that
        self.inline.ruler.at("emphasis", _emphasis_around_words)
        self.core.ruler.push("alignment", _align_by_class)

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("https://", "http://", "mailto:"))

    def whole(self, text: str) -> str | None:
        """None if it is nested so deep that the parser would drop some of it."""
        tokens = self.parse(text)
        if any(token.level >= _DEEPEST - 1 for token in tokens):
            return None
        return str(self.renderer.render(tokens, self.options, {}))


def _emphasis_around_words(state: StateInline, silent: bool) -> bool:
    """An underscore is always itself, as in `__init__.py`. So is a star inside `2*3*4` or `src/*/*.py`."""
    start, known = state.pos, len(state.delimiters)
    if state.src[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start], state.src[state.pos : state.pos + 1]
    for mark in state.delimiters[known:]:
        mark.open &= not _is_in_word(before, ")]/\\._")
        mark.close &= not _is_in_word(after, "([/_") and before not in ("/", "\\")
    return True


def _is_in_word(neighbour: str, signs: str) -> bool:
    """Only ASCII counts, since Chinese and Japanese put no space around an emphasis."""
    return bool(neighbour) and neighbour.isascii() and (neighbour.isalnum() or neighbour in signs)


def _align_by_class(state: StateCore) -> None:
    """A table's cells come with inline styles, which the page's security policy forbids."""
    for token in state.tokens:
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")


def render(transcript: Sequence[Shown], start: int, typed: Container[int]) -> list[list[str | None]]:
    """For each message, each part of its content as HTML, or None where it is to be shown as it is."""
    markdown, marks_left = _Markdown(), _MOST_MARKS_AT_ONCE
    rendered = []
    for index, shown in enumerate(transcript, start):
        content = shown.message.get("content")
        parts = content if isinstance(content, list) else [content]
        text = "".join(part for part in parts if isinstance(part, str))
        fits = index not in typed and len(text) <= _MOST_MARKDOWN
        if fits:
            marks = _marks(text)
            fits = marks <= min(_MOST_MARKS, marks_left)
            marks_left -= marks if fits else 0
        rendered.append([markdown.whole(part) if fits and isinstance(part, str) else None for part in parts])
    return rendered


def _marks(text: str) -> int:
    """About how much work it is to parse, in units of one `*`."""
    lines = text.splitlines()
    brackets = text.count("[") * (10 + len(text) // 2000)  # each looks ahead for its end
    cells = len(lines) * max((line.count("|") for line in lines), default=0)  # a short row is filled out
    return sum(map(text.count, "*_`~<>&\\!]")) + 4 * len(lines) + brackets + cells
