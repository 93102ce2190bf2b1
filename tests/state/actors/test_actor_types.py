"""What a type checker knows of references and steps."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from greenroom import Actor, Call, LocalRuntime, RetryPolicy, handler, query, step


@dataclass
class State:
    total: int = 0


@step
async def plain(amount: int) -> str:
    return str(amount)


@step(retry=RetryPolicy(times=5), timeout=30)
def blocking(amount: int) -> bytes:
    return bytes(amount)


class Till(Actor[State]):
    @handler
    async def add(self, amount: int, *, note: str = "") -> int:
        assert_type(self.state, State)
        assert_type(await Till.ref(self, "other").total(), int)
        return self.state.totl  # wrong

    @query
    async def total(self) -> int:
        return self.state.total


async def main(runtime: LocalRuntime) -> None:
    till = Till.ref(runtime, "1")
    assert_type(till, Till)
    assert_type(await till.add(1, note="tea"), int)
    assert_type(await till.add.send(1), Call[int])
    assert_type(await till.add.attach("id").result(), int)
    assert_type(await till.add.options(after=5)(1), int)
    assert_type(await plain(1), str)
    assert_type(await blocking(1), bytes)
    assert_type(await step("hex", bytes.fromhex, "00"), bytes)
    await till.add("1")  # wrong
    await till.add()  # wrong
    await till.add.send(1, nte="tea")  # wrong
    await till.add.options(message_id="a").send("1")  # wrong
    await till.total(1)  # wrong
    await till.subtract(1)  # wrong
    (await till.add(1)).upper()  # wrong
    await plain("1")  # wrong
    await blocking("1")  # wrong
    await step("hex", bytes.fromhex, 0)  # wrong
"""


def test_mypy_knows_the_arguments_and_results_of_references_and_steps(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    # With any option of its own it could not use the cache of `make lint`, and would take a minute.
    command = [sys.executable, "-m", "mypy", program]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(number) for number in re.findall(r"program\.py:(\d+): error", report)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
