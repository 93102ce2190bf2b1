"""Named locks as bytes of a file. The system frees them when their process ends, however it ends."""

import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ._database import lock_number

# The system keeps these locks by process, and drops them all when any descriptor of the file is closed.
# So every store in the process has to share one descriptor, and one account of what is held.
_files: dict[str, tuple[int, set[str]]] = {}
_guard = threading.Lock()


def _forget_parents() -> None:
    """A child has none of its parent's locks, and would take that for alive after its death."""
    global _guard
    _guard = threading.Lock()
    while _files:
        os.close(_files.popitem()[1][0])


os.register_at_fork(after_in_child=_forget_parents)


def acquire(path: str, name: str) -> bool:
    with _guard:
        if path not in _files:
            _files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), set()
        descriptor, held = _files[path]
        try:
            if name in held:
                return False
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, lock_number(name))
            held.add(name)
        except (BlockingIOError, PermissionError):
            return False
        finally:
            _close_if_unused(path)
        return True


def release(path: str, name: str) -> None:
    """Does nothing unless this process has the lock."""
    with _guard:
        descriptor, held = _files.get(path, (0, set[str]()))
        if name in held:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, lock_number(name))
            held.remove(name)
            _close_if_unused(path)


def is_held(path: str, name: str) -> bool | None:
    """Whether any process has the lock, or None if there is no such file. This takes nothing."""
    with _guard:
        if path in _files:
            descriptor, held = _files[path]
            return name in held or _is_held_elsewhere(descriptor, name)
        try:
            with open(path, "rb") as file:
                return _is_held_elsewhere(file.fileno(), name)
        except FileNotFoundError:
            return None


def _is_held_elsewhere(descriptor: int, name: str) -> bool:
    # The fields of `struct flock` have one order on Linux, and another on macOS and the BSDs.
    if sys.platform == "linux":
        asked = struct.pack("hhqqii", fcntl.F_WRLCK, os.SEEK_SET, lock_number(name), 1, 0, 0)
        [kind] = struct.unpack_from("h", fcntl.fcntl(descriptor, fcntl.F_GETLK, asked))
    else:
        asked = struct.pack("qqihhq", lock_number(name), 1, 0, fcntl.F_WRLCK, os.SEEK_SET, 0)
        [kind] = struct.unpack_from("20xh", fcntl.fcntl(descriptor, fcntl.F_GETLK, asked))
    return bool(kind != fcntl.F_UNLCK)


def _close_if_unused(path: str) -> None:
    if not _files[path][1]:
        os.close(_files.pop(path)[0])


@contextmanager
def turn(path: str) -> Iterator[None]:
    """Block until no one else is in such a block. Its lock has a name that no worker can."""
    while not acquire(path, ""):
        time.sleep(0.01)
    try:
        yield
    finally:
        release(path, "")
