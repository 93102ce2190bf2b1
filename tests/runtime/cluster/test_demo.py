import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.usefixtures("nats", "postgres")  # to skip where their programs are missing


def run(program, *arguments):
    done = subprocess.run([sys.executable, ROOT / program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_kills_a_worker_and_the_others_finish():
    text = run("examples/cluster_demo.py")
    victim = re.search(r"kill -9 (\w+)", text)[1]
    assert f"{victim} packed" not in re.search(r"Item 9: .*", text)[0]
    assert text.endswith("All 12 orders hold their 10 items, once each and in order.\n")


def test_the_benchmark_measures_each_load():
    rates = json.loads(run("benchmarks/cluster.py", "--messages", "200", "--rounds", "1"))[
        "requests_a_second"
    ]
    assert [name for name, rate in rates.items() if rate["greenroom"] > 0] == list(rates) != []
