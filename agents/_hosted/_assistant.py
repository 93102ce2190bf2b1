from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

from greenroom.runtime import CancellationToken
from greenroom.state import Snapshot, StateError
from greenroom.state._internal import lookup

from .._assistant import AssistantAgent
from .._chat_agent import Emit
from .._protocols import Response
from ..messages import BaseChatMessage
from ..models import CreateResult, LLMMessage, ModelRequestError
from ._model import AnyTool, model_errors, split_tools
from ._thread import Thread, ThreadedModel

if TYPE_CHECKING:
    import openai

FilePaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NO_ASSISTANTS = (
    "belongs to the Assistants API, which OpenAI has retired. Leave the id out, and pass the assistant's "
    "model, instructions and tools to this agent. Its files and vector stores go in tool_resources."
)
_NO_THREADS = (
    "belongs to the Assistants API, which OpenAI has retired. Leave the id out to start afresh, or put the "
    "thread's messages in client.conversations.create(items=...) and pass that `conv_` id as thread_id."
)


class _Remote(BaseModel):
    """What the agent has on the server, as its state holds it."""

    model_config = ConfigDict(defer_build=True)

    thread: Thread | None = None
    code_files: list[str] = Field(default_factory=list)
    search_files: list[str] = Field(default_factory=list)
    vector_store: str | None = None
    earlier_threads: list[str] = Field(default_factory=list)
    """Those that it made and has left, which `delete_assistant` must find in any process."""


