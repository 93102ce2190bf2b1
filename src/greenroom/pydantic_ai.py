"""Runs a Pydantic AI agent durably in an actor's handler, with its model and tool calls as steps."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from greenroom.runtime import needs_extra
from greenroom.state import (
    DivergenceError,
    History,
    Scope,
    Snapshot,
    Snapshotted,
    StateError,
    Step,
    Suspended,
    idempotency_key,
    sleep,
    step,
    wait_for,
)
from greenroom.state._internal import Record, describe, digest, record

with needs_extra("pydantic-ai"):
    from pydantic_ai import (
        AgentRun,
        FunctionToolset,
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelResponse,
        RunContext,
    )
    from pydantic_ai import durable_exec as engines
    from pydantic_ai.agent import AbstractAgent, WrapperAgent
    from pydantic_ai.capabilities import WrapRunHandler
    from pydantic_ai.external_events import ExternalEventError, ExternalEventWaiter
    from pydantic_ai.run import AgentRunResult

__all__ = ["AgentWithHistory", "GreenroomDurability"]

Deps = TypeVar("Deps")
Output = TypeVar("Output")

_FAILURES = "model_retry", "tool_failed", "validation_error"  # which a tool's unit gives as its result


class GreenroomDurability(engines.BaseDurabilityCapability[Deps]):
    """Put it last in an agent's `capabilities`. Where no step is recorded, the agent runs as it did."""

    engine_spec = engines.DurabilityEngineSpec(
        engine_name="greenroom",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=engines.JSON_CODEC,
        # So that a run which only reads its steps back connects to no server.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        control_flow_error_types=(Suspended,),
        nondeterminism_error_types=(DivergenceError,),
    )

    @property
    def in_durable_context(self) -> bool:
        return Scope.current() is not None

    def get_durable_operation_backend(self) -> engines.DurableOperationBackend[Any]:
        config = engines.RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        return _Backend(agent_name=self.name, default_model_id=self.default_model_id, config=config)

    async def wrap_run(self, ctx: RunContext[Deps], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await super().wrap_run(ctx, handler=handler)
        with engines.replay_scope():  # or each run of the handler would report the same tokens again
            return await super().wrap_run(ctx, handler=handler)

    async def durable_sleep(self, seconds: float) -> None:
        await sleep(seconds)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return _Signals()


class AgentWithHistory(Snapshotted, WrapperAgent[Deps, Output], is_agent=True):
    """Starts each run of `wrapped` from the messages of its earlier ones. An actor that holds it saves them.

    A run that fails adds nothing. One that is given a `message_history` replaces the history with its own,
    so `message_history=[]` starts afresh. Many of these may wrap one agent.
    """

    def __init__(self, wrapped: AbstractAgent[Deps, Output]) -> None:
        super().__init__(wrapped)
        self._messages: list[ModelMessage] = []
        self._dumps: list[Any] = []

    @property
    def messages(self) -> list[ModelMessage]:
        """The history. An edit of these messages is not saved, so pass changed ones as `message_history`."""
        return ModelMessagesTypeAdapter.validate_python(self._dumps)

    @asynccontextmanager
    async def iter(self, *args: Any, **options: Any) -> AsyncIterator[AgentRun[Deps, Any]]:
        earlier = None
        if options.get("message_history") is None and options.get("conversation") is None:
            options["message_history"] = (earlier := self._messages.copy()).copy()
        async with self.wrapped.iter(*args, **options) as run:
            yield run
        if run.result is not None:
            messages = run.result.all_messages()
            if earlier is not None and messages[: len(earlier)] == earlier:
                messages = messages[len(earlier) :]
            elif earlier is not None and self._messages != earlier:  # another run has ended meanwhile
                messages = run.result.new_messages()
            else:  # as when a capability has compacted them
                self._messages, self._dumps = [], []
            self._dumps += (dumps := ModelMessagesTypeAdapter.dump_python(messages, mode="json"))
            self._messages += ModelMessagesTypeAdapter.validate_python(dumps)  # as a load would give them

    async def snapshot(self) -> Snapshot:
        return {"messages": History(self._dumps)}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        with StateError.at():
            self._messages = ModelMessagesTypeAdapter.validate_python(state["messages"])
            self._dumps = list(state["messages"])


class _WholeParameters:
    def project(self, params: object) -> tuple[object, ...]:
        return (params,)


class _Backend(engines.JournalCallableOperationBackend[None]):
    def bind(
        self, operation: engines.DurableOperation[Any, Any, Any]
    ) -> engines.BoundDurableOperation[Any, Any, Any]:
        """The usual `cache_key` is opaque, and holds times and ids that differ on each run."""
        return super().bind(replace(operation, cache_identity=_WholeParameters()))

    async def execute(
        self,
        *,
        operation_id: engines.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        has_run = False

        async def run() -> object:
            nonlocal has_run
            has_run = True
            return await body()

        unit = _begin(operation_id, name, cache_key[0])
        dump = partial(_dump, isinstance(operation_id, engines.ToolsetCallToolId))
        try:
            return await record(unit, run, dump, lambda data: data["plain"])
        finally:
            engines.record_durable_unit(executed=has_run)


def _begin(operation: engines.DurableOperationId, name: str, params: Any) -> Step | None:
    """What changes nothing is a lookup, which a deploy may add or drop. The rest are effects."""
    match operation:
        case engines.ToolsetCallToolId():
            return _begin_tool(name, params)
        case engines.ModelRequestId() | engines.ModelCountTokensId() | engines.ModelCompactMessagesId():
            # Not by the whole request: instructions often hold the date, and a handler may wait for days.
            context = params.run_context
            return Step.begin("lookup", name, lambda: [digest(describe(context.prompt)), context.run_step])
        case engines.ToolsetGetToolsId() | engines.ToolsetGetInstructionsId():
            return Step.begin("lookup", name, list)
        case engines.ToolsetValidateToolArgumentsId():
            return Step.begin("lookup", name, lambda: [params.name, _as_asked(params)[0]])
    return Step.begin("step", name, list)


def _begin_tool(name: str, params: Any) -> Step | None:
    arguments, call_id = _as_asked(params)
    unit = Step.begin("step", name, lambda: [arguments], tag=call_id)
    toolset = getattr(getattr(params, "tool", None), "toolset", None)
    if unit and isinstance(toolset, FunctionToolset) and params.name in toolset.tools:
        unit.calls(toolset.tools[params.name].function)
    return unit


def _as_asked(params: Any) -> tuple[Any, str]:
    """A call's arguments and id in the model's reply, since validation may fill in a new id or time."""
    context: RunContext[Any] = params.ctx
    reply = next((each for each in reversed(context.messages) if isinstance(each, ModelResponse)), None)
    for call in reply.tool_calls if reply else ():
        if call.tool_call_id == context.tool_call_id:
            return describe(call.args_as_dict()), call.tool_call_id
    return describe(params.tool_args), ""


def _dump(is_tool: bool, payload: Any) -> Record:
    """`is_error` passes a failed call's key to the next equal one."""
    has_failed = is_tool and isinstance(payload, dict) and payload.get("kind") in _FAILURES
    return {"plain": payload, "is_error": True} if has_failed else {"plain": payload}


class _Signals(ExternalEventWaiter):
    """An event's token is the name of a signal."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[Any]], timeout: timedelta | None
    ) -> Any:
        async def hand_out() -> list[Any]:
            token = idempotency_key()
            with engines.durable_unit_scope():
                return [token, await ask(token)]

        token, answer = await step(f"ask for {name}", hand_out)
        try:
            return await wait_for(token, timeout=timeout) if answer is None else answer
        except TimeoutError as error:
            raise ExternalEventError(f"The event {name!r} did not come in time") from error
