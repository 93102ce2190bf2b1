"""A batch as one HTML file. It has no script, and its policy lets it load nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from html import escape
from importlib.resources import files
from itertools import zip_longest
from typing import Any

from greenroom.teams import TurnPair

from ._batch import Batch, Outcome
from ._output import count
from ._transcript import parts_of

_WORD = re.compile(r"\w+|\s+|.")
_MOST_WORDS = 6000  # comparing takes time that grows with the square of this
_LONGEST = 20_000  # characters of one message
_KINDS = {"->": "call", "<-": "result", "!!": "error", "~": "thought", "=>": "next"}

Line = tuple[str, str, str]
"""A message's source, the kind of one of its parts, and that part's text."""


def summary(batch: Batch) -> str:
    verdicts = ", ".join(f"{number:,} {verdict}" for verdict, number in batch.counts.items() if number)
    text, usage = f"{count(len(batch.outcomes), 'conversation')}: {verdicts}.", batch.usage
    if usage.is_empty:
        return text
    cost = "" if usage.cost_usd is None else f", ${usage.cost_usd:,.4f}"
    return f"{text} {usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out{cost}."


def page(batch: Batch) -> str:
    title = escape(f"{batch.command.capitalize()} of {batch.team}")
    counts = {verdict: number for verdict, number in batch.counts.items() if number}
    bar = "".join(f'<i class="{verdict}" style="flex:{number}"></i>' for verdict, number in counts.items())
    notes = (f'<p class="note">In {count(n, "conversation")}: {escape(note)}</p>' for note, n in batch.notes)
    same = [outcome for outcome in batch.outcomes if outcome.verdict == "same"]
    same.sort(key=lambda outcome: not outcome.is_reworded)
    groups = [*batch.groups, *([same] if same else [])]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{(files(__package__) / "report.css").read_text("utf-8")}</style>
<h1>{title}</h1>
<p>{summary(batch)}</p>
<div class="bar" aria-hidden="true">{bar}</div>
{"".join(notes)}
{"".join(map(_group, groups))}
</html>
"""


def _group(group: Sequence[Outcome]) -> str:
    first = group[0]
    badge = f'<span class="badge {first.verdict}">{len(group):,} {first.verdict}</span>'
    heading = f"<h2>{badge} {escape((first.cause or '').partition(chr(10))[0])}</h2>"
    if not (first.changes or first.pairs):
        return f'<section>{heading}<p class="names">{escape(", ".join(o.name for o in group))}</p></section>'
    entries = (
        _outcome(each, is_open=each is first and bool(each.changes or each.is_reworded)) for each in group
    )
    return f"<section>{heading}{''.join(entries)}</section>\n"


def _outcome(outcome: Outcome, *, is_open: bool) -> str:
    rows = []
    for change in outcome.changes:
        sides = _marked(change.before or "", change.after or "")
        place = f"Turn {change.turn}<br>{escape(change.actor)}"
        rows.append(_row(place, "change", *(f"<pre>{side or '<em>nothing</em>'}</pre>" for side in sides)))
    rows += map(_turn, outcome.pairs)
    about = str(outcome.changes[0])[:300] if outcome.changes else "the wording differs" * outcome.is_reworded
    gist = about and f"<span>{escape(about)}</span>"
    head = '<tr><td></td><th scope="col">Recorded</th><th scope="col">Today</th></tr>'
    return (
        f"<details{' open' * is_open}><summary><b>{escape(outcome.name)}</b>{gist}</summary>"
        f"<table>{head}{''.join(rows)}</table></details>\n"
    )


def _turn(pair: TurnPair) -> str:
    """Parts of one kind stand side by side, so that a call which only one side made shifts nothing."""
    before, after = list(_lines(pair.before)), list(_lines(pair.after))
    old, new = ([line[1] for line in side] for side in (before, after))
    rows, label = [], "Task" if pair.is_task else f"Turn {pair.turn}"
    for _, *ends in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for then, now in zip_longest(before[ends[0] : ends[1]], after[ends[2] : ends[3]]):
            texts = _marked(then[2], now[2]) if then and now else [escape((then or now)[2])] * 2
            cells = (_cell(line, text) if line else "" for line, text in zip((then, now), texts, strict=True))
            rows.append(_row(label, "first" if label else "", *cells))
            label = ""
    return "".join(rows)


def _lines(messages: Sequence[Mapping[str, Any]]) -> Iterator[Line]:
    for dump in messages:
        if dump["type"] != "UserInputRequestedEvent":
            for mark, text in parts_of(dump):
                shown = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}… ({len(text):,} characters)"
                yield dump["source"], _KINDS.get(mark, "text"), shown


def _cell(line: Line, text: str) -> str:
    source, kind, _ = line
    label = escape(source) if kind == "text" else f"{escape(source)} · {kind}"
    return f'<small>{label}</small><pre class="{kind}">{text}</pre>'


def _row(place: str, kind: str, *sides: str) -> str:
    cells = "".join(f"<td>{side}</td>" for side in sides)
    return f'<tr class="{kind}"><th scope="row">{place}</th>{cells}</tr>'


def _marked(before: str, after: str) -> tuple[str, str]:
    """The two texts as HTML, each with the words that the other lacks marked."""
    old, new = _WORD.findall(before), _WORD.findall(after)
    if before == after:
        return escape(before), escape(after)
    if max(len(old), len(new)) > _MOST_WORDS:
        return _mark("del", old), _mark("ins", new)
    left = right = ""
    for change, *ends in SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes():
        gone, come = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
        left += escape("".join(gone)) if change == "equal" else _mark("del", gone)
        right += escape("".join(come)) if change == "equal" else _mark("ins", come)
    return left, right


def _mark(tag: str, words: Sequence[str]) -> str:
    return f"<{tag}>{escape(''.join(words))}</{tag}>" if words else ""
