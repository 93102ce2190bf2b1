"""Measures greenroom beside its peers, its last release and its floors. Fails if a held ratio is lost."""

import argparse
import sys
import time

import held
import page
import sides
from table import BENCHES


def measure(name, peers_python):
    """A bench's lines, which it prints, and the held ratios that they miss."""
    bench, start = BENCHES[name], time.monotonic()
    figures = (sides.cluster if name == "cluster" else sides.interleave)(bench, peers_python)
    lines = [row.line(figures) for row in bench.rows]
    print(f"{name}, in {time.monotonic() - start:.0f} s")
    for line in lines:
        print(f"  {page.markdown([*filter(None, line.cells), *held.bounds(name, line.values)])}", flush=True)
    values = {key: value for line in lines for key, value in line.values.items()}
    return lines, held.misses(name, values, skipped=bench.sides.keys() - figures.keys())


def run(name, options):
    """What is wrong, in words."""
    try:
        lines, misses = measure(name, options.python)
        if misses:
            print("  Measuring again, since a busy spell can cause one miss.", flush=True)
            lines, again = measure(name, options.python)
            misses = {key: words for key, words in again.items() if key in misses}
        if options.write:
            page.write(name, lines)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a missing server is pytest's `Skipped`, which is no `Exception`
        print(problem := f"{name} did not run: {type(error).__name__}: {error}", flush=True)
        return [problem]
    return list(misses.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has benchmarks/peers.txt, and not greenroom")
    parser.add_argument("names", nargs="*", help=f"run only these benches: {', '.join(BENCHES)}")
    parser.add_argument("--write", action="store_true", help="put the rows on the performance page")
    options = parser.parse_args()
    if unknown := {*options.names, *held.HELD} - BENCHES.keys():
        parser.error(f"There is no bench {', '.join(sorted(unknown))}. Choose from {', '.join(BENCHES)}.")
    if problems := [problem for name in options.names or BENCHES for problem in run(name, options)]:
        sys.exit("\n".join(["", *problems]))
    print("\nEvery held ratio is met, within its margin.")


if __name__ == "__main__":
    main()