class OpenAIAssistantAgent(AssistantAgent):
    """An assistant with a thread, files, a code interpreter and file search on OpenAI's servers.

    `tools` are "code_interpreter", "file_search", other hosted tools, and functions that run here.
    `thread_id` is a conversation to carry on. Nothing on the server is deleted until you ask.
    After `max_tool_iterations` rounds of function calls, the model must answer.

    Before each request the agent checks that the thread ends where its own history does, which costs two
    small requests for each reply. If the two differ, as after a cancelled turn or a fork, it fills a new
    thread from its history. So a deleted thread loses no messages, though a new thread lacks the earlier
    output of hosted tools.
    """

    def __init__(
        self,
        name: str,
        description: str,
        client: openai.AsyncOpenAI,
        model: str,
        instructions: str,
        tools: Sequence[AnyTool] | None = None,
        assistant_id: str | None = None,
        thread_id: str | None = None,
        metadata: Mapping[str, str] | None = None,
        response_format: str | Mapping[str, Any] | None = None,
        temperature: float | None = None,
        tool_resources: Mapping[str, Any] | None = None,
        top_p: float | None = None,
        *,
        model_client_stream: bool = False,
        max_tool_iterations: int = 20,
    ) -> None:
        if assistant_id is not None:
            raise ValueError(f"The assistant {assistant_id!r} {_NO_ASSISTANTS}")
        if thread_id is not None and thread_id.startswith("thread_"):
            raise ValueError(f"The thread {thread_id!r} {_NO_THREADS}")
        self.__hosted, local = split_tools(tools)
        self.__resources, self.__given_thread, self.__remote = tool_resources or {}, thread_id, _Remote()
        for kind in self.__resources:
            self.__require(kind)
        self.__model = ThreadedModel(
            name,
            client,
            model,
            self.__hosted_tools,
            metadata=metadata,
            text=_text_format(response_format),
            temperature=temperature,
            top_p=top_p,
            store=True,
            truncation="auto",  # a thread may outgrow the model's context
        )
        super().__init__(
            name,
            self.__model,
            tools=local,
            description=description,
            system_message=instructions or "",
            model_client_stream=model_client_stream,
            reflect_on_tool_use=True,
            max_tool_iterations=max_tool_iterations,
        )

    @property
    def thread_id(self) -> str | None:
        """The conversation on the server. It changes if the agent's history and the server's part ways."""
        return self.__model.thread.id if self.__model.thread else None

    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        if self.__given_thread and not await self.model_context.get_messages():
            self.__model.thread, earlier = await lookup("read_thread", self.__read_thread)
            for message in earlier:
                await self.model_context.add_message(message)
        self.__model.forget_reply(len(await self.model_context.get_messages()))
        return await super().respond(messages, token, emit)

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        """Forget the talk. The files stay, and a thread that was given is read again as it then stands."""
        self.__model.thread = None
        await super().on_reset(cancellation_token)

    async def on_upload_for_code_interpreter(
        self, file_paths: FilePaths, cancellation_token: CancellationToken
    ) -> None:
        self.__require("code_interpreter")
        with cancellation_token.scope(), model_errors(self.__model.sdk):
            for path in _existing(file_paths):
                self.__remote.code_files.append(await self.__upload(path))

    async def on_upload_for_file_search(
        self, file_paths: FilePaths, cancellation_token: CancellationToken
    ) -> None:
        """Upload the files to the agent's own vector store, and wait until they can be searched."""
        self.__require("file_search")
        remote, stores = self.__remote, self.__model.sdk.vector_stores
        with cancellation_token.scope(), model_errors(self.__model.sdk):
            for path in _existing(file_paths):
                remote.vector_store = remote.vector_store or (await stores.create(name=self.name)).id
                remote.search_files.append(id := await self.__upload(path))
                indexed = await stores.files.create_and_poll(id, vector_store_id=remote.vector_store)
                if indexed.status != "completed":
                    reason = indexed.last_error.message if indexed.last_error else indexed.status
                    raise ModelRequestError(f"The server could not index {path.name}: {reason}")

    async def delete_uploaded_files(self, cancellation_token: CancellationToken) -> None:
        """Delete the files that this agent uploaded. Those in `tool_resources` stay."""
        for ids in self.__remote.code_files, self.__remote.search_files:
            while ids:
                await self.__delete(self.__model.sdk.files.delete, ids[-1], cancellation_token)
                ids.pop()

    async def delete_vector_store(self, cancellation_token: CancellationToken) -> None:
        """Delete the vector store that this agent made. Those in `tool_resources` stay."""
        if id := self.__remote.vector_store:
            await self.__delete(self.__model.sdk.vector_stores.delete, id, cancellation_token)
            self.__remote.vector_store = None

    async def delete_assistant(self, cancellation_token: CancellationToken) -> None:
        """Delete the threads that this agent made, which are all that the server has of it."""
        model = self.__model
        if model.thread and model.thread.own:
            model.thread = None
        for id in sorted(model.made):
            await self.__delete(model.sdk.conversations.delete, id, cancellation_token)
            model.made.remove(id)

    async def snapshot(self) -> Snapshot:
        earlier = sorted(self.__model.made - {self.thread_id})
        remote = self.__remote.model_copy(update={"thread": self.__model.thread, "earlier_threads": earlier})
        unsaid = set() if earlier else {"earlier_threads"}
        return {**await super().snapshot(), "remote": remote.model_dump(exclude=unsaid)}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.get("type") == "OpenAIAssistantAgentState":  # AutoGen's
            if state.get("thread_id"):
                raise StateError(f"the thread {state['thread_id']!r} {_NO_THREADS}", "thread_id")
            files = {
                "search_files": state.get("uploaded_file_ids", []),
                "vector_store": state.get("vector_store_id"),
            }
            state = {"type": "AssistantAgentState", "llm_context": {"messages": []}, "remote": files}
        with StateError.at("remote"):
            remote = _Remote.model_validate(state.get("remote", {}) if isinstance(state, Mapping) else {})
        await super().load_state(state)
        self.__remote = remote
        self.__model.made.update(remote.earlier_threads)
        self.__model.go_on_in(remote.thread)

    async def _greenroom_ask(self, *args: Any, **options: Any) -> tuple[CreateResult, str]:
        reply = await super()._greenroom_ask(*args, **options)
        # A reply that is read from a record moves no thread, so where the thread stood is recorded too.
        self.__model.go_on_in(await lookup("thread", self.__current_thread))
        return reply

    async def __current_thread(self) -> Thread | None:
        return self.__model.thread

    async def __read_thread(self) -> tuple[Thread, list[LLMMessage]]:
        assert self.__given_thread is not None
        return await self.__model.adopt(self.__given_thread)

    def __hosted_tools(self) -> list[dict[str, Any]]:
        """The server's tools, each with the files that it was given and those uploaded since."""
        tools, remote = [], self.__remote
        for tool in self.__hosted:
            given = self.__resources.get(tool["type"], {})
            if tool["type"] == "file_search":
                ids = [*tool.get("vector_store_ids", ()), *given.get("vector_store_ids", ())]
                ids += [remote.vector_store] if remote.vector_store else []
                if not ids:
                    continue  # the API refuses a search with nothing to search
                tool = {**tool, "vector_store_ids": ids}
            elif tool["type"] == "code_interpreter" and isinstance(box := tool["container"], Mapping):
                ids = [*box.get("file_ids", ()), *given.get("file_ids", ()), *remote.code_files]
                tool = {**tool, "container": {**box, "file_ids": ids}}
            tools.append(tool)
        return tools

    def __require(self, kind: str) -> None:
        """Raise unless the agent has a tool of this kind that can be given files."""
        tool = next((tool for tool in self.__hosted if tool["type"] == kind), None)
        if tool is None:
            raise ValueError(f"The agent has no {kind} to use these files: add {kind!r} to its tools.")
        if isinstance(tool.get("container"), str):
            raise ValueError("Files cannot be added to a container that is given by its id.")

    async def __upload(self, path: Path) -> str:
        return (await self.__model.sdk.files.create(file=path, purpose="assistants")).id

    async def __delete(
        self, delete: Callable[[str], Awaitable[object]], id: str, token: CancellationToken
    ) -> None:
        import openai

        with token.scope(), model_errors(self.__model.sdk), suppress(openai.NotFoundError):
            await delete(id)


def _existing(paths: FilePaths) -> list[Path]:
    files = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if missing := [str(file) for file in files if not file.is_file()]:
        raise FileNotFoundError(f"Nothing was uploaded, since these are not files: {', '.join(missing)}")
    return files


def _text_format(response_format: str | Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The Assistants API's `response_format` as the Responses API's `text`."""
    if response_format is None or response_format == "auto":
        return None
    if not isinstance(response_format, Mapping):
        raise ValueError(f"response_format must be 'auto' or a mapping, not {response_format!r}")
    format = dict(response_format)
    schema = format.pop("json_schema", {})
    return {"format": {**format, **schema}}
