"""The agent that runs code: what others wrote or, given a model, its own."""

import re
import textwrap
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from greenroom.runtime import CancellationToken, call_function
from greenroom.state import BaseState, Snapshot, Snapshotted, StateError, Step, snapshot_of, thaw
from greenroom.state._internal import record

from .._chat_agent import Emit, EmittingAgent, agent_scope, for_context
from .._code_blocks import CodeBlock, CodeResult
from .._inference import ask_model
from .._protocols import Response
from ..context import ChatCompletionContext, UnboundedChatCompletionContext, ask_within
from ..messages import (
    BaseChatMessage,
    CodeExecutionEvent,
    CodeGenerationEvent,
    TextMessage,
    ThoughtEvent,
)
from ..messages._base import new_id
from ..models import (
    AssistantMessage,
    ChatCompletionClient,
    CreateResult,
    LLMMessage,
    SystemMessage,
    UserMessage,
)
from ._base import CodeExecutor, SavedFiles

_SHOULD_RETRY = "The code failed. Could corrected code succeed? Answer in JSON, with `reason` and `retry`."

# A fence closes at the start or the end of a line. An open one takes the rest, which keeps this linear.
_FENCE = re.compile(
    r"(?<!`)(?P<fence>`{3,9}+)[ \t]*+(?P<language>[^\s`]*+)[^\n`]*+\n(?P<code>.*?)"
    r"(?:(?P<closed>^[ \t]*+(?P=fence)|(?P=fence)(?=[ \t\r]*+$))|\Z)",
    re.DOTALL | re.MULTILINE,
)


class _Deferred(BaseModel):
    model_config = ConfigDict(defer_build=True)


class ApprovalRequest(_Deferred):
    """The blocks that are about to run, as Markdown, and what the agent's model has seen."""

    code: str
    context: list[LLMMessage]


class ApprovalResponse(_Deferred):
    approved: bool
    reason: str


ApprovalFuncType = Callable[[ApprovalRequest], ApprovalResponse | Awaitable[ApprovalResponse]]


class RetryDecision(_Deferred):
    reason: str
    retry: bool


class CodeExecutorAgentState(BaseState):
    type: str = "CodeExecutorAgentState"
    llm_context: Mapping[str, Any] = Field(default_factory=lambda: {"messages": []})
    files_in: str | None = None


