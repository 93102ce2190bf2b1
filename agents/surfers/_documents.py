"""Files and folders as text."""

import stat
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import anyio
import anyio.to_thread

from greenroom.runtime import needs_extra

from . import _convert
from ._folder import Folder

_in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


async def read(folder: Folder, path: Path, max_size: int, timeout: float, encoding: str) -> str:
    """Raises ValueError, with the reason, for a file that cannot be shown."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        return await _in_thread(_listing, folder, path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not an ordinary file")
    if status.st_size > max_size:
        raise ValueError(f"it has {status.st_size:,} bytes, and the limit is {max_size:,}")
    data = await _in_thread(path.read_bytes)
    if (suffix := path.suffix.lower()) in _convert.CONVERTERS:
        return await _markdown(data, suffix, timeout)
    return await _in_thread(_text, data, encoding)


def _listing(folder: Folder, path: Path) -> str:
    lines = []
    for entry in sorted(path.iterdir()):
        with suppress(OSError):  # a link that leads outside, or nowhere
            target, name = folder.locate(str(entry)), folder.name(entry)
            lines.append(f"{name}/" if target.is_dir() else f"{name} ({target.stat().st_size:,} bytes)")
    return "\n".join(lines)


def _text(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not one of {', '.join(_convert.CONVERTERS)}, and byte {error.start:,} is not {encoding} "
            "text. For text in another encoding, the FileSurfer's `encoding` has to be set"
        ) from error


async def _markdown(data: bytes, suffix: str, timeout: float) -> str:
    with needs_extra("files"):
        distribution("markitdown")  # only the child pays for the import
    if not data:
        raise ValueError("it is empty")
    command = [sys.executable, "-P", _convert.__file__, suffix]
    with anyio.move_on_after(timeout):
        done = await anyio.run_process(command, input=data, check=False)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]
            raise ValueError(f"it is damaged, locked or no {suffix} file ({reason or done.returncode})")
        return done.stdout.decode()
    raise ValueError(f"it was not converted within {timeout:g} seconds")
