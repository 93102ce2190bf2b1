"""Writes a user's file whole or not at all."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def replace_file(path: Path, data: bytes) -> None:
    """Create or replace a file in one step, keeping its mode, its owner and any symbolic link to it."""
    target = path.resolve()
    partial = target.with_name(f".{uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                with suppress(PermissionError, AttributeError):  # only root may; Windows has no owners
                    os.chown(partial, target.stat().st_uid, target.stat().st_gid)
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
