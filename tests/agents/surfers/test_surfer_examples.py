import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.model_server import ModelServer, calls
from support.programs import need
from support.site import Site
from support.surfing import make_video

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, *args, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "MODEL"))}
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *args], env=env | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def tool_result(name, request, *args):
    """What the model is told, in an example where it makes one call and then answers."""
    with ModelServer(calls(request), "That is all.") as server:
        assert run(name, *args, MODEL="scripted", OPENAI_BASE_URL=server.url).endswith("That is all.\n")
    return next(each["content"] for each in server.requests[1]["messages"] if each["role"] == "tool")


def test_file_surfer(tmp_path):
    (tmp_path / "note.txt").write_text("Meet at noon.")
    request = ("open_path", {"path": "note.txt"})
    assert "Meet at noon." in tool_result("file_surfer.py", request, tmp_path / "note.txt", "When?")


def test_web_surfer():
    need(shutil.which("chromium"), "chromium")
    with Site("127.0.0.1") as site:
        site.pages["/"] = "Open until six."
        request = ("visit_url", {"url": site.url})
        assert "Open until six." in tool_result(
            "web_surfer.py", request, site.url, "When?", "--private=127.0.0.1"
        )


def test_video_surfer(tmp_path):
    make_video(tmp_path / "a.mp4")
    request = ("get_video_length", {"video_path": "a.mp4"})
    assert "6.00 seconds" in tool_result("video_surfer.py", request, tmp_path / "a.mp4", "How long?")


@pytest.mark.timeout(900)
def test_the_real_model_totals_a_spreadsheet_and_the_run_replays():
    text = run("spreadsheet_team.py")
    assert "| South | 3957 |" in text
    assert re.search(r"CodeExecutionEvent \(analyst\) -+\n[^\n]*8158", text)
    assert re.search(r"Replayed with no file and no model: .*8,?158", text)
