"""A real NATS server on loopback, and a proxy with which to cut a client off from it."""

import json
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

from support.programs import free_port, need


class Nats:
    def __init__(self, *arguments):
        self._program = need(
            shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server"), "nats-server"
        )
        self._arguments = arguments
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="greenroom-nats-")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self._program, "-a", "127.0.0.1", "-p", str(self.port)]
        if "-js" in self._arguments:
            command += ["-sd", self.folder]
        self._server = subprocess.Popen([*command, *self._arguments], stderr=subprocess.DEVNULL)
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            assert self._server.poll() is None, "NATS did not start"
            time.sleep(0.02)

    def stop(self):
        """Stop at once, as in a crash."""
        self._server.kill()
        self._server.wait()

    def reload(self):
        self._server.send_signal(signal.SIGHUP)

    async def request(self, subject, data=b""):
        import nats

        async with await nats.connect(self.url) as client:
            return json.loads((await client.request(subject, data, 20)).data)


@contextmanager
def nats_cluster(size):
    """Servers that form one cluster, by name."""
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(size)]
    shared = "--cluster_name", "test", "--routes", ",".join(routes)
    with ExitStack() as stack:
        yield {
            f"n{number}": stack.enter_context(Nats(*shared, "-n", f"n{number}", "--cluster", route))
            for number, route in enumerate(routes)
        }


class Proxy:
    """Carries connections to a port on loopback. While `flowing` is clear, no byte gets through.

    `watch` sees each chunk that a client sends, and may wait before it lets it go on.
    """

    def __init__(self, port, watch=lambda chunk: None):
        self._target, self._watch = port, watch
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        self.flowing = threading.Event()
        self.flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._close(*self._sockets)
        self.flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.socket()
                self._sockets += [client, server]
                if server.connect_ex(("127.0.0.1", self._target)):
                    self._close(client, server)
                    continue
                for ends in (client, server, self._watch), (server, client, len):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, watch):
        with suppress(OSError):
            while chunk := source.recv(65536):
                watch(chunk)
                self.flowing.wait()
                sink.sendall(chunk)
        self._close(source, sink)

    def _close(self, *sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
