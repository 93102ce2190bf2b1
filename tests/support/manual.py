"""Runs the examples of one page of the manual, in order, in the current folder.

python -m support.manual PAGE

CONTRIBUTING.md says what each kind of block does.
"""

import ast
import asyncio
import doctest
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

FENCE = re.compile(r"^ *(?P<fence>`{3,})(?P<info>[^`\n]*)\n(?P<code>.*?)^ *(?P=fence) *$", re.M | re.S)
INFO = re.compile(r'(?P<language>[\w-]*)(?: title="(?P<file>[^"]+)")?(?P<no_run> no-run)?')
COMMAND = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.M)
PORT = re.compile(r"(?:(?<=--port )|(?<=localhost:)|(?<=127\.0\.0\.1:))8000\b")


@dataclass
class Block:
    line: int
    language: str
    file: str | None
    runs: bool
    code: str


def blocks(page):
    text = page.read_text("utf-8")
    for match in FENCE.finditer(text):
        info = INFO.fullmatch(match["info"])
        assert info, f"unknown fence: {match['info']}"
        line = text.count("\n", 0, match.start("code"))
        yield Block(line, info["language"], info["file"], not info["no_run"], textwrap.dedent(match["code"]))


def script(page):
    """The page as one program, with the page's own line numbers. Other blocks become calls to a `Shell`."""
    source = ""
    for block in blocks(page):
        code = block.code
        if block.language == "python":
            compile("\n" * block.line + code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not block.runs:
            continue
        if block.file:
            code = f"__shell__.save({block.file!r}, {code!r})\n"
        elif block.language == "console":
            code = f"__shell__.session({code!r})\n"
        elif block.language != "python":
            continue
        source += "\n" * (block.line - source.count("\n")) + code
    return source


class Shell(ExitStack):
    def __init__(self):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.env |= {"COLUMNS": "110", "no_proxy": "localhost,127.0.0.1"}

    def save(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "a", encoding="utf-8") as file:
            file.write(text)

    def session(self, text):
        assert text.startswith("$ "), "a console block starts with `$ `"
        for match in COMMAND.finditer(PORT.sub(str(self.port), text)):
            if match["command"].endswith("&"):
                self.serve(match["command"].removesuffix("&"))
            else:
                self.run(match["command"], match["output"])

    def start(self, command, **options):
        return subprocess.Popen(["bash", "-c", command], env=self.env, stdin=subprocess.DEVNULL, **options)

    def run(self, command, expected):
        command, status = re.fullmatch(r"(?s)(.*?)(?: +# exits with (\d+))?", command).groups("0")
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        try:
            output = process.communicate(timeout=120)[
                0
            ]  # before pytest gives up, so that servers are stopped
        finally:
            process.kill()
        report = f"$ {command}\nexited with {process.returncode}, and printed:\n{output}"
        assert process.returncode == int(status), report
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert not expected.strip() or doctest.OutputChecker().check_output(expected, output, flags), report

    def serve(self, command):
        server = self.start(command, start_new_session=True)
        self.callback(stop, server)
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.05)
        raise AssertionError(f"$ {command}\nexited with {server.returncode}")


def stop(server):
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def main(page):
    # Stored values are found again by their class's module, so the page needs to be one.
    module = sys.modules["__main__"] = ModuleType("__main__")
    with Shell() as module.__shell__:
        source = script(page).replace("localhost:8000", f"localhost:{module.__shell__.port}")
        code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        # A page with no top-level await runs outside any event loop, so it may start one of its own.
        if coroutine := eval(code, vars(module)):
            asyncio.run(coroutine)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
