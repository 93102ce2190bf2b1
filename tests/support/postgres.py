"""A real PostgreSQL on loopback, and what can stand between it and a store."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from support.programs import free_port, need


def find_binaries():
    on_path = shutil.which("initdb")
    found = [Path(on_path).resolve()] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].parent if found else None


class Postgres:
    def __init__(self, *, syncs=False):
        """Only a power cut could tell that it does not sync, so only a benchmark asks for that."""
        self._settings = [] if syncs else ["-c", "fsync=off", "-c", "autovacuum=off"]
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
        command += self._settings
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

    @contextmanager
    def pgbouncer(self):
        """The port of a PgBouncer in front of this server, with its defaults, which pool by session."""
        program = need(shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer"), "pgbouncer")
        port = free_port()
        (self._folder / "users").write_text('"postgres" ""\n')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\n"
        )
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=self._folder, **self._user) as process:
            try:
                while not _is_listening(port):
                    assert process.poll() is None, "PgBouncer did not start"
                    time.sleep(0.02)
                yield port
            finally:
                process.kill()

    def _address(self):
        return "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"

    def _call(self, program, *args, check=True):
        command = [self._bin / program, *args]
        return subprocess.run(command, cwd=self._folder, check=check, capture_output=True, **self._user)


def _is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


class Link:
    """The network between one store and its server, which a test can break. `url` leads through it."""

    def __init__(self, url):
        self._direct, self._port = url, urlsplit(url).port
        self._clients, self._servers = [], []
        self._is_up = True
        self._fatal_reply = None
        self.refused = asyncio.Event()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        port = self._listener.sockets[0].getsockname()[1]
        self.url = self._direct.replace(f":{self._port}/", f":{port}/")
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()

    def cut(self, *, server_notices=True):
        """End every connection, and refuse new ones until `mend`."""
        self._is_up = False
        for writer in self._clients + (self._servers if server_notices else []):
            writer.transport.abort()

    def cut_at_reply(self, marker):
        """Cut in place of passing on the next reply that holds `marker`."""
        self._fatal_reply = marker

    def mend(self):
        self._is_up = True

    async def _serve(self, from_client, to_client):
        if not self._is_up:
            to_client.transport.abort()
            self.refused.set()
            return
        self._clients.append(to_client)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        self._servers.append(to_server)
        with suppress(asyncio.CancelledError):  # or asyncio logs it as the test ends
            await asyncio.gather(self._pass(from_client, to_server), self._pass(from_server, to_client))

    async def _pass(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                if self._fatal_reply and self._fatal_reply in data:
                    self._fatal_reply = None
                    self.cut()
                    return
                writer.write(data)
        if self._is_up:
            writer.close()
