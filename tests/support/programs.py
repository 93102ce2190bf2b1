"""System programs that tests need."""

import os
import socket
from pathlib import Path

import pytest

quick = False  # set by `pytest --quick`


def skip_if_quick(what):
    if quick:
        pytest.skip(f"--quick leaves out the tests that {what}")


def need(found, package):
    """`found`, or a skip that names the package. In CI a missing package is a failure."""
    skip_if_quick(f"need {package}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the system package {package}")
    return found


def child_environment(**variables):
    """For a Python process that imports `support`, and the same greenroom as this process does."""
    path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), **variables}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
