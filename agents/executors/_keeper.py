"""A script that runs its arguments as a command, and leaves none of that command's processes behind.

The command is killed when this script's input ends, which it also does if the host is killed.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    if sys.platform == "linux":
        # Orphans become our children, even those that started a session of their own.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    threading.Thread(target=kill_when_told, args=(child.pid,), daemon=True).start()
    status = child.wait()
    kill(-child.pid)
    while sys.platform == "linux" and (orphans := list(children())):
        for pid in orphans:
            kill(pid)
        for pid in orphans:
            os.waitpid(pid, 0)
    return status if status >= 0 else 128 - status  # a signal, as a shell reports it


def kill_when_told(group: int) -> None:
    os.read(0, 1)
    kill(-group)


def kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def children() -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(pid)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
