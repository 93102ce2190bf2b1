"""Finds the files to migrate, works out what each becomes, and writes it whole or not at all."""

import json
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from greenroom.runtime import needs_extra

from .._replace import replace_file
from ._findings import Edit, Finding, Remark, apply
from ._notebook import code_cells, without_magics

with needs_extra("migrate"):
    from ._imports import migrate_code
    from ._source import NEWLINE, check_syntax

_SUFFIXES = {".py", ".pyi", ".ipynb"}
_NOT_YOURS = {".git", ".ipynb_checkpoints", "node_modules", "site-packages"}
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_LIBRARY = re.compile(rb"autogen|(from|import) greenroom")
_MENTION = re.compile(r"\b(py)?autogen(studio)?\b|\bautogen_(core|agentchat|ext)\b")


@dataclass(frozen=True)
class Migration:
    """What a file would become. Nothing is written until `write`."""

    path: Path
    before: bytes
    after: bytes
    findings: list[Finding]

    def write(self) -> None:
        """Replace the file in one step, keeping its mode and any symbolic link to it."""
        with self.path.open("r+b") as current:  # a rename alone would overwrite a read-only file
            if current.read() != self.before:
                raise ValueError("it changed while it was being migrated")
        replace_file(self.path, self.after)


def find_sources(path: Path) -> Iterator[Path]:
    """The file itself, or the programs and notebooks in the folder, outside virtual environments.

    Links in a folder are not followed: what they lead to is found by its own name, or lies outside.
    """
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if child.is_symlink() or child.name in _NOT_YOURS:
            continue
        if child.is_file() and child.suffix.lower() in _SUFFIXES:
            yield child
        elif child.is_dir() and not any((child / mark).exists() for mark in _MARKS_AN_ENVIRONMENT):
            yield from find_sources(child)


def migrate_file(path: Path) -> Migration:
    """Raises `OSError`, or `ValueError` for a file that uses either library but cannot be read as code.

    It rewrites every form of import, and lists what it can't move, such as a name with no counterpart, a
    notebook's `!pip` line or an argument that a model client refuses. A file that it cannot parse, or that
    has over a million characters of code, is left as it is, and `greenroom migrate` then exits with 2.
    """
    data = path.read_bytes()
    if not _LIBRARY.search(data.replace(b"\0", b"")):  # so that UTF-16 is refused, not passed over
        return Migration(path, data, data, [])
    try:
        after, findings = _notebook(data) if path.suffix.lower() == ".ipynb" else _program(data)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}" if error.lineno else error.msg) from error
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not valid JSON: {error}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: this is not {error.encoding} text: save the file as UTF-8") from error
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None
    return Migration(path, data, after, sorted(set(findings)))


def _program(data: bytes) -> tuple[bytes, list[Finding]]:
    encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
    text = data.decode(encoding)
    edits, remarks = migrate_code(text)
    migrated, findings = _finish(0, text, edits, remarks)
    check_syntax(migrated)  # never write what Python could not read
    return migrated.encode(encoding) if edits else data, findings


def _notebook(data: bytes) -> tuple[bytes, list[Finding]]:
    """Cells share their imports, so they are migrated as one program, with all else blanked out."""
    text = data.decode()
    cells = code_cells(text)
    pieces = [_python_of(cell.code) for cell in cells]
    edits, remarks = migrate_code("".join(f"{piece}\n" for piece in pieces))
    changes, findings, start = [], [], 0
    for cell, piece in zip(cells, pieces, strict=True):
        span = range(start, start + len(piece) + 1)
        own = [Edit(edit.start - start, edit.end - start, edit.text) for edit in edits if edit.start in span]
        said = [remark._replace(at=remark.at - start) for remark in remarks if remark.at in span]
        said += [
            Remark(match.start(), "this line names AutoGen but is not plain Python: change it by hand", True)
            for match in _MENTION.finditer(cell.code)
            if piece[match.start()] == " "
        ]
        code, found = _finish(cell.number, cell.code, own, said)
        changes += [cell.replace(code)] if own else []
        findings += found
        start = span.stop
    return apply(text, changes).encode(), findings


def _python_of(cell: str) -> str:
    code = without_magics(cell)
    try:
        check_syntax(code)
    except SyntaxError:
        return re.sub(r"\S", " ", code)
    return code


def _finish(cell: int, text: str, edits: list[Edit], remarks: list[Remark]) -> tuple[str, list[Finding]]:
    """The new text, and the remarks by their lines in it."""
    findings = []
    for at, message, blocking in remarks:
        above = apply(text[:at], [edit for edit in edits if edit.end <= at])
        around = next((edit for edit in edits if edit.start <= at < edit.end), None)
        if around:  # in a rewritten statement, look for the name that was there
            word = re.match(r"\w*", text[at:])
            moved = re.search(rf"\b{word[0] if word else ''}\b", around.text)
            above = above[: len(above) - (at - around.start)] + around.text[: moved.start() if moved else 0]
        findings.append(Finding(cell, len(NEWLINE.findall(above)) + 1, message, blocking))
    return apply(text, edits), findings
