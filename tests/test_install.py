"""The wheel holds the whole library and nothing else, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ("runtime", "state", "agents", "teams")

PROGRAM = """
import asyncio, greenroom.teams
from greenroom.agents import AssistantAgent
from greenroom.agents.models import ReplayChatCompletionClient
from greenroom.ui import Console

client = ReplayChatCompletionClient(["ping", "pong"])
agents = [AssistantAgent("first", client), AssistantAgent("second", client)]
asyncio.run(Console(greenroom.teams.RoundRobinGroupChat(agents, max_turns=2).run_stream(task="Play.")))
print(greenroom.teams.__file__)
"""


@pytest.fixture(scope="module")
def tracked():
    return subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]


@pytest.fixture(scope="module")
def wheel(tracked, tmp_path_factory):
    copy, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel")
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", out, copy], check=True
    )
    [file] = out.iterdir()
    with ZipFile(file) as archive:
        yield archive


def test_the_wheel_holds_all_of_greenroom_and_nothing_else(wheel, tracked):
    files = [name for name in tracked if name.split("/")[0] in ("src", *LAYERS)]
    expected = {
        f"greenroom/{name.removeprefix('src/greenroom/')}" for name in files if not (ROOT / name).is_symlink()
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert "greenroom/py.typed" in expected


def test_a_team_runs_from_the_wheel(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    # -S leaves out the editable install's import hook, which would fill any gap from the checkout.
    path = os.pathsep.join(
        [str(tmp_path / "site"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    )
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", PROGRAM], cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, text=True
    )
    *_, heading, reply, origin = output.splitlines()
    assert (heading, reply) == ("---------- TextMessage (second) ----------", "pong")
    assert Path(origin).is_relative_to(tmp_path)
