"""Runs the sides of one bench, each in a process of its own, and gives their figures."""

import json
import os
import select
import shutil
import signal
import statistics
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from rows import US
from table import AUTOGEN, PEERS, RELEASE, RELEASE_COMMIT

HERE = Path(__file__).resolve().parent
ROUND_SECONDS = 600  # after which a workload counts as stuck
# Imports are timed with their bytecode cached, as they are once installed.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
# Restate's server asks GitHub for its latest release as it starts, and has no setting to stop that.
LOOPBACK_ONLY = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]


def interleave(bench, peers_python):
    """Each side's median figures. The sides take turns, so that a slow spell of the machine hits them all."""
    with ExitStack() as stack:
        workers, postgres = {}, stack.enter_context(_postgres()) if bench.needs_postgres else None
        for side, workload in bench.sides.items():
            if lack := what_it_lacks(side):
                print(f"Skipping {side}: it needs {lack}.", file=sys.stderr)
                continue
            command = [
                peers_python if side in PEERS else sys.executable,
                HERE / "worker.py",
                *workload.split(),
            ]
            settings = {"POSTGRES": postgres.new_database()} if postgres else {}
            if side in PEERS:  # or AutoGen's side would find greenroom, and measure that
                settings["PYTHONPATH"] = ""
            elif side == RELEASE:
                settings["PYTHONPATH"] = f"{_release().name}/src"
            command = LOOPBACK_ONLY + command if side == "Restate" else command
            workers[side] = stack.enter_context(_process(command, settings))
        rounds = [{side: _ask(side, worker) for side, worker in workers.items()} for _ in range(bench.rounds)]
    rounds = rounds[1:] or rounds
    return {
        side: {name: statistics.median(each[side][name] for each in rounds) for name in figures}
        for side, figures in rounds[0].items()
    }


def cluster(_, peers_python):
    command = [sys.executable, HERE.parent / "cluster.py", "--peer", peers_python, "--messages", "3000"]
    with _process(command, {}) as script:
        rates = _read("cluster.py", script)["requests_a_second"]
    return {side: {load: rates[load][side.lower()] for load in rates} for side in (US, AUTOGEN)}


@cache
def what_it_lacks(side):
    if side == "Restate" and (
        not shutil.which("bwrap") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode
    ):
        return "bubblewrap, to keep it on loopback"
    if side == RELEASE and _release() is None:
        return f"commit {RELEASE_COMMIT} in this copy's history"
    return None


@cache
def _release():
    """A folder that holds the last release, or None if git does not have it."""
    try:
        command = ["git", "archive", RELEASE_COMMIT]
        archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    folder = TemporaryDirectory()
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive.stdout, check=True)
    return folder


def _postgres():
    sys.path.insert(0, str(HERE.parents[1] / "tests"))
    from support.postgres import Postgres

    return Postgres(syncs=True)


@contextmanager
def _process(command, settings):
    """It leads a process group, so that the servers of a workload that fails end with it."""
    pipe, environment = subprocess.PIPE, {**ENVIRONMENT, **settings}
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(BrokenPipeError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _ask(side, worker):
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    return _read(side, worker)


def _read(name, process):
    if not select.select([process.stdout], [], [], ROUND_SECONDS)[0]:
        raise TimeoutError(f"{name} gave no figures in {ROUND_SECONDS} s")
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{name} failed")
    return json.loads(line)
