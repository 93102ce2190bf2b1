"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
import textwrap
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FENCE = re.compile(r"^ *(?P<fence>`{3,})(?P<info>[^`\n]*)\n(?P<code>.*?)^ *(?P=fence) *$", re.M | re.S)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.M)

# A page with no top-level await runs outside any event loop, so it may start one of its own.
RUNNER = """
import ast, asyncio, pathlib, sys
code = compile(pathlib.Path(sys.argv[1]).read_bytes(), sys.argv[2], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if coroutine := eval(code, globals()):
    asyncio.run(coroutine)
"""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def run_blocks(page, folder):
    """Run a page's python blocks as one script, with the page's own line numbers."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        language, *flags = block["info"].split() or [""]
        if language != "python":
            continue
        assert flags in ([], ["no-run"]), f"unknown fence: {block['info']}"
        line, code = text.count("\n", 0, block.start("code")), textwrap.dedent(block["code"])
        compile("\n" * line + code, page, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not flags:
            script += "\n" * (line - script.count("\n")) + code
    (folder / "page.py").write_text(script, "utf-8")
    (folder / "empty").mkdir()
    command = [sys.executable, "-c", RUNNER, folder / "page.py", page]
    return subprocess.run(
        command, cwd=folder / "empty", stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ +(.+?) *$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for match in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = urlsplit(match[1] or match[2])
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (
            link.fragment and target.suffix == ".md" and link.fragment not in anchors(target)
        ):
            yield link.geturl()


@each_page
def test_the_code_runs(page, tmp_path):
    done = run_blocks(page, tmp_path)
    assert done.returncode == 0, done.stderr


@each_page
def test_relative_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport anyio\nzero = 0\n```\n"
        "```python no-run\nraise SystemExit\n```\n"
        "```python\nawait anyio.sleep(0)\n1 / zero\n```\n"
    )
    done = run_blocks(page, tmp_path)
    assert 'page.md", line 10' in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_a_missing_page_or_heading_is_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](page.md#a-b-c) [2](#gone) [3](gone.md) `f[0](x)`\n")
    assert list(broken_links(page)) == ["#gone", "gone.md"]
