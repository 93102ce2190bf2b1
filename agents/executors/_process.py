"""Runs one command under the keeper, within limits of time and output."""

import socket
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from greenroom.runtime import CancellationToken

from .._code_blocks import CodeResult

TIMED_OUT, CANCELLED = 124, 125

_KEEPER = Path(__file__).with_name("_keeper.py")
_SECONDS_TO_DIE = 5


class _Output:
    """The start and the end of a stream, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self._limit, self._seen, self._kept = limit, 0, bytearray()

    async def read(self, stream: ByteReceiveStream | None) -> None:
        assert stream is not None
        async for chunk in stream:
            self._seen += len(chunk)
            self._kept += chunk
            if (excess := len(self._kept) - self._limit) > 0:
                del self._kept[self._limit // 2 : self._limit // 2 + excess]

    def text(self) -> str:
        gap = b"\n[%d bytes left out]\n" % (self._seen - self._limit) if self._seen > self._limit else b""
        half = self._limit // 2
        return (self._kept[:half] + gap + self._kept[half:]).decode(errors="replace")


async def run_process(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    timeout: float,
    max_output: int,
    token: CancellationToken,
) -> CodeResult:
    """However this ends, the command and all that it started have ended too."""
    if token.is_cancelled():
        return CodeResult(CANCELLED, "\nCancelled")
    errors, output = _Output(max_output), _Output(max_output)

    async def finish(process: Process) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(errors.read, process.stderr)
            await output.read(process.stdout)
        await process.wait()

    # A socket, not a pipe: any thread can shut it down at once, even if a fork of the host holds a copy.
    ours, theirs = socket.socketpair()
    with ours, theirs:
        keeper = [sys.executable, "-I", "-S", str(_KEEPER), *command]
        process = await anyio.open_process(
            keeper, stdin=theirs.fileno(), cwd=folder, env=env, start_new_session=True
        )
        kill = partial(ours.shutdown, socket.SHUT_WR)
        unlink = token.add_callback(kill)
        try:
            with anyio.move_on_after(timeout) as clock:
                await finish(process)
        finally:
            unlink()
            kill()
            with anyio.move_on_after(_SECONDS_TO_DIE, shield=True):
                async with process:
                    await finish(process)
    text = errors.text() + output.text()
    if token.is_cancelled():
        return CodeResult(CANCELLED, f"{text}\nCancelled")
    if clock.cancelled_caught:
        return CodeResult(TIMED_OUT, f"{text}\nTimeout")
    assert process.returncode is not None
    return CodeResult(process.returncode, text)
