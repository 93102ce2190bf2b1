"""Helpers for tests of agents that act on processes and servers."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from greenroom.runtime import CancellationToken
from support.chat import token_error

EXAMPLES = Path(__file__).parents[2] / "examples"


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


async def cut_off(call, when):
    """Run `call(token)`, and cancel the token once `when()` holds."""
    token = CancellationToken()

    async def cancel():
        await until(when)
        token.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(cancel)
        with pytest.raises(token_error()):
            await call(token)


def alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def run_example(name, folder, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    env |= {"MODEL": "scripted", **variables}
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
