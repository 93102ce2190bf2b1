"""The files that a browser receives."""

import asyncio
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import anyio.to_thread
from playwright.async_api import Download, Error

_LONGEST_NAME = 200  # bytes


class Downloads:
    """Files arrive in `scratch`, which may hold `max_size` bytes, and move to `folder` once whole."""

    def __init__(self, folder: Path | None, scratch: Path, max_size: int) -> None:
        self._folder, self._scratch, self._max_size = folder, scratch, max_size
        self._pending: list[tuple[Download, asyncio.Task[Path]]] = []

    def __bool__(self) -> bool:
        return bool(self._pending)

    def receive(self, download: Download) -> None:
        # Watched from now on, since a page can start one between two actions.
        self._pending.append((download, asyncio.create_task(self._arrival(download))))

    async def collect(self) -> list[str]:
        """Wait for what has started, and say what became of each."""
        notes = []
        while self._pending:
            download, arrival = self._pending[0]
            try:
                name = await anyio.to_thread.run_sync(self._keep, await arrival, download.suggested_filename)
                notes.append(f"Downloaded {name!r}.")
            except (Error, OSError) as error:
                notes.append(f"{download.suggested_filename!r} was not downloaded: {error}")
            del self._pending[0]
        return notes

    async def abort(self) -> None:
        while self._pending:
            download, arrival = self._pending.pop()
            arrival.cancel()
            await asyncio.gather(arrival, download.cancel(), return_exceptions=True)

    async def _arrival(self, download: Download) -> Path:
        if self._folder is None:
            raise PermissionError("there is no downloads_folder.")
        end = asyncio.ensure_future(download.failure())
        try:
            while True:
                await asyncio.wait([end], timeout=0.05)
                if self._held() > self._max_size:
                    await (download.delete() if end.done() else download.cancel())
                    raise OSError(f"the limit is {self._max_size:,} bytes.")
                if end.done():
                    return await download.path()
        finally:
            end.cancel()

    def _held(self) -> int:
        total = 0
        for file in self._scratch.iterdir():
            with suppress(FileNotFoundError):  # the browser renames a file as it ends
                total += file.stat().st_size
        return total

    def _keep(self, file: Path, suggested: str) -> str:
        assert self._folder is not None
        self._folder.mkdir(parents=True, exist_ok=True)
        plain = re.sub(r"[^\w.() -]", "_", suggested).encode()[-_LONGEST_NAME:].decode(errors="ignore")
        name = Path(plain.strip(". -") or "download")
        for copy in count():
            target = self._folder / (name.with_stem(f"{name.stem} ({copy})") if copy else name)
            # Mode x replaces no file and follows no link.
            with suppress(FileExistsError), target.open("xb") as sink, file.open("rb") as source:
                shutil.copyfileobj(source, sink)
                break
        file.unlink()
        return target.name
