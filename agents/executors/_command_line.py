"""What the executors that run each block as a script have in common."""

import os
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import ClassVar
from uuid import uuid4

import anyio

from greenroom.runtime import CancellationToken

from .._code_blocks import CodeBlock, CodeResult, CommandLineCodeResult
from .._requirements import Function, module_source, stub
from ._base import CodeExecutor
from ._files import named_file, write_inside
from ._process import run_process

_SCRIPT = "tmp_code_"
_POWERSHELL = ("ps1", ["pwsh", "-NoProfile", "-File"])
_SHELLS = {
    "bash": ("sh", ["bash"]),
    "shell": ("sh", ["sh"]),
    "sh": ("sh", ["sh"]),
    "pwsh": _POWERSHELL,
    "powershell": _POWERSHELL,
    "ps1": _POWERSHELL,
}
_FUNCTIONS_PROMPT = (
    "Your Python code can import these functions from the module `$module_name`:\n\n$functions"
)


class CommandLineExecutor(CodeExecutor):
    """Writes each block to a file in `work_dir`, and runs it there. A subclass says in what surroundings.

    - `timeout` is the seconds for each block.
    - `work_dir` is by default a temporary folder, which belongs to one conversation and ends with `stop`.
    - `functions` are written to the module `functions_module`, which the code can import.
    - `cleanup_temp_files` removes each script after its run, unless its first line named it.
    - `virtual_env_context` chooses another Python. It is what `venv.EnvBuilder().ensure_directories` gives.
    - `env` holds variables for the code.
    - `max_output` is the bytes that are kept of each block's stderr, and of its stdout. The middle is
      left out. The output is stderr and then stdout, read as UTF-8 with U+FFFD for bad bytes.
    """

    SUPPORTED_LANGUAGES: ClassVar[list[str]] = [*_SHELLS, "python"]

    def __init__(
        self,
        timeout: float = 60,
        work_dir: Path | str | None = None,
        functions: Sequence[Function] = (),
        functions_module: str = "functions",
        cleanup_temp_files: bool = True,
        virtual_env_context: SimpleNamespace | None = None,
        *,
        env: Mapping[str, str] | None = None,
        max_output: int = 50_000,
    ) -> None:
        if os.name != "posix":
            raise OSError(f"{type(self).__name__} needs a POSIX system. On Windows, use WSL.")
        if timeout <= 0 or max_output <= 0:
            raise ValueError(f"timeout and max_output must be above 0, not {timeout} and {max_output}")
        if not functions_module.isidentifier():
            raise ValueError(f"functions_module must be a valid Python identifier, not {functions_module!r}")
        self._timeout, self._max_output, self._env = timeout, max_output, dict(env or {})
        self._functions, self._functions_module = list(functions), functions_module
        self._source, self._functions_ready = module_source(functions), False
        self._cleanup_temp_files = cleanup_temp_files
        self._python = os.path.abspath(virtual_env_context.env_exe if virtual_env_context else sys.executable)
        self._given_dir = None if work_dir is None else Path(work_dir).resolve()
        self._temporary: TemporaryDirectory[str] | None = None
        self._running: dict[CancellationToken, anyio.Event] = {}
        if self._given_dir:
            self._given_dir.mkdir(parents=True, exist_ok=True)

    @property
    def timeout(self) -> float:
        """The seconds that each block may take."""
        return self._timeout

    @property
    def work_dir(self) -> Path:
        """The folder that was given, or else a temporary one, which `stop` removes."""
        if self._given_dir:
            return self._given_dir
        self._temporary = self._temporary or TemporaryDirectory(ignore_cleanup_errors=True)
        return Path(self._temporary.name).resolve()

    @property
    def functions(self) -> list[Function]:
        return list(self._functions)

    @property
    def functions_module(self) -> str:
        return self._functions_module

    @property
    def cleanup_temp_files(self) -> bool:
        return self._cleanup_temp_files

    def format_functions_for_prompt(self, prompt_template: str = _FUNCTIONS_PROMPT) -> str:
        """Tell a model of the functions. The template may use `$module_name` and `$functions`."""
        stubs = "\n\n".join(map(stub, self._functions))
        return Template(prompt_template).substitute(module_name=self._functions_module, functions=stubs)

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CommandLineCodeResult:
        """Run the blocks in order, up to the first that fails.

        The exit code is 1 for an unknown language or a refused file name, and 124 after a timeout, which
        keeps the output so far. It is 125 if the token, `stop` or `restart` ended the run, 127 for a missing
        program, and 128 + n after signal n.
        """
        token, result = CancellationToken(), CommandLineCodeResult(0, "")
        ended = self._running[token] = anyio.Event()
        with ExitStack() as cleanup:
            cleanup.callback(ended.set)
            cleanup.callback(self._running.pop, token)
            cleanup.callback(cancellation_token.add_callback(token.cancel))
            if self._functions and not self._functions_ready:
                await self._offer_functions(token)
            for block in code_blocks:
                ran = await self._run_block(block, token, cleanup)
                file = result.code_file or ran.code_file
                result = CommandLineCodeResult(ran.exit_code, result.output + ran.output, file)
                if ran.exit_code:
                    break
        if self._temporary:
            result.temporary_folder, result.left_files = self.work_dir.name, self._holds_saved_files()
        return result

    async def start(self) -> None:
        """There is nothing to start: each block is a process of its own."""

    async def restart(self) -> None:
        """End the code that is running. Files stay."""
        running = self._running.copy()
        for token in running:
            token.cancel()
        with anyio.CancelScope(shield=True):
            for ended in running.values():
                await ended.wait()
        self._functions_ready = False

    async def stop(self) -> None:
        """End the code that is running, and remove the work folder if it is a temporary one."""
        await self.restart()
        if self._temporary:
            self._temporary.cleanup()
            self._temporary = None

    def _greenroom_has_temporary_folder(self) -> bool:
        return self._given_dir is None

    def _holds_saved_files(self) -> bool:
        ours = (_SCRIPT, f"{self._functions_module}.py", "__pycache__")
        with suppress(OSError):  # the code may have removed its own folder
            return any(not name.startswith(ours) for name in os.listdir(self.work_dir))
        return False

    @abstractmethod
    def _environment(self) -> dict[str, str]:
        """The variables that the surroundings provide, with at least PATH."""

    async def _offer_functions(self, token: CancellationToken) -> None:
        write_inside(self.work_dir, Path(f"{self._functions_module}.py"), self._source)
        check = await self._run([self._python, "-Bc", f"import {self._functions_module}"], token)
        if check.exit_code and not token.is_cancelled():
            raise ValueError(f"The executor's functions failed to load: {check.output}")
        self._functions_ready = not check.exit_code

    async def _run_block(
        self, block: CodeBlock, token: CancellationToken, cleanup: ExitStack
    ) -> CommandLineCodeResult:
        language, folder = block.language.lower(), self.work_dir
        if language in ("python", "python3", "py"):
            suffix, program = "py", [self._python]
        elif language in _SHELLS:
            suffix, program = _SHELLS[language]
        else:
            return CommandLineCodeResult(1, f"\nunknown language {language}")
        try:
            if (name := named_file(block.code, folder)) is None:
                name = Path(f"{_SCRIPT}{uuid4().hex}.{suffix}")
                if self._cleanup_temp_files:
                    cleanup.callback(_remove, folder / name)
            write_inside(folder, name, block.code)
        except (OSError, ValueError) as error:
            return CommandLineCodeResult(1, f"The code could not be saved: {error}")
        ran = await self._run([*program, str(folder / name)], token)
        return CommandLineCodeResult(ran.exit_code, ran.output, str(folder / name))

    async def _run(self, command: list[str], token: CancellationToken) -> CodeResult:
        env = self._environment()
        env |= {
            "PATH": os.pathsep.join([os.path.dirname(self._python), env["PATH"]]),
            "PYTHONPATH": str(self.work_dir),
            "PYTHONUNBUFFERED": "1",  # so that a timeout keeps what was printed
            "PYTHONUTF8": "1",
            **self._env,
        }
        return await run_process(command, self.work_dir, env, self._timeout, self._max_output, token)


def _remove(file: Path) -> None:
    with suppress(OSError):  # the code may have put something else there
        file.unlink()
