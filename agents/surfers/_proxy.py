"""A SOCKS5 proxy that applies an address policy to every connection a browser makes.

Redirects, frames, workers and WebSockets all need a connection, so none can pass it by. It resolves names
itself and dials the very addresses that it checked, so a name cannot change its answer in between.
"""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address

import anyio
from anyio.abc import ByteReceiveStream, SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from ._guard import AddressPolicy

_NO_AUTHENTICATION = b"\x05\x00"
_GRANTED, _REFUSED = (bytes([5, code, 0, 1, 0, 0, 0, 0, 0, 0]) for code in (0, 2))
_CONNECT, _IPV4, _NAME = 1, 1, 3
_DIAL_SECONDS = 10
_REMEMBERED = 256
_HUNG_UP = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)


class Proxy:
    def __init__(self, policy: AddressPolicy) -> None:
        self._policy = policy
        self.failures: dict[str, str] = {}
        """Why the latest connections failed, by host. SOCKS has no way to tell the browser."""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Listen on loopback, and give the proxy's URL."""
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        async with listener, anyio.create_task_group() as group:
            group.start_soon(listener.serve, self._serve)
            yield f"socks5://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
            group.cancel_scope.cancel()

    async def _serve(self, browser: SocketStream) -> None:
        incoming = BufferedByteReceiveStream(browser)
        with suppress(ValueError, *_HUNG_UP):
            async with browser:
                host, port = await _handshake(incoming, browser)
                try:
                    site = await self._dial(host, port)
                except (OSError, ValueError) as error:
                    self._note(host, error)
                    await browser.send(_REFUSED)
                    return
                async with site:
                    await browser.send(_GRANTED)
                    async with anyio.create_task_group() as group:
                        group.start_soon(_pipe, incoming, site, group.cancel_scope)
                        group.start_soon(_pipe, site, browser, group.cancel_scope)

    async def _dial(self, host: str, port: int) -> SocketStream:
        self._policy.check_host(host)
        found = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        *others, last = addresses = [str(each[4][0]) for each in found]
        for address in addresses:
            self._policy.check_address(address)
        for address in others:
            with suppress(OSError), anyio.move_on_after(_DIAL_SECONDS):
                return await anyio.connect_tcp(address, port)
        return await anyio.connect_tcp(last, port)

    def _note(self, host: str, error: Exception) -> None:
        refused = isinstance(error, PermissionError)
        self.failures[host] = str(error) if refused else f"{host} cannot be reached: {error}."
        if len(self.failures) > _REMEMBERED:
            del self.failures[next(iter(self.failures))]


async def _handshake(incoming: BufferedByteReceiveStream, browser: SocketStream) -> tuple[str, int]:
    read = incoming.receive_exactly
    _, methods = await read(2)
    await read(methods)
    await browser.send(_NO_AUTHENTICATION)
    _, command, _, kind = await read(4)
    if command != _CONNECT:
        raise ValueError("Only TCP connections are carried.")
    if kind == _NAME:
        host = (await read(ord(await read(1)))).decode("ascii")
    else:
        host = str(ip_address(await read(4 if kind == _IPV4 else 16)))
    return host, int.from_bytes(await read(2))


async def _pipe(source: ByteReceiveStream, sink: SocketStream, both: anyio.CancelScope) -> None:
    with suppress(*_HUNG_UP):
        async for data in source:
            await sink.send(data)
    both.cancel()
