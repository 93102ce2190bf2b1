"""The `recorded` fixture, in a project of its own."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.model_server import ModelServer, calls

ROOT = Path(__file__).parents[1]
PLUGIN = "greenroom.pytest_plugin"
REPLIES = calls(("look_up", {"order": 7})), calls(("refund", {"order": 7, "cents": 1250})), "It is paid."


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(ROOT / "examples" / "replay_in_pytest", tmp_path / "project"))


def run(project, *options, replies=(), **variables):
    """How pytest ended, what it printed, and how many requests the model's server got."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "CI", "MODEL"))
    }
    command = [sys.executable, "-B", "-m", "pytest", "-p", PLUGIN, "-rs", *options]
    with ModelServer(*replies) as server:
        env |= {"OPENAI_BASE_URL": server.url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout, len(server.requests)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_pytest_finds_the_plugin_and_it_imports_none_of_the_library():
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    assert entries == {PLUGIN: PLUGIN}
    code = f"import sys, {PLUGIN}; print(*sys.modules)"
    assert "greenroom.runtime" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_example_replays_with_no_key_and_warns_of_another_model(project):
    code, out, requests = run(project, "--greenroom-record=missing", CI="true", MODEL="other")
    assert (code, requests) == (0, 0), out
    assert "1 passed" in out and "clerk has model='other'" in out


def test_a_missing_recording_skips_but_fails_in_ci_until_it_is_made(project):
    shutil.rmtree(project / "recordings")
    code, out, requests = run(project)
    assert (code, requests, "1 skipped" in out, "--greenroom-record=missing" in out) == (0, 0, True, True)
    assert run(project, CI="true")[::2] == (1, 0)
    assert run(project, "--greenroom-record=missing", replies=REPLIES)[::2] == (0, 3)
    assert run(project, CI="true")[::2] == (0, 0)


def test_a_changed_prompt_fails_until_it_is_recorded_again(project):
    edit(project / "refund_desk.py", "in full", "at once")
    code, out, _ = run(project)
    assert code == 1 and "+You handle refunds. Look the order up, then refund it at once." in out
    assert run(project, "--greenroom-record=all", replies=REPLIES)[::2] == (0, 3)
    assert run(project)[::2] == (0, 0)


@pytest.mark.parametrize(
    ("old", "new", "told"), [("order 7", "order 8", "tasks"), ("True", "False", "answers")]
)
def test_a_recording_of_another_task_or_answer_does_not_pass(project, old, new, told):
    edit(project / "test_refund_desk.py", old, new)
    code, out, _ = run(project)
    assert code == 1 and f"The recording has the {told}" in out
