"""Measures greenroom beside its peers. A run of every bench rewrites the performance page and its chart."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import page
from table import AUTOGEN, BENCHES, PEERS, RELEASE, RELEASE_COMMIT, US

HERE = Path(__file__).resolve().parent
# Imports are timed with their bytecode cached, as they are once installed.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
# Restate's server asks GitHub for its latest release as it starts, and has no setting to stop that.
LOOPBACK_ONLY = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]


def interleave(bench, peers_python):
    """Each side's median figures. The sides take turns, so that a slow spell of the machine hits them all."""
    with ExitStack() as stack:
        workers, postgres = {}, stack.enter_context(start_postgres()) if bench.needs_postgres else None
        for side, workload in bench.sides.items():
            command = [
                peers_python if side in PEERS else sys.executable,
                HERE / "worker.py",
                *workload.split(),
            ]
            environment = {**ENVIRONMENT, "POSTGRES": postgres.new_database()} if postgres else ENVIRONMENT
            if side in PEERS:  # or AutoGen's side would find greenroom, and measure that
                environment = {**environment, "PYTHONPATH": ""}
            if side == "Restate":
                if not shutil.which("bwrap") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
                    print("Skipping Restate: it needs bubblewrap, to keep it on loopback.", file=sys.stderr)
                    continue
                command = LOOPBACK_ONLY + command
            if side == RELEASE:
                if not (source := released_source(stack.enter_context(TemporaryDirectory()))):
                    print(f"Skipping {RELEASE}: this copy's history lacks {RELEASE_COMMIT}.", file=sys.stderr)
                    continue
                environment = {**environment, "PYTHONPATH": source}
            workers[side] = stack.enter_context(
                subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
        rounds = [{side: ask(worker) for side, worker in workers.items()} for _ in range(bench.rounds)]
    rounds = rounds[1:] or rounds
    return {
        side: {name: statistics.median(each[side][name] for each in rounds) for name in figures}
        for side, figures in rounds[0].items()
    }


def released_source(folder):
    """Unpack the release into `folder`. Gives the path to import it from, or None if git does not have it."""
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASE_COMMIT], cwd=HERE.parents[1], capture_output=True, check=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return str(Path(folder, "src"))


def start_postgres():
    sys.path.insert(0, str(HERE.parents[1] / "tests"))
    from support.postgres import Postgres

    return Postgres(syncs=True)


def ask(worker):
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    return json.loads(worker.stdout.readline() or sys.exit(f"{' '.join(map(str, worker.args))} failed"))


def run_script(name, *arguments):
    done = subprocess.run(
        [sys.executable, HERE.parent / name, *arguments], env=ENVIRONMENT, stdout=subprocess.PIPE
    )
    return json.loads(done.stdout or sys.exit(f"{name} failed"))


def cluster(_, peers_python):
    rates = run_script("cluster.py", "--peer", peers_python, "--messages", "5000")["requests_a_second"]
    return {side: {load: rates[load][side.lower()] for load in rates} for side in (US, AUTOGEN)}


def service(*_):
    found = run_script("service_load.py")
    memory = found["rss_mib_after_each_round"]
    figures = {
        "faults": found["errors"] + found["mixed"] + found["conversations"] - found["streaming_at_once"],
        "growth": 100 * (memory[-1] / max(memory[: len(memory) // 2]) - 1),
        "memory": memory[-1],
        "cpu": found["server_cpu_ms_per_conversation"],
    }
    return {US: figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has benchmarks/peers.txt, and not greenroom")
    parser.add_argument("names", nargs="*", help=f"print only these benches: {', '.join(BENCHES)}")
    parser.add_argument("--write", action="store_true", help="also put the named benches' rows on the page")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHES):
        parser.error(f"There is no bench {', '.join(sorted(unknown))}. Choose from {', '.join(BENCHES)}.")
    lines, loads = [], []
    for name in options.names or BENCHES:
        measure = {"cluster": cluster, "service": service}.get(name, interleave)
        figures = measure(BENCHES[name], options.python)
        loads.append(os.getloadavg()[0])
        for row in BENCHES[name].rows:
            for line in page.lines_of(name, row, figures):
                print(line.markdown(), flush=True)
                lines.append(line)
    if options.write or not options.names:
        page.write(lines, loads)


if __name__ == "__main__":
    main()
