"""The agent that answers with a model, and runs the tools that the model asks for."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import anyio
from pydantic import BaseModel, ValidationError

from greenroom.runtime import CancellationToken
from greenroom.state import (
    AssistantAgentState,
    Scope,
    Snapshot,
    Snapshotted,
    StateError,
    snapshot_of,
    thaw,
)
from greenroom.state._internal import load_snapshot, takes_snapshots

from ._call_log import CallNote, pass_up
from ._chat_agent import Emit, EmittingAgent, agent_scope, for_context
from ._handoff import Handoff
from ._inference import Prompter, ask_model
from ._protocols import Response
from ._structured_output import correction, read_output
from ._toolbox import Offer, Toolbox
from ._waits import gives_turn_up
from .context import (
    ChatCompletionContext,
    ChatCompletionContextState,
    UnboundedChatCompletionContext,
    ask_within,
)
from .memory import Memory
from .messages import (
    AnyMessage,
    BaseChatMessage,
    HandoffMessage,
    MemoryQueryEvent,
    MessageFactory,
    ModelClientStreamingChunkEvent,
    StructuredMessage,
    TextMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    ToolCallSummaryMessage,
)
from .messages._base import new_id
from .models import (
    AssistantMessage,
    ChatCompletionClient,
    CreateResult,
    FunctionCall,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
    UserMessage,
)
from .models._types import CUT_SHORT
from .tools import BaseTool, StaticStreamWorkbench, StaticWorkbench, Workbench
from .tools._function import as_tool
from .tools._runner import TaskRunnerTool

_DESCRIPTION = "An assistant that answers with a language model and can use tools."
_SYSTEM_MESSAGE = (
    "You are a capable assistant. Use your tools where they help. Once the task is done, say TERMINATE."
)
_NO_TOOLS = Toolbox(())


class AssistantAgent(Snapshotted, EmittingAgent, is_agent=True):
    """Asks the model, runs its tool calls, and repeats, up to `max_tool_iterations` times.

    If the last reply is still tool calls, the agent answers with their results or, with
    `reflect_on_tool_use`, with what the model makes of them.

    - The default `system_message` asks the model to say TERMINATE when it is done. None sends no message.
    - `tool_call_summary_format` words a reply made of results, from `{result}`, `{tool_name}`, `{arguments}`
      and `{is_error}`. `tool_call_summary_formatter` takes a function instead.
    - With a pydantic model as `output_content_type`, the reply is a `StructuredMessage`, and reflection is on
      by default. Invalid output is asked for again `output_retries` times, and then raises `ValidationError`.
      `output_content_type_format` says how the message reads as text, as in "{count} of {item}".
    - `model_client_stream` streams the text as `ModelClientStreamingChunkEvent`s, which no result or state
      keeps.
    - Each of `handoffs` is a tool, `transfer_to_NAME`, that ends the turn with a `HandoffMessage`.
    - A model that has no vision gets `<image>` in place of each image.
    """

    def __init__(
        self,
        name: str,
        model_client: ChatCompletionClient,
        *,
        tools: Sequence[BaseTool[Any, Any] | Callable[..., Any]] | None = None,
        workbench: Workbench | Sequence[Workbench] | None = None,
        handoffs: Sequence[Handoff | str] | None = None,
        model_context: ChatCompletionContext | None = None,
        description: str = _DESCRIPTION,
        system_message: str | None = _SYSTEM_MESSAGE,
        model_client_stream: bool = False,
        reflect_on_tool_use: bool | None = None,
        max_tool_iterations: int = 1,
        tool_call_summary_format: str = "{result}",
        tool_call_summary_formatter: Callable[[FunctionCall, FunctionExecutionResult], str] | None = None,
        output_content_type: type[BaseModel] | None = None,
        output_content_type_format: str | None = None,
        memory: Sequence[Memory] | None = None,
        metadata: dict[str, str] | None = None,
        output_retries: int = 0,
    ) -> None:
        super().__init__(name, description)
        if tools and workbench is not None:
            raise ValueError("Tools cannot be used with a workbench.")
        if (tools or handoffs) and not model_client.model_info["function_calling"]:
            raise ValueError("The model does not support function calling, which tools and handoffs need.")
        if max_tool_iterations < 1:
            raise ValueError(f"max_tool_iterations must be at least 1, not {max_tool_iterations}")
        if output_retries < 0:
            raise ValueError(f"output_retries must be at least 0, not {output_retries}")
        self.__output_retries = output_retries
        if not isinstance(memory, Sequence | None):
            raise TypeError(f"memory must be a list of Memory, not {type(memory).__name__}")
        self._model_client, self._model_client_stream = model_client, model_client_stream
        self._model_context = UnboundedChatCompletionContext() if model_context is None else model_context
        self._system_messages = [] if system_message is None else [SystemMessage(content=system_message)]
        self._tools = [as_tool(tool) for tool in tools or ()]
        exits = [Handoff(target=each) if isinstance(each, str) else each for each in handoffs or ()]
        self._handoffs = {handoff.name: handoff for handoff in exits}
        self.__workbenches = (workbench,) if isinstance(workbench, Workbench) else tuple(workbench or ())
        if self._tools:
            self.__workbenches += (StaticStreamWorkbench(self._tools),)
        self.__toolbox = _toolbox(self._tools, self.__workbenches, exits)
        self._reflect_on_tool_use = (
            bool(output_content_type) if reflect_on_tool_use is None else reflect_on_tool_use
        )
        self._max_tool_iterations = max_tool_iterations
        self.__summary_format, self.__summary_formatter = (
            tool_call_summary_format,
            tool_call_summary_formatter,
        )
        self.__output_type, self.__output_format = output_content_type, output_content_type_format
        self._memory, self._metadata = memory or (), metadata
        self.__unanswered: list[LLMMessage] | None = None
        self.__prompter: Prompter | None = None

    @property
    def model_context(self) -> ChatCompletionContext:
        return self._model_context

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        kinds: list[Any] = [StructuredMessage[self.__output_type] if self.__output_type else TextMessage]  # type: ignore[name-defined]
        if self.__toolbox:
            kinds.append(ToolCallSummaryMessage)
        if self._handoffs:
            kinds.append(HandoffMessage)
        # What an agent or team used as a tool says passes through this agent into the team's thread.
        inner = [
            k
            for t in self._tools
            if isinstance(t, TaskRunnerTool)
            for k in t._greenroom_runner.produced_message_types
        ]
        return kinds + [kind for kind in inner if not MessageFactory().is_registered(kind)]

    def get_tools(self) -> Sequence[BaseTool[Any, Any]]:
        """What was given as `tools`, with each function made a tool."""
        return tuple(self._tools)

    def get_workbenches(self) -> Sequence[Workbench]:
        """What was given as `workbench`, or else the one that holds the tools."""
        return self.__workbenches

    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        inner: list[AnyMessage] = []
        report = partial(_report, inner, emit)
        with agent_scope(self.name):
            await self.__hear(messages)
            for memory in self._memory:
                update = await memory.update_context(self._model_context)
                if update and update.memories.results:
                    await report(MemoryQueryEvent(content=update.memories.results, source=self.name))
            reply = await self.__work(token, report, inner)
        self.__unanswered = None
        return Response(chat_message=reply, inner_messages=inner)

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        self.__unanswered = self.__prompter = None
        await self._model_context.clear()
        await self.__toolbox.forget()

    async def snapshot(self) -> Snapshot:
        context = await snapshot_of(self._model_context)
        state: dict[str, Any] = {"type": "AssistantAgentState", "version": "1.0.0", "llm_context": context}
        if workbenches := await self.__toolbox.snapshot():
            state["workbenches"] = workbenches
        if self.__unanswered:
            state["unanswered"] = [message.dump() for message in self.__unanswered]
        return state

    @takes_snapshots
    async def load_state(self, state: Mapping[str, Any]) -> None:
        AssistantAgentState.read(state, "llm_context")
        before = await AssistantAgent.snapshot(self)
        try:
            await self.__load(state)
        except Exception:
            await self.__load(before)
            raise
        self.__prompter = None

    async def __load(self, state: Mapping[str, Any]) -> None:
        with StateError.at("llm_context"):
            await load_snapshot(self._model_context, state["llm_context"])
        with StateError.at("workbenches"):
            await self.__toolbox.load_state(thaw(state.get("workbenches", {})))
        with StateError.at("unanswered"):
            dumps = thaw(state.get("unanswered", []))
            self.__unanswered = ChatCompletionContextState(messages=dumps).messages or None

    async def __hear(self, messages: Sequence[BaseChatMessage]) -> None:
        heard = for_context(messages)
        # The same messages again, after a turn that failed, are a retry: the context has them already.
        if heard == self.__unanswered and heard[-1] in await self._model_context.get_messages():
            return
        for each in heard:
            await self._model_context.add_message(each)
        self.__unanswered = heard or self.__unanswered

    async def __work(
        self, token: CancellationToken, report: Emit, inner: list[AnyMessage]
    ) -> BaseChatMessage:
        for _ in range(self._max_tool_iterations):
            offer = await self.__toolbox.offer()
            result, message_id = await self._greenroom_ask(offer, token, report)
            if isinstance(result.content, str):
                return await self.__answer(result.content, result, message_id)
            calls = result.content
            await report(ToolCallRequestEvent(content=calls, source=self.name, models_usage=result.usage))
            notes = [CallNote(call.name, call.arguments, started=False, awaits_call=True) for call in calls]
            before = len(inner)
            results = await self.__call_tools(offer, calls, notes, result.thought, token, report)
            if not Scope.lacks("tool messages by call"):
                inner[before:] = [message for note in notes for message in note.said]
            await report(ToolCallExecutionEvent(content=results, source=self.name))
            if handoff := self.__handoff(calls, results, result.thought):
                return handoff
        if self._reflect_on_tool_use:
            # The tools go along: some servers refuse a history of calls without them.
            result, message_id = await self._greenroom_ask(offer, token, report, tool_choice="none")
            if not isinstance(result.content, str):
                raise RuntimeError("Asked to reflect on its tool results, the model called more tools.")
            return await self.__answer(result.content, result, message_id)
        text = "\n".join(map(self.__summarize, calls, results))
        return ToolCallSummaryMessage(content=text, source=self.name, tool_calls=calls, results=results)

    async def __call_tools(
        self,
        offer: Offer,
        calls: list[FunctionCall],
        notes: list[CallNote],
        thought: str | None,
        token: CancellationToken,
        report: Emit,
    ) -> list[FunctionExecutionResult]:
        """Run the calls, and put them in the context with what became of each, even if this is cut short."""
        effects = [note for note in notes if note.name not in self._handoffs]
        pass_up(effects)

        async def keep() -> list[FunctionExecutionResult]:
            results = list(map(_result, calls, notes))
            if self._model_context.append_only:  # a store seals these, but the caller may edit its events
                exchange = self.__exchange(list(map(copy, calls)), list(map(copy, results)), thought)
            else:
                exchange = self.__exchange(calls, results, thought)
            with anyio.CancelScope(shield=True):  # a call and its result stay together
                for message in exchange:
                    await self._model_context.add_message(message)
            for note in notes:
                note.is_kept = True
            return results

        try:
            pictures = await self.__toolbox.run(offer, calls, notes, token, report)
        except BaseException as error:
            if effects and gives_turn_up(error):
                await keep()
            raise
        results = await keep()
        if pictures and self._model_client.model_info["vision"]:
            await self._model_context.add_message(pictures)
        return results

    async def _greenroom_ask(
        self, offer: Offer, token: CancellationToken, report: Emit, **options: Any
    ) -> tuple[CreateResult, str]:
        """The model's reply, and the id that its chunks gave the message to come."""
        message_id = new_id()
        options["tools"] = tools = [schema for _, schema in offer.values()]
        corrections: tuple[LLMMessage, ...] = ()  # they stay out of the context
        ask = partial(self.__ask, message_id, corrections, token, report, options)
        result = await ask_within(self._model_context, self._system_messages, tools, ask)
        for _ in range(self.__output_retries):
            if not (self.__output_type and isinstance(result.content, str)):
                break
            try:
                read_output(self.__output_type, result.content)
                break
            except ValidationError as error:
                corrections += (
                    AssistantMessage(content=result.content, source=self.name),
                    UserMessage(content=correction(error), source="user"),
                )
            spent, message_id = result.usage, new_id()
            ask = partial(self.__ask, message_id, corrections, token, report, options)
            result = await ask_within(self._model_context, [*self._system_messages, *corrections], tools, ask)
            result = result.model_copy(update={"usage": spent + result.usage})
        if result.thought:
            await report(ThoughtEvent(content=result.thought, source=self.name))
        return result, message_id

    async def __ask(
        self,
        message_id: str,
        corrections: Sequence[LLMMessage],
        token: CancellationToken,
        report: Emit,
        options: Mapping[str, Any],
    ) -> CreateResult:
        prompt = [*self._system_messages, *await self._model_context.get_messages()]
        if self._model_context.append_only:
            self.__prompter = self.__prompter or Prompter()
            prompt = self.__prompter.ready(prompt, self._model_client)
        return await ask_model(
            self._model_client,
            [*prompt, *corrections] if corrections else prompt,
            stream_to=report if self._model_client_stream else None,
            source=self.name,
            message_id=message_id,
            json_output=self.__output_type,
            cancellation_token=token,
            **options,
        )

    async def __answer(self, text: str, result: CreateResult, message_id: str) -> BaseChatMessage:
        fields: dict[str, Any] = {"id": message_id, "source": self.name, "models_usage": result.usage}
        if result.finish_reason in CUT_SHORT:
            fields["metadata"] = {"finish_reason": result.finish_reason}
        if self.__output_type:
            content = read_output(self.__output_type, text)
            kind: Any = StructuredMessage[self.__output_type]  # type: ignore[name-defined]
            reply: BaseChatMessage = kind(content=content, format_string=self.__output_format, **fields)
        else:
            reply = TextMessage(content=text, **fields)
        await self._model_context.add_message(
            AssistantMessage(
                content=text, thought=result.thought, source=self.name, provider_data=result.provider_data
            )
        )
        return reply

    def __exchange(
        self, calls: list[FunctionCall], results: list[FunctionExecutionResult], thought: str | None
    ) -> list[LLMMessage]:
        return [
            AssistantMessage(content=calls, thought=thought, source=self.name),
            FunctionExecutionResultMessage(content=results),
        ]

    def __handoff(
        self, calls: list[FunctionCall], results: list[FunctionExecutionResult], thought: str | None
    ) -> HandoffMessage | None:
        """The first handoff among the calls. The other tool calls travel with it."""
        handoff = next((self._handoffs[call.name] for call in calls if call.name in self._handoffs), None)
        if handoff is None:
            return None
        context: list[LLMMessage] = []
        if others := [call for call in calls if call.name not in self._handoffs]:
            context = self.__exchange(others, [r for r in results if r.name not in self._handoffs], thought)
        elif thought:
            context = [AssistantMessage(content=thought, source=self.name)]
        return HandoffMessage(
            content=handoff.message, target=handoff.target, source=self.name, context=context
        )

    def __summarize(self, call: FunctionCall, result: FunctionExecutionResult) -> str:
        if self.__summary_formatter:
            return self.__summary_formatter(call, result)
        return self.__summary_format.format(
            tool_name=call.name, arguments=call.arguments, result=result.content, is_error=result.is_error
        )


def _report(inner: list[AnyMessage], emit: Emit, message: AnyMessage) -> Awaitable[None]:
    if not isinstance(message, ModelClientStreamingChunkEvent):
        inner.append(message)
    return emit(message)


def _result(call: FunctionCall, note: CallNote) -> FunctionExecutionResult:
    failed = note.failed or note.result is None
    return FunctionExecutionResult(content=note.fate(), name=call.name, call_id=call.id, is_error=failed)


def _toolbox(
    tools: Sequence[BaseTool[Any, Any]],
    given: Sequence[Workbench],
    handoffs: Sequence[Handoff],
) -> Toolbox:
    if handoffs:
        if clash := {tool.name for tool in tools} & {handoff.name for handoff in handoffs}:
            raise ValueError(f"Handoff names must be unique from tool names: {sorted(clash)}")
        return Toolbox((*given, StaticWorkbench([handoff.handoff_tool for handoff in handoffs])))
    return Toolbox(given) if given else _NO_TOOLS