class CodeExecutorAgent(Snapshotted, EmittingAgent, is_agent=True):
    """Runs the code blocks in the text messages that it gets, or only those from `sources`.

    With a `model_client` it runs only what that model writes, lets it correct failed code up to
    `max_retries_on_error` times, and replies with what the model makes of the output. Retries need
    structured output. `supported_languages` is by default Python and sh. `approval_func`, sync or async,
    is asked before each run.
    """

    DEFAULT_TERMINAL_DESCRIPTION = (
        "A terminal. It runs the code blocks that it is sent, and replies with their output."
    )
    DEFAULT_AGENT_DESCRIPTION = "A programmer that writes code for a task, runs it, and reports the result."
    DEFAULT_SYSTEM_MESSAGE = (
        "You solve tasks by writing code. Put each whole script in a Markdown code block marked with its "
        "language, such as ```python, and print the results. The code is run and you are shown its output. "
        "Then answer from that output, in plain words."
    )

    def __init__(
        self,
        name: str,
        code_executor: CodeExecutor,
        *,
        model_client: ChatCompletionClient | None = None,
        model_context: ChatCompletionContext | None = None,
        model_client_stream: bool = False,
        max_retries_on_error: int = 0,
        description: str | None = None,
        system_message: str | None = DEFAULT_SYSTEM_MESSAGE,
        sources: Sequence[str] | None = None,
        supported_languages: Sequence[str] | None = None,
        approval_func: ApprovalFuncType | None = None,
    ) -> None:
        default = self.DEFAULT_AGENT_DESCRIPTION if model_client else self.DEFAULT_TERMINAL_DESCRIPTION
        super().__init__(name, description or default)
        if max_retries_on_error < 0:
            raise ValueError(f"max_retries_on_error must be at least 0, not {max_retries_on_error}")
        if max_retries_on_error and model_client and not model_client.model_info["structured_output"]:
            raise ValueError("max_retries_on_error needs a model that supports structured output.")
        if isinstance(sources, str) or isinstance(supported_languages, str):
            raise TypeError("sources and supported_languages take a list of names, not one string")
        self._code_executor, self._approval_func = code_executor, approval_func
        self._model_client, self._model_client_stream = model_client, model_client_stream
        self._model_context = UnboundedChatCompletionContext() if model_context is None else model_context
        self._system_messages = [] if system_message is None else [SystemMessage(content=system_message)]
        self._max_retries_on_error, self._sources = max_retries_on_error, sources
        languages = ("python", "sh") if supported_languages is None else supported_languages
        self.__languages = [language.lower() for language in languages]
        self.__files = SavedFiles()

    @property
    def model_context(self) -> ChatCompletionContext:
        return self._model_context

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        return (TextMessage,)

    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        if self._model_client is None:
            return Response(chat_message=await self.__run_for_others(messages, token))
        before, files = await snapshot_of(self._model_context), self.__files.save()
        try:
            with agent_scope(self.name):
                return Response(chat_message=await self.__solve(messages, token, emit))
        except BaseException:
            self.__files.load(files)
            with anyio.CancelScope(shield=True):  # so that a second try does not hear its task twice
                await self._model_context.load_state(thaw(before))
            raise

    async def extract_code_blocks_from_messages(self, messages: Sequence[BaseChatMessage]) -> list[CodeBlock]:
        heeded = [m for m in messages if self._sources is None or m.source in self._sources]
        return [block for m in heeded if isinstance(m, TextMessage) for block in self.__blocks(m.content)]

    async def execute_code_block(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        """Get approval, run the blocks, and word the output so that a failure or a silence is plain."""
        if self._approval_func:
            verdict = await self.__seek_approval(self._approval_func, code_blocks)
            if not verdict.approved:
                return CodeResult(1, f"Code execution was not approved. Reason: {verdict.reason}")
        result = await self._code_executor.execute_code_blocks(code_blocks, cancellation_token)
        cancellation_token.raise_if_cancelled()
        code, output = result.exit_code, result.output
        if not output.strip():
            output = f"The script ended with exit code {code} and printed nothing. Print what you need."
        elif code:
            output = f"The script failed with exit code {code}. Its output was:\n{output}"
        return CodeResult(code, self.__files.notice(result) + output)

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        self.__files.load({})
        await self._model_context.clear()

    async def snapshot(self) -> Snapshot:
        context = await snapshot_of(self._model_context)
        return {
            "type": "CodeExecutorAgentState",
            "version": "1.0.0",
            "llm_context": context,
            **self.__files.save(),
        }

    async def load_state(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.get("type") == "BaseState":  # all that AutoGen saves
            BaseState.read(state)
            self.__files.load({})
            await self._model_context.clear()
            return
        CodeExecutorAgentState.read(state, "llm_context")
        with StateError.at("llm_context"):
            await self._model_context.load_state(state["llm_context"])
        self.__files.load(state)

    def __blocks(self, text: str) -> list[CodeBlock]:
        return [
            CodeBlock(textwrap.dedent(match["code"].replace("\r\n", "\n")), match["language"].lower())
            for match in _FENCE.finditer(text)
            if match["closed"] and match["language"].lower() in self.__languages
        ]

    async def __seek_approval(self, judge: ApprovalFuncType, blocks: Iterable[CodeBlock]) -> ApprovalResponse:
        code = "\n\n".join(f"```{block.language}\n{block.code}\n```" for block in blocks)
        request = ApprovalRequest(code=code, context=await self._model_context.get_messages())

        async def ask() -> ApprovalResponse:
            return ApprovalResponse.model_validate(await call_function(partial(judge, request)))

        step = Step.begin("step", "approval", lambda: code)
        if step:
            step.calls(judge)
        return await record(step, ask, dict, ApprovalResponse.model_validate)

    async def __run_for_others(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken
    ) -> TextMessage:
        if blocks := await self.extract_code_blocks_from_messages(messages):
            text = (await self.execute_code_block(blocks, token)).output
        else:
            fences = " or ".join(f"```{language}" for language in self.__languages)
            text = f"No code blocks found in the thread. Send code in a Markdown block marked {fences}."
        return TextMessage(content=text, source=self.name)

    async def __solve(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> TextMessage:
        for heard in for_context(messages):
            await self._model_context.add_message(heard)
        for attempt in range(self._max_retries_on_error + 1):
            reply = await self.__speak(token, emit)
            if not (blocks := self.__blocks(reply.content)):
                return reply
            await emit(self.__generated(reply, attempt, blocks))
            result = await self.execute_code_block(blocks, token)
            await self._model_context.add_message(UserMessage(content=result.output, source=self.name))
            await emit(CodeExecutionEvent(retry_attempt=attempt, result=result, source=self.name))
            if not result.exit_code or attempt == self._max_retries_on_error:
                break
            if not await self.__should_retry(attempt, token, emit):
                break
        return await self.__speak(token, emit)

    async def __speak(self, token: CancellationToken, emit: Emit) -> TextMessage:
        reply, thought = await self.__ask(token, stream_to=emit if self._model_client_stream else None)
        if thought:
            await emit(ThoughtEvent(content=thought, source=self.name))
        said = AssistantMessage(content=reply.content, thought=thought, source=self.name)
        await self._model_context.add_message(said)
        return reply

    async def __should_retry(self, attempt: int, token: CancellationToken, emit: Emit) -> bool:
        question = UserMessage(content=_SHOULD_RETRY, source=self.name)
        reply, _ = await self.__ask(token, question, json_output=RetryDecision)
        try:
            decision = RetryDecision.model_validate_json(reply.content)
        except ValidationError:
            return True  # only a clear no gives up a try that the user allowed
        if decision.retry:
            reply.content = f"Trying again: {decision.reason}"
            await emit(self.__generated(reply, attempt, []))
        return decision.retry

    async def __ask(
        self, token: CancellationToken, *aside: LLMMessage, **options: Any
    ) -> tuple[TextMessage, str | None]:
        """The model's reply and its thought. What is said `aside` stays out of the context."""
        assert self._model_client is not None
        client, id = self._model_client, new_id()

        async def ask() -> CreateResult:
            prompt = [*self._system_messages, *await self._model_context.get_messages(), *aside]
            return await ask_model(
                client, prompt, source=self.name, message_id=id, cancellation_token=token, **options
            )

        result = await ask_within(self._model_context, [*self._system_messages, *aside], (), ask)
        if not isinstance(result.content, str):
            raise RuntimeError(f"The model of {self.name} called a tool, but it has none.")
        reply = TextMessage(id=id, content=result.content, source=self.name, models_usage=result.usage)
        return reply, result.thought

    def __generated(self, reply: TextMessage, attempt: int, blocks: list[CodeBlock]) -> CodeGenerationEvent:
        return CodeGenerationEvent(
            id=reply.id,
            content=reply.content,
            source=self.name,
            models_usage=reply.models_usage,
            retry_attempt=attempt,
            code_blocks=blocks,
        )
