"""Magentic-One with its usual members."""

import os
from collections.abc import Awaitable, Callable
from tempfile import TemporaryDirectory

from greenroom.agents import (
    ApprovalFuncType,
    ChatAgent,
    CodeExecutorAgent,
    MagenticOneCoderAgent,
    UserProxyAgent,
)
from greenroom.agents.executors import CodeExecutor, SandboxedCodeExecutor
from greenroom.agents.models import ChatCompletionClient
from greenroom.runtime import CancellationToken

from ._magentic import MagenticOneGroupChat


class MagenticOne(MagenticOneGroupChat):
    """A file surfer, a web surfer, a coder and a terminal; with `hil_mode`, a person too.

    Code runs in a sandbox unless `code_executor` is given. The file surfer reads `base_path`, by default
    the executor's work folder: a web page can steer the team, and the web surfer can send out what it reads.
    """

    def __init__(
        self,
        client: ChatCompletionClient,
        hil_mode: bool = False,
        input_func: Callable[[str], str]
        | Callable[[str, CancellationToken | None], Awaitable[str]]
        | None = None,
        code_executor: CodeExecutor | None = None,
        approval_func: ApprovalFuncType | None = None,
        *,
        base_path: str | os.PathLike[str] | None = None,
    ) -> None:
        from greenroom.agents.surfers import FileSurfer, MultimodalWebSurfer  # no other team needs these

        executor = SandboxedCodeExecutor() if code_executor is None else code_executor
        folder = base_path or getattr(executor, "work_dir", None)
        if folder is None:
            self.__empty_folder = TemporaryDirectory()
            folder = self.__empty_folder.name
        members: list[ChatAgent] = [
            FileSurfer("FileSurfer", client, base_path=folder),
            MultimodalWebSurfer("WebSurfer", client),
            MagenticOneCoderAgent("Coder", client),
            CodeExecutorAgent("ComputerTerminal", executor, approval_func=approval_func),
        ]
        if hil_mode:
            members.append(UserProxyAgent("User", input_func=input_func))
        super().__init__(members, client)
