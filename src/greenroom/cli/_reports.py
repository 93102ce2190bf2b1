"""Tells how a batch went: in a few lines, as JSON, as JUnit XML or as a page."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from greenroom.agents.models import RequestUsage

from .._replace import replace_file
from ._batch import Batch, Outcome
from ._exits import Exit
from ._output import count, one_line, say, say_json
from ._report_page import page, summary
from ._sources import is_database

_MOST_NAMES = 8
_WIDEST = 300
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True, slots=True)
class Reports:
    """The paths are checked at once, before any model is paid."""

    as_json: bool
    junit: Path | None
    html: Path | None

    def __post_init__(self) -> None:
        for path in filter(None, (self.junit, self.html)):
            if not path.parent.is_dir():
                raise ValueError(f"Cannot write {path}: there is no folder {path.parent}")
            if path.exists() and (not path.is_file() or is_database(path)):
                raise ValueError(f"Cannot write a report over {path}")

    def give(self, batch: Batch) -> Exit:
        if self.junit:
            replace_file(self.junit, _junit(batch))
        if self.html:
            replace_file(self.html, page(batch).encode(errors="backslashreplace"))
        if self.as_json:
            say_json(_json(batch))
        else:
            _say(batch)
        return batch.exit


def _say(batch: Batch) -> None:
    for group in batch.groups:
        first = group[0]
        say(f"{len(group):,} {first.verdict}: {_short((first.cause or '').partition(chr(10))[0])}")
        for change in first.changes if len(batch.outcomes) == 1 else first.changes[:1]:
            say(f"  {first.name}, turn {change.turn}, {change.actor}")
            say(f"    - {_short(change.before or 'nothing')}\n    + {_short(change.after or 'nothing')}")
        if len(group) > 1 or not first.changes:
            more = f" and {len(group) - _MOST_NAMES:,} more" if len(group) > _MOST_NAMES else ""
            say(f"  in {', '.join(outcome.name for outcome in group[:_MOST_NAMES])}{more}")
        say("")
    for note, times in batch.notes:
        say(f"In {count(times, 'conversation')}: {_short(note)}")
    say(summary(batch))


def _short(text: str) -> str:
    return one_line(text if len(text) <= _WIDEST else f"{text[:_WIDEST]}...")


def _json(batch: Batch) -> dict[str, Any]:
    return {
        "same": batch.exit == Exit.DONE,
        "counts": batch.counts,
        **_spent(batch.usage),
        "groups": [
            {"verdict": group[0].verdict, "cause": group[0].cause, "names": [each.name for each in group]}
            for group in batch.groups
        ],
        "conversations": list(map(_entry, batch.outcomes)),
    }


def _entry(outcome: Outcome) -> dict[str, Any]:
    fields = {name: getattr(outcome, name) for name in ("name", "verdict", "turns", "problem", "notes")}
    return {**fields, "changes": list(map(asdict, outcome.changes)), **_spent(outcome.usage)}


def _spent(usage: RequestUsage) -> dict[str, Any]:
    tokens = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
    return {**tokens, "cost_usd": 0.0 if usage.is_empty else usage.cost_usd}


def _junit(batch: Batch) -> bytes:
    counts, root = batch.counts, ElementTree.Element("testsuites")
    totals = {
        "tests": len(batch.outcomes),
        "failures": counts["changed"],
        "errors": counts["failed"] + counts["capped"],
        "skipped": counts["skipped"],
    }
    suite = _add(root, "testsuite", name=f"greenroom {batch.command}", time=f"{batch.seconds:.3f}", **totals)
    for outcome in batch.outcomes:
        case = _add(suite, "testcase", classname=batch.team, name=outcome.name, time=f"{outcome.seconds:.3f}")
        if outcome.cause is not None:
            tag = {"changed": "failure", "skipped": "skipped"}.get(outcome.verdict, "error")
            _add(case, tag, message=outcome.cause).text = _for_xml("\n".join(map(str, outcome.changes)))
        if outcome.notes:
            _add(case, "system-out").text = _for_xml("\n".join(outcome.notes))
    data: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return data


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(
        parent, tag, {key: _for_xml(str(value)) for key, value in attributes.items()}
    )


def _for_xml(text: str) -> str:
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
