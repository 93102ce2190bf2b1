"""Puts the measured rows in the tables of docs/background/performance.md."""

import os
import platform
import re
from pathlib import Path

import psutil
from table import BENCHES

PAGE = Path(__file__).resolve().parents[2] / "docs/background/performance.md"
HEADINGS = {
    "others": ["Bench", "Work", "greenroom", "The other's figure, and how many times better greenroom is"],
    "alone": ["Bench", "Work", "Figures", "Ratio"],
}


def markdown(cells):
    return f"| {' | '.join(cells)} |"


def write(bench, lines):
    """Replace one bench's rows. Those of the others stay as they are."""
    text = PAGE.read_text("utf-8")
    for table, headings in HEADINGS.items():
        before, old, after = text.split(marker := f"<!-- make bench: {table} -->")
        rows = {name: re.findall(rf"^\| `{name}` \|.*", old, re.MULTILINE) for name in BENCHES}
        rows[bench] = [markdown([f"`{bench}`", *line.cells]) for line in lines if line.table == table]
        head = [markdown(headings), "|---" * len(headings) + "|"]
        body = "\n".join(head + [row for each in rows.values() for row in each])
        text = "\n\n".join([before + marker, body, marker + after])
    PAGE.write_text(re.sub(r"(?m)^Measured on .*", _machine(), text), "utf-8")


def _machine():
    processors = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", processors.read_text()) if processors.exists() else []
    return (
        f"Measured on {os.cpu_count()} cores of {names[0] if names else platform.machine()}, with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} and Python "
        f"{platform.python_version()}, at a load average of {os.getloadavg()[1]:.1f}."
    )
