"""The manual's code runs, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from greenroom.cli import main
from support.manual import FENCE, blocks, script

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.M)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def run_blocks(page, folder):
    """Run a page in a folder that holds only a link to the examples."""
    (folder := folder / "work").mkdir()
    (folder / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    return subprocess.run(
        [sys.executable, "-m", "support.manual", page],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def unknown_words(page, capsys):
    """The make targets, commands and options that do not exist, in the shell blocks that can't be run."""
    for block in blocks(page):
        if block.language == "sh" or (block.language == "console" and not block.runs):
            prompt = "" if block.language == "sh" else r"\$ "
            for line in re.findall(
                rf"^{prompt}((?:make|greenroom) .*)", block.code.replace("\\\n", ""), re.M
            ):
                program, command, *words = shlex.split(line, comments=True)
                if program == "make":
                    known = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
                    yield from {command} - set(known)
                    continue
                with pytest.raises(SystemExit) as exit:
                    main([command, "--help"])
                known = re.findall(r"--[\w-]+", capsys.readouterr().out)
                options = [word.partition("=")[0] for word in words if word.startswith("--")]
                yield from [command] if exit.value.code else [each for each in options if each not in known]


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
    if script(page):
        done = run_blocks(page, tmp_path)
        assert done.returncode == 0, done.stderr


@each_page
def test_the_commands_that_need_a_server_exist(page, capsys):
    assert list(unknown_words(page, capsys)) == []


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


@pytest.mark.parametrize(
    ("session", "passes"),
    [
        ("$ cat a.txt\none ... three", True),
        ("$ cat a.txt\none three", False),
        ("$ cat b.txt", False),
        ("$ cat b.txt  # exits with 1", True),
    ],
)
def test_a_command_is_held_to_its_output_and_status(tmp_path, session, passes):
    page = tmp_path / "page.md"
    page.write_text(f'```text title="a.txt"\none two three\n```\n```console\n{session}\n```\n')
    assert (run_blocks(page, tmp_path).returncode == 0) == passes


def test_an_unknown_command_or_option_is_reported(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text("```sh\nmake test\nmake tea\ngreenroom lost\ngreenroom list --json --gone 1\n```\n")
    assert list(unknown_words(page, capsys)) == ["tea", "lost", "--gone"]
