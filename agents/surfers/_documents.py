"""Files and folders as text."""

import codecs
import os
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
from ._folder import CheckedPath, Folder, opener

_in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


async def read(folder: Folder, path: CheckedPath, max_size: int, timeout: float, encoding: str) -> str:
    """Raises OSError or ValueError, with the reason, for a file that cannot be shown."""
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return await _in_thread(_listing, folder, path)
    _check_file(status, max_size)
    data = await _in_thread(_contents, path, max_size)
    suffix = Path(path).suffix.lower()
    if suffix in _convert.PAGES:
        data = await _in_thread(_page_as_utf8, data, encoding)
    if suffix in _convert.SUFFIXES:
        return await _markdown(data, suffix, timeout)
    return await _in_thread(_text, data, encoding)


def _check_file(status: os.stat_result, max_size: int) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not an ordinary file")
    if status.st_size > max_size:
        raise ValueError(f"it has {status.st_size:,} bytes, and the limit is {max_size:,}")


def _contents(path: CheckedPath, max_size: int) -> bytes:
    with open(path, "rb", opener=opener) as file:
        _check_file(os.fstat(file.fileno()), max_size)  # it may have been replaced
        return file.read()


def _listing(folder: Folder, path: CheckedPath) -> str:
    lines = []
    for entry in sorted(_entries(path)):
        with suppress(OSError):  # it is hidden, or a link that leads outside or nowhere
            inside = os.path.join(path, entry)
            status, name = os.lstat(folder.locate(inside)), folder.name(inside)
            if stat.S_ISDIR(status.st_mode):
                lines.append(f"{name}/")
            elif not stat.S_ISLNK(status.st_mode):  # a loop of links
                lines.append(f"{name} ({status.st_size:,} bytes)")
    return "\n".join(lines)


def _entries(path: CheckedPath) -> list[str]:
    if os.listdir not in os.supports_fd:  # Windows
        return os.listdir(path)
    descriptor = opener(path, os.O_RDONLY)
    try:
        return os.listdir(descriptor)
    finally:
        os.close(descriptor)


def _text(data: bytes, encoding: str) -> str:
    """A byte order mark decides the encoding. `encoding` is for a text that has none."""
    with needs_extra("files"):
        import webencodings
    try:
        text: str = webencodings.decode(
            data, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict"
        )[0]
    except UnicodeDecodeError as error:
        raise ValueError(_not_text(f"byte {error.start:,} is not {error.encoding} text")) from error
    if "\0" in text:
        raise ValueError(_not_text("it holds a null character, which text does not"))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(reason: str) -> str:
    return (
        f"{reason}. For text in another encoding, the FileSurfer's `encoding` has to be set. "
        f"The documents that it reads are {', '.join(_convert.SUFFIXES)}"
    )


def _page_as_utf8(data: bytes, encoding: str) -> bytes:
    """An HTML page may name its own encoding."""
    with needs_extra("files"):
        from bs4.dammit import EncodingDetector
        from webencodings import lookup
    declared = lookup(EncodingDetector.find_declared_encoding(data, is_html=True) or "")
    # By the HTML standard, a page that could be read this far is not UTF-16, whatever it says.
    if declared and not declared.name.startswith("utf-16"):
        encoding = declared.codec_info.name
    return _text(data, encoding).encode()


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
