import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

from greenroom.runtime import CancellationToken

from .._code_blocks import CodeResult
from .._requirements import Function
from ._command_line import CommandLineExecutor

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SETTINGS = ("/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache", "/etc/localtime")
_MISSING = "The sandbox needs bubblewrap, and `bwrap` is not on the PATH. Try `apt-get install bubblewrap`."


class SandboxedCodeExecutor(CommandLineExecutor):
    """Runs code in bubblewrap, on Linux: no network, and no files but the system's, Python's and `work_dir`.

    Only what is written to `work_dir` lasts. `read_only` names other paths to show. `memory_limit` is the
    bytes of address space for each process. The packages that `functions` require must be installed.
    """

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
        memory_limit: int = 2 * 2**30,
        read_only: Sequence[Path | str] = (),
    ) -> None:
        super().__init__(
            timeout,
            work_dir,
            functions,
            functions_module,
            cleanup_temp_files,
            virtual_env_context,
            env=env,
            max_output=max_output,
        )
        if memory_limit < 2**20:
            raise ValueError(f"memory_limit is in bytes, and {memory_limit} is too few to run anything")
        if isinstance(read_only, str):
            raise TypeError("read_only takes a list of paths, not one string")
        python = virtual_env_context.env_dir if virtual_env_context else sys.prefix
        self._memory_limit = int(memory_limit)
        shown = [python, sys.base_prefix, os.path.realpath(sys.base_prefix), *read_only]
        self._shown = [os.path.abspath(path) for path in shown]

    def _environment(self) -> dict[str, str]:
        return {
            "HOME": "/tmp",
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": "1",  # numerical libraries reserve address space for each thread
            "PATH": "/usr/local/bin:/usr/bin:/bin",
        }

    async def _run(self, command: list[str], token: CancellationToken) -> CodeResult:
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            return CodeResult(127, _MISSING)
        isolated = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        limited = ["/bin/sh", "-c", f'ulimit -v {self._memory_limit // 1024} && exec "$@"', "sh"]
        return await super()._run([*isolated, *self._mounts(), "--", *limited, *command], token)

    def _mounts(self) -> list[str]:
        folder = str(self.work_dir)
        binds = dict.fromkeys(_SYSTEM + _SETTINGS, "--ro-bind-try") | dict.fromkeys(self._shown, "--ro-bind")
        binds[folder] = "--bind"
        options = ["--proc", "/proc", "--dev", "/dev"]
        for scratch in "/tmp", "/dev/shm":
            options += ["--size", str(self._memory_limit), "--tmpfs", scratch]
        for path in sorted(binds, key=len):  # outer first: a Python inside the work folder stays read-only
            options += [binds[path], path, path]
        for path in "/proc", "/dev", "/":
            options += ["--remount-ro", path]
        return [*options, "--chdir", folder]
