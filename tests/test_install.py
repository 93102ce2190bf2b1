"""A wheel holds the whole library and nothing else, and an editable install keeps its types."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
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
def clone(tracked, tmp_path_factory):
    copy = tmp_path_factory.mktemp("clone")
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    return copy


def build(kind, source, out):
    """Call the build backend as pip does, for a wheel, an sdist or an editable wheel."""
    code = f"import sys, hatchling.build; hatchling.build.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, out], cwd=source, check=True)
    [file] = out.iterdir()
    return file


@pytest.fixture(scope="module", params=["clone", "sdist"])
def wheel(request, clone, tmp_path_factory):
    source = clone
    if request.param == "sdist":
        unpacked = tmp_path_factory.mktemp("unpacked")
        sdist = build("sdist", clone, tmp_path_factory.mktemp("sdist"))
        subprocess.run(["tar", "-xzf", sdist], cwd=unpacked, check=True)
        [source] = unpacked.iterdir()
    with ZipFile(build("wheel", source, tmp_path_factory.mktemp("wheel"))) as archive:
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
    # -S leaves out the editable install's path, which would fill any gap from the checkout.
    path = os.pathsep.join(
        [str(tmp_path / "site"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    )
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", PROGRAM], cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, text=True
    )
    *_, heading, reply, origin = output.splitlines()
    assert (heading, reply) == ("---------- TextMessage (second) ----------", "pong")
    assert Path(origin).is_relative_to(tmp_path)


def test_mypy_sees_real_types_through_an_editable_install(clone, tmp_path):
    venv.create(tmp_path / "env")
    [site] = tmp_path.glob("env/lib/*/site-packages")
    with ZipFile(build("editable", clone, tmp_path / "wheel")) as archive:
        archive.extractall(site)
    code = "from greenroom.runtime import AgentId; reveal_type(AgentId('a', 'b').key)"
    command = [sys.executable, "-m", "mypy", "--python-executable", "env/bin/python", "-c", code]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert re.search(r'Revealed type is "(builtins\.)?str"', done.stdout), done.stdout + done.stderr
