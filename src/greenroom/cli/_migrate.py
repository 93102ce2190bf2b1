"""`migrate`."""

import difflib
import os
import sys
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import click
from click import argument, option

from ..migrate import Migration, find_sources, migrate_file
from ._exits import Exit
from ._output import count, note, one_line, say


@argument(
    "paths",
    type=click.Path(exists=True, path_type=Path),
    nargs=-1,
    required=True,
    metavar="PATH...",
    help="Files or folders.",
)
@option("--check", is_flag=True, help="Write nothing, and list what would change.")
@option("--diff", is_flag=True, help="Write nothing, and print the changes as a patch.")
async def migrate(paths: Sequence[Path], check: bool, diff: bool) -> Exit:
    """Rewrite AutoGen's imports in programs and notebooks, and list what needs a look.

    Exits with 1 while anything is left to do, and with 2 if a file could not be read or written.
    """
    dry = check or diff
    tell = note if diff else say
    files = {file.resolve(): file for path in paths for file in find_sources(path)}
    changed = blocking = failed = 0
    for file in files.values():
        name = one_line(str(file))
        try:
            migration = migrate_file(file)
            if migration.after != migration.before:
                if diff:
                    _print_patch(migration)
                if not dry:
                    migration.write()
                tell(f"{name}: {'would be rewritten' if dry else 'rewritten'}")
                changed += 1
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            note(f"Error: {name} is left as it was: {getattr(error, 'strerror', None) or error}")
            failed += 1
            continue
        for finding in migration.findings:
            place = f"{name}:cell {finding.cell}" if finding.cell else name
            tell(f"{place}:{finding.line}: {'to do' if finding.blocking else 'note'}: {finding.message}")
            blocking += finding.blocking
    done = f"{'Would rewrite' if dry else 'Rewrote'} {changed:,} of {count(len(files), 'file')}"
    note(f"{done}; {blocking:,} to do by hand" + (f"; {failed:,} failed." if failed else "."))
    return Exit.BAD_INPUT if failed else Exit.DIFFERENT if blocking or (dry and changed) else Exit.DONE


def _print_patch(migration: Migration) -> None:
    name = os.fsencode(migration.path)
    old, new = (BytesIO(data).readlines() for data in (migration.before, migration.after))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    patch = b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )
    if sys.stdout.isatty():
        say(patch.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n"))
    else:  # `patch` needs the file's own bytes
        sys.stdout.buffer.write(patch)
