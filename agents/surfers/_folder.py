"""A folder that a model's paths cannot leave."""

import os
from pathlib import Path

# O_PATH passes through a folder that may be entered but not listed.
_THROUGH = getattr(os, "O_PATH", os.O_RDONLY)


class CheckedPath(str):
    """An absolute path that had no link in it when it was checked."""


class Folder:
    def __init__(self, path: str | os.PathLike[str] | None, *, include_hidden: bool) -> None:
        self._root = Path(os.path.realpath(Path(path or ".").expanduser()))
        self._include_hidden = include_hidden

    def locate(self, path: str) -> CheckedPath:
        """Where `path` really is, with `..` and links followed. It need not exist."""
        found = Path(os.path.realpath(self._root / path))
        # A link that is left over is part of a loop, beyond which `realpath` follows nothing.
        if not found.is_relative_to(self._root) or Path(os.path.realpath(found)) != found:
            raise PermissionError(f"{path!r} is outside the folder that you may use. Its own path is '.'.")
        written = Path(os.path.normpath(self._root / path))
        if not self._include_hidden and (self._is_hidden(found) or self._is_hidden(written)):
            raise PermissionError(f"{path!r} is hidden. Hidden files are read only with include_hidden=True.")
        return CheckedPath(found)

    def name(self, path: str) -> str:
        """How a model is to write `path`."""
        return os.fsencode(Path(path).relative_to(self._root).as_posix()).decode(errors="replace")

    def _is_hidden(self, path: Path) -> bool:
        inside = path.relative_to(self._root).parts if path.is_relative_to(self._root) else ()
        return any(part.startswith(".") for part in inside)


def opener(path: str, flags: int) -> int:
    """For `open`. It follows no link in a `CheckedPath`, so one that was swapped in is an `OSError`."""
    if not isinstance(path, CheckedPath) or os.open not in os.supports_dir_fd:  # Windows cannot
        return os.open(path, flags, 0o666)
    *folders, name = Path(path).parts
    parent = os.open("/", _THROUGH)
    try:
        for folder in folders[1:]:
            child = os.open(folder, _THROUGH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            parent = child
        # Without O_NONBLOCK, opening a pipe waits for its writer.
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=parent)
    finally:
        os.close(parent)
