"""A folder that a model's paths cannot leave."""

import os
from pathlib import Path


class Folder:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._root = Path(os.path.realpath(Path(path or ".").expanduser()))

    def locate(self, path: str) -> Path:
        """Where `path` really is, with `..` and links followed. It need not exist."""
        found = Path(os.path.realpath(self._root / path))
        # A link that is left over is part of a loop, beyond which `realpath` follows nothing.
        if not found.is_relative_to(self._root) or Path(os.path.realpath(found)) != found:
            raise PermissionError(f"{path!r} is outside the folder that you may use. Its own path is '.'.")
        return found

    def name(self, path: Path) -> str:
        """How a model is to write `path`."""
        return os.fsencode(path.relative_to(self._root).as_posix()).decode(errors="replace")
