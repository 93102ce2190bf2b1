"""System programs that tests need."""

import os
import socket

import pytest


def need(found, package):
    """`found`, or a skip that names the Debian package. In CI a missing package is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the system package {package}")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
