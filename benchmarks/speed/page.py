"""Turns figures into the tables and the chart of docs/background/performance.md."""

import math
import os
import platform
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

import psutil
from table import BENCHES, FLAT, NOTES, PEERS, RELEASE, US, Flat, Limit, Ratio

DOCS = Path(__file__).resolve().parents[2] / "docs"
MARKER, MISS = "<!-- make bench -->", ": **missed**"
INK, MET, MISSED, PLAIN = "#1f2328", "#2a7f62", "#c2571a", "#8c959f"


@dataclass
class Line:
    bench: str
    title: str
    figures: list[str]
    target: str = ""
    missed: bool = False
    peer: str = ""
    ratio: float = 1
    goal: float | None = None

    def markdown(self):
        target = self.target + MISS if self.missed else self.target
        return f"| {' | '.join([f'`{self.bench}`', self.title, *self.figures, target])} |"

    @classmethod
    def from_markdown(cls, text):
        bench, title, *figures, target = (cell.strip() for cell in text.strip("|").split("|"))
        line = cls(bench.strip("`"), title, figures, target.removesuffix(MISS), target.endswith(MISS))
        if len(figures) > 1:
            line.peer = next(peer for peer in (*PEERS, RELEASE) if figures[1].startswith(peer))
            line.ratio = float(figures[2].removesuffix("x").replace(",", ""))
            line.goal = float(line.target[:-1]) if re.fullmatch(r"[\d.]+x", line.target) else None
        return line


def amount(value, unit=""):
    return f"{value:,.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def at_most(row, value):
    """The row's limit in words, and whether `value` misses it."""
    return ("", False) if row.limit is None else (f"at most {amount(row.limit, row.unit)}", value > row.limit)


def lines_of(bench, row, figures):
    found = {side: each[row.figure] for side, each in figures.items() if row.figure in each}
    if isinstance(row, Limit):
        yield Line(bench, row.title, [amount(found[row.side], row.unit)], *at_most(row, found[row.side]))
    elif isinstance(row, Flat):
        small, large = found["small"], found["large"]
        both = f"{amount(small)} and {amount(large, row.unit)}"
        yield Line(bench, row.title, [both], "flat", large > FLAT * small)
    elif isinstance(row, Ratio):
        ours, base = found[row.side], figures[row.base_side][row.base]
        both = f"{amount(ours)} and {amount(base, row.unit)}: {amount(ratio := ours / base)}x"
        both = "never arrived" if math.isinf(ours) else both
        bound, missed = ("least", ratio < row.target) if row.more_is_better else ("most", ratio > row.target)
        yield Line(bench, row.title, [both], f"at {bound} {row.target}x", missed)
    else:
        for peer, goal in row.targets.items():
            if peer not in figures:  # it was skipped
                continue
            ours, theirs = found[US], figures[peer][row.peers_figure or row.figure]
            ratio = ours / theirs if row.more_is_better else theirs / ours
            beside = f"{peer} {amount(theirs, row.unit)}{NOTES.get(peer, '')}"
            cells = [amount(ours, row.unit), beside, f"{amount(ratio)}x"]
            verdict = (f"{goal}x", ratio < goal) if goal else at_most(row, found[US])
            yield Line(bench, row.title, cells, *verdict, peer, ratio, goal)


def table(headings, lines):
    head = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    return "\n".join(head + [line.markdown() for line in lines])


def hardware(loads):
    processors = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", processors.read_text()) if processors.exists() else []
    return (
        f"Measured on {os.cpu_count()} cores of {names[0] if names else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}. The load average was {min(loads):.1f} to {max(loads):.1f}."
    )


def chart(lines):
    """A bar for each comparison, from 1x on a logarithmic scale, with a tick at its target."""

    def x(ratio):
        return round(490 + 250 * math.log10(ratio))

    def text(left, top, words, anchor="start"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{INK}">{escape(words)}</text>'

    bottom = 44 + 24 * len(lines)
    parts = [
        text(16, 24, "How many times better greenroom is than each peer. A black tick marks the target.")
    ]
    for ratio in 0.5, 1, 2, 5, 10, 20, 50:
        parts.append(f'<path d="M{x(ratio)} 40V{bottom}" stroke="{PLAIN if ratio == 1 else "#e4e7eb"}"/>')
        parts.append(text(x(ratio), bottom + 16, f"{ratio}x", "middle"))
    for number, line in enumerate(lines):
        top, colour = 56 + 24 * number, MISSED if line.missed else MET if line.target else PLAIN
        end = x(min(max(line.ratio, 0.32), 60))
        parts += [text(16, top + 4, line.title), text(300, top + 4, line.peer)]
        parts.append(f'<path d="M{x(1)} {top}H{end}" stroke="{colour}" stroke-width="14"/>')
        if line.goal:
            parts.append(f'<path d="M{x(line.goal)} {top - 10}v20" stroke="{INK}" stroke-width="2"/>')
        label = f"{amount(line.ratio)}x{', missed' if line.missed else ''}"
        parts.append(text(max(end, x(line.goal or 1)) + 8, top + 4, label))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 980 {bottom + 28}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def write(lines, loads):
    """A bench that has no new lines keeps those that the page has."""
    page, measured = DOCS / "background/performance.md", {line.bench for line in lines}
    before, old, after = page.read_text("utf-8").split(MARKER)
    earlier = [Line.from_markdown(text) for text in old.splitlines() if text.startswith("| `")]
    if kept := [line for line in earlier if line.bench in BENCHES.keys() - measured]:
        lines = sorted(kept + lines, key=lambda line: list(BENCHES).index(line.bench))
        loads = [*loads, *map(float, re.search(r"load average was (\d+\.\d) to (\d+\.\d)", old).groups())]
    compared, alone = [line for line in lines if line.peer], [line for line in lines if not line.peer]
    figures = [
        hardware(loads),
        table(["Bench", "Work", "greenroom", "Peer", "Times better", "Target"], compared),
        table(["Bench", "Work", "greenroom", "Target"], alone),
    ]
    page.write_text("\n\n".join([before + MARKER, *figures, MARKER + after]), "utf-8")
    (DOCS / "images" / "performance.svg").write_text(chart(compared), "utf-8")
