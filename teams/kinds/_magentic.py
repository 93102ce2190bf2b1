"""A team led by a model that plans, gives instructions, and plans again when the work stalls."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

from greenroom.agents import ChatAgent, Team, ask_model
from greenroom.agents.messages import (
    AnyMessage,
    BaseChatMessage,
    StopMessage,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from greenroom.agents.models import (
    AssistantMessage,
    ChatCompletionClient,
    LLMMessage,
    ModelRequestError,
    UserMessage,
)
from greenroom.state import MagenticOneOrchestratorState, StateError

from .._errors import SpeakerError
from .._policy import Floor, SpeakerPolicy
from .._team import BaseGroupChat, TeamOptions
from . import _magentic_prompts as prompts

_NAME = "MagenticOneOrchestrator"
_LEDGER_ATTEMPTS = 10


class _Orchestrator(SpeakerPolicy[MagenticOneOrchestratorState]):
    manager_name = _NAME
    task_can_terminate = False

    def __init__(
        self,
        participants: Sequence[ChatAgent],
        client: ChatCompletionClient,
        max_rounds: int | None,
        max_stalls: int,
        final_answer_prompt: str,
    ) -> None:
        super().__init__(MagenticOneOrchestratorState())
        self._names = [each.name for each in participants]
        self._team = "\n".join(" ".join(f"{each.name}: {each.description}".split()) for each in participants)
        self._client, self._final_answer_prompt = client, final_answer_prompt
        self._max_rounds, self._max_stalls = max_rounds, max_stalls

    def admit(self, task: Sequence[BaseChatMessage], thread: Sequence[AnyMessage]) -> None:
        if not task and not thread:
            raise ValueError("A MagenticOneGroupChat needs a task to plan for.")
        if self._max_rounds is not None and self._max_rounds <= 0:
            raise ValueError("The maximum number of turns must be greater than 0.")

    async def select(self, floor: Floor) -> Sequence[str] | StopMessage:
        state = self.state
        if state.needs_plan:
            await self._plan(floor, [], prompts.FACTS, prompts.PLAN)
        while state.pending_speaker is None:
            if self._max_rounds is not None and state.n_rounds > self._max_rounds:
                return await self._finish(floor, "Max rounds reached.")
            state.n_rounds += 1
            ledger = await self._judge(floor)
            if ledger.is_request_satisfied.answer:
                return await self._finish(floor, ledger.is_request_satisfied.reason)
            is_stuck = ledger.is_in_loop.answer or not ledger.is_progress_being_made.answer
            state.n_stalls = max(0, state.n_stalls + (1 if is_stuck else -1))
            if state.n_stalls >= self._max_stalls:
                await self._plan(floor, _history(floor), prompts.NEW_FACTS, prompts.NEW_PLAN)
                state.replanned_in = state.n_rounds
            else:
                floor.say(TextMessage(content=ledger.instruction_or_question.answer or "", source=_NAME))
                state.pending_speaker = ledger.next_speaker.answer
        return [state.pending_speaker]

    def observe(self, speaker: str | None, messages: Sequence[AnyMessage]) -> None:
        self.state.pending_speaker = None
        if speaker is None:
            task = " ".join(each.to_model_text() for each in messages if isinstance(each, BaseChatMessage))
            self.state = MagenticOneOrchestratorState(task=task, needs_plan=True)

    def validate(self) -> None:
        if self.state.pending_speaker not in (None, *self._names):
            raise StateError(f"must be one of {self._names}", "pending_speaker")

    async def _plan(self, floor: Floor, history: list[LLMMessage], facts: str, plan: str) -> None:
        """Write the facts and a plan, and start everyone afresh from those."""
        asked = [*history, self._prompt(facts)]
        self.state.facts = await self._ask(floor, asked)
        answer = AssistantMessage(content=self.state.facts, source=_NAME)
        self.state.plan = await self._ask(floor, [*asked, answer, self._prompt(plan)])
        self.state.needs_plan = False
        floor.restart()
        floor.say(TextMessage(content=self._fill(prompts.BRIEF), source=_NAME))

    async def _judge(self, floor: Floor) -> prompts.Ledger:
        asked = question = [*_history(floor), self._prompt(prompts.PROGRESS)]
        for _ in range(_LEDGER_ATTEMPTS):
            reply = await self._ask_for_json(floor, asked)
            try:
                return prompts.read_ledger(reply, self._names)
            except (ValueError, RecursionError) as error:
                problem = str(error)
            retry = UserMessage(content=f"That is not the JSON asked for: {problem}", source=_NAME)
            asked = [*question, AssistantMessage(content=reply, source=_NAME), retry]
        raise SpeakerError(f"Failed to parse the ledger in {_LEDGER_ATTEMPTS} attempts: {problem}")

    async def _finish(self, floor: Floor, reason: str) -> StopMessage:
        prompt = self._final_answer_prompt.replace("{task}", self.state.task)  # it may show JSON
        answer = await self._ask(floor, [*_history(floor), UserMessage(content=prompt, source=_NAME)])
        floor.say(TextMessage(content=answer, source=_NAME))
        self.state.n_rounds = self.state.n_stalls = 0
        return StopMessage(content=reason, source=_NAME)

    async def _ask_for_json(self, floor: Floor, messages: list[LLMMessage]) -> str:
        info = self._client.model_info
        form = prompts.ledger_schema(tuple(self._names)) if info.get("structured_output") else None
        if form or info["json_output"]:
            with suppress(ModelRequestError):  # not every server that is assumed to take a format does
                return await self._ask(floor, messages, json_output=form or True)
        return await self._ask(floor, messages)

    async def _ask(self, floor: Floor, messages: list[LLMMessage], **options: Any) -> str:
        result = await ask_model(
            self._client, messages, source=_NAME, cancellation_token=floor.token, **options
        )
        return str(result.content)

    def _prompt(self, template: str) -> UserMessage:
        return UserMessage(content=self._fill(template), source=_NAME)

    def _fill(self, template: str) -> str:
        known = self.state.model_dump(include={"task", "facts", "plan"})
        return template.format(team=self._team, names=self._names, **known)


class MagenticOneGroupChat(BaseGroupChat):
    """An orchestrator plans each task, then instructs one participant a round until the task is done.

    After `max_stalls` rounds with no progress it plans again. `final_answer_prompt` may use `{task}`.

    A round with no progress adds a stall, and any other takes one off. `max_turns` is 20 by default, and
    counts from 0 for each task. A termination condition sees only the participants' turns. An unusable ledger
    is asked for up to 10 times, and then `SpeakerError` is raised. A team cannot be a participant.
    """

    def __init__(
        self,
        participants: Sequence[ChatAgent],
        model_client: ChatCompletionClient,
        *,
        max_stalls: int = 3,
        final_answer_prompt: str = prompts.FINAL_ANSWER,
        **options: Unpack[TeamOptions],
    ) -> None:
        if any(isinstance(each, Team) for each in participants):
            raise TypeError("Each participant of a MagenticOneGroupChat must be a ChatAgent, not a team.")
        max_rounds = options.pop("max_turns", 20)  # the orchestrator counts, so that it has the last word
        policy = _Orchestrator(participants, model_client, max_rounds, max_stalls, final_answer_prompt)
        super().__init__(participants, policy, **options)


def _history(floor: Floor) -> list[LLMMessage]:
    """The talk as the orchestrator's model sees it. Some servers want the user to open it."""
    said: list[BaseChatMessage] = []
    called_at: dict[str, int] = {}
    for message in floor.thread:
        if isinstance(message, BaseChatMessage):
            said.append(message)
        elif isinstance(message, ToolCallRequestEvent):
            called_at[message.source] = len(said)
        elif isinstance(message, ToolCallExecutionEvent):  # drop the talk of agents that were used as tools
            del said[called_at.pop(message.source, len(said)) :]
    return [
        AssistantMessage(content=message.to_model_text(), source=_NAME)
        if index and message.source == _NAME
        else message.to_model_message()
        for index, message in enumerate(said)
    ]
