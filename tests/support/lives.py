"""Runs a program that kills its own process, again after each death."""

import subprocess
import sys
from pathlib import Path

_LIVES = """
for deaths in range(10):
    if not (pid := os.fork()):
        asyncio.run(life())
        os._exit(0)
    if not os.waitpid(pid, 0)[1]:
        break
"""


def output_of_lives(program, *arguments):
    """`program` imports `asyncio` and `os`, and defines `life`, which may read `deaths`."""
    command = [sys.executable, "-c", program + _LIVES, *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
