"""A real PostgreSQL on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from itertools import count
from pathlib import Path

from support.programs import free_port, need


def find_binaries():
    on_path = shutil.which("initdb")
    found = [Path(on_path).resolve()] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].parent if found else None


class Postgres:
    def __init__(self):
        self._bin = need(find_binaries(), "postgresql")
        self._user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(prefix="greenroom-postgres-"))
        self._numbers = count()
        self.port = free_port()

    def __enter__(self):
        if self._user:
            shutil.chown(self._folder, "postgres")
        self._call("initdb", "-D", "data", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        command = [self._bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._server = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL, **self._user)
        while self._call("pg_isready", *self._address(), check=False).returncode:
            assert self._server.poll() is None, "PostgreSQL did not start"
            time.sleep(0.05)

    def stop(self):
        """Stop at once, as in a crash."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def new_database(self):
        name = f"db{next(self._numbers)}"
        self._call("createdb", *self._address(), name)
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def _address(self):
        return "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"

    def _call(self, program, *args, check=True):
        command = [self._bin / program, *args]
        return subprocess.run(command, cwd=self._folder, check=check, capture_output=True, **self._user)
