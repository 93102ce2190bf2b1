"""The kinds of row that a bench has, and the lines that each makes of the measured figures."""

from dataclasses import dataclass, field
from typing import NamedTuple

US = "greenroom"


class Line(NamedTuple):
    """A row of a table on the page. `values` has its ratios or its figure, by their names in `held.py`."""

    table: str
    cells: list[str]
    values: dict[str, float]


def amount(value, unit=""):
    return f"{value:,.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def _name(figure, side):
    return figure if side in (US, "large") else f"{figure}, {side}"


@dataclass
class Versus:
    """How many times better greenroom's figure is than that of each of `others`."""

    title: str
    figure: str
    unit: str
    others: list[str]
    more_is_better: bool = False

    def line(self, figures):
        ours, values, cells = figures[US][self.figure], {}, []
        for other in filter(figures.__contains__, self.others):  # one may have been skipped
            theirs = figures[other][self.figure]
            ratio = values[_name(self.figure, other)] = (
                ours / theirs if self.more_is_better else theirs / ours
            )
            verdict = f"{ratio:.2g}x" if ratio < 10 else f"{ratio:.0f}x"
            cells.append(f"{other} {amount(theirs)}: {f'**{verdict}, behind**' if ratio < 0.95 else verdict}")
        return Line("others", [self.title, amount(ours, self.unit), "; ".join(cells)], values)


@dataclass
class Ratio:
    """A figure of greenroom's, as a multiple of the figure `base`."""

    title: str
    figure: str
    base: str
    unit: str
    side: str = US
    base_side: str | None = None

    def line(self, figures):
        ours, base = figures[self.side][self.figure], figures[self.base_side or self.side][self.base]
        cells = [self.title, f"{amount(ours)} and {amount(base, self.unit)}", f"{ours / base:.2g}x"]
        return Line("alone", cells, {_name(self.figure, self.side): ours / base})


def growth(title, figure, unit):
    """A cost on the side `large`, as a multiple of that on the side `small`."""
    return Ratio(title, figure, figure, unit, "large", "small")


@dataclass
class Figure:
    title: str
    figure: str
    unit: str
    side: str = US

    def line(self, figures):
        value = figures[self.side][self.figure]
        return Line(
            "alone", [self.title, amount(value, self.unit), ""], {_name(self.figure, self.side): value}
        )


@dataclass
class Bench:
    """`sides` gives the workload of each process. The first of several rounds is a warm-up."""

    rows: list[Versus | Ratio | Figure]
    sides: dict[str, str] = field(default_factory=dict)
    rounds: int = 6
    needs_postgres: bool = False
