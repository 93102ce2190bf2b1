import os
from pathlib import Path

from greenroom.runtime import CancellationToken

from .._requirements import packages_of
from ._command_line import CommandLineExecutor
from ._process import run_process

_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")


class LocalCommandLineCodeExecutor(CommandLineExecutor):
    """Runs code on this machine, with all the rights of this process. It is not a sandbox.

    The code inherits only a few harmless variables; pass others in `env`. The packages that `functions`
    require are installed with pip before the first run.
    """

    def _environment(self) -> dict[str, str]:
        return {"PATH": os.defpath} | {name: os.environ[name] for name in _INHERITED if name in os.environ}

    async def _offer_functions(self, token: CancellationToken) -> None:
        if packages := packages_of(self._functions):
            # pip gets the host's settings, so it must not start where a model could have left a `pip.py`.
            pip, folder = [self._python, "-m", "pip", "install", *packages], Path(self._python).parent
            ran = await run_process(pip, folder, os.environ, self._timeout, self._max_output, token)
            if ran.exit_code and not token.is_cancelled():
                raise ValueError(f"pip could not install {', '.join(packages)}: {ran.output}")
        await super()._offer_functions(token)
