"""Writing code into a folder where earlier code may have left anything."""

import os
import re
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

_FILENAME = re.compile(r"#[ \t]*filename:(.*)")


def named_file(code: str, folder: Path) -> Path | None:
    """The path within `folder` that a first line `# filename: ...` asks for. Raise if it leads outside."""
    match = _FILENAME.match(code)
    if match is None:
        return None
    path = Path(os.path.realpath(folder / match[1].strip()))
    if folder not in path.parents:
        raise ValueError("Filename is not in the workspace")
    return path.relative_to(folder)


def write_inside(folder: Path, name: Path, text: str) -> None:
    """Write a new file, following no link, not even one that running code makes meanwhile."""
    with ExitStack() as stack:
        here = os.open(folder, os.O_DIRECTORY)
        stack.callback(os.close, here)
        for part in name.parent.parts:
            with suppress(FileExistsError):
                os.mkdir(part, dir_fd=here)
            here = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
            stack.callback(os.close, here)
        with suppress(FileNotFoundError):
            os.unlink(name.name, dir_fd=here)
        with open(name.name, "x", encoding="utf-8", opener=partial(os.open, mode=0o666, dir_fd=here)) as file:
            file.write(text)
