"""A team whose next speaker is chosen by a function or a model."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, Unpack

from pydantic import BaseModel, ValidationError, create_model

from greenroom.agents import ask_model
from greenroom.agents.context import ChatCompletionContext, UnboundedChatCompletionContext
from greenroom.agents.messages import AnyMessage, BaseChatMessage, HandoffMessage, SelectorEvent
from greenroom.agents.models import (
    AssistantMessage,
    ChatCompletionClient,
    LLMMessage,
    ModelFamily,
    ModelRequestError,
    SystemMessage,
    UserMessage,
)
from greenroom.state import SelectorManagerState, StateError, thaw

from .._actors import Participant
from .._errors import SpeakerError
from .._policy import Floor, SpeakerPolicy
from .._team import BaseGroupChat, TeamOptions

Thread = Sequence[AnyMessage]
SelectorFunc = Callable[[Thread], str | Awaitable[str | None] | None]
CandidateFunc = Callable[[Thread], Sequence[str] | Awaitable[Sequence[str]]]

_PROMPT = """Classify the conversation by who should speak next. The team:
{roles}

Answer with one name from {participants}, and nothing else."""


class _Selector(SpeakerPolicy[SelectorManagerState]):
    manager_name = "SelectorGroupChatManager"
    _is_endless = True

    def __init__(
        self,
        names: Sequence[str],
        judge: "_Judge",
        allow_repeats: bool,
        selector_func: SelectorFunc | None,
        candidate_func: CandidateFunc | None,
    ) -> None:
        super().__init__(SelectorManagerState())
        self._names, self._judge, self._allow_repeats = names, judge, allow_repeats
        self._selector_func, self._candidate_func = selector_func, candidate_func

    async def select(self, floor: Floor) -> Sequence[str]:
        if self.state.pending_speaker is None:
            self.state.pending_speaker = floor.chosen[0] if floor.chosen else await self._choose(floor)
        return [self.state.pending_speaker]

    async def could_choose(self, speakers: Sequence[str], thread: Thread) -> bool:
        if self._selector_func and (chosen := await _call(self._selector_func, thread)) is not None:
            return bool(speakers[0] == chosen)
        return self._candidate_func is None or speakers[0] in await _call(self._candidate_func, thread)

    def observe(self, speaker: str | None, messages: Thread) -> None:
        self.state.pending_speaker = None
        self.state.previous_speaker = speaker or self.state.previous_speaker

    def validate(self) -> None:
        for field in ("previous_speaker", "pending_speaker"):
            if getattr(self.state, field) not in (None, *self._names):
                raise StateError(f"must be one of {self._names}", field)

    async def _choose(self, floor: Floor) -> str:
        if self._selector_func and (chosen := await _call(self._selector_func, floor.thread)) is not None:
            return str(chosen)
        previous = self.state.previous_speaker
        candidates = [name for name in self._names if self._allow_repeats or name != previous]
        if self._candidate_func:
            candidates = list(await _call(self._candidate_func, floor.thread))
            if not candidates or not set(candidates) <= set(self._names):
                raise SpeakerError(f"candidate_func must return some of {self._names}, not {candidates}")
        if len(candidates) == 1:
            return candidates[0]
        fallback = previous if previous in candidates and self._allow_repeats else None
        return (
            await self._judge.pick(candidates, floor)
            or fallback
            or min(candidates, key=lambda n: n == previous)
        )


class _Judge:
    """Asks a model to pick a speaker."""

    def __init__(
        self,
        participants: Sequence[Participant],
        client: ChatCompletionClient,
        context: ChatCompletionContext,
        prompt: str,
        attempts: int,
        streaming: bool,
        shown: bool,
    ) -> None:
        self._roles = "\n".join(" ".join(f"{each.name}: {each.description}".split()) for each in participants)
        self._client, self._context, self._prompt = client, context, prompt
        self._attempts, self._streaming, self._shown = attempts, streaming, shown
        # The context follows the thread, so it needs no saving. A load or a reset makes a new thread.
        self._thread: Thread | None = None
        self._seen = 0
        self._transcript = _Transcript()
        self._initial: Mapping[str, Any] | None = None  # the context's state as it was given

    async def pick(self, candidates: Sequence[str], floor: Floor) -> str | None:
        messages = await self._question(candidates, floor.thread)
        choice = _choice_model(tuple(candidates))
        for _ in range(self._attempts):
            reply = await self._ask(messages, choice, floor)
            with suppress(ValidationError):
                return str(dict(choice.model_validate_json(reply))["speaker"])
            named = [name for name in candidates if _mentions(reply, name)]
            if len(named) == 1:
                return named[0]
            retry = UserMessage(
                content=f"Answer with exactly one name from {list(candidates)}.", source="user"
            )
            messages = [*messages, AssistantMessage(content=reply, source="selector"), retry]
        return None

    async def _ask(self, messages: list[LLMMessage], choice: type[BaseModel], floor: Floor) -> str:
        name = _Selector.manager_name
        options: dict[str, Any] = {"source": name, "cancellation_token": floor.token}
        show = floor.show if self._shown else _discard
        options["stream_to"] = show if self._streaming else None
        result = None
        if self._client.model_info.get("structured_output"):
            with suppress(ModelRequestError):  # not every server that is assumed to take a schema does
                result = await ask_model(self._client, messages, json_output=choice, **options)
        reply = str((result or await ask_model(self._client, messages, **options)).content)
        if self._streaming:
            await show(SelectorEvent(content=reply, source=name))
        return reply

    async def _question(self, candidates: Sequence[str], thread: Thread) -> list[LLMMessage]:
        if not self._context.append_only:
            self._transcript = _Transcript()
        history = self._transcript.of(await self._history(thread))
        prompt = self._prompt.format(roles=self._roles, participants=list(candidates), history=history)
        if self._prompt == _PROMPT:
            # Small models choose far better when the talk is apart from the roster.
            return [SystemMessage(content=prompt), UserMessage(content=history or "(silence)", source="user")]
        if ModelFamily.is_openai(self._client.model_info["family"]):
            return [SystemMessage(content=prompt)]
        return [UserMessage(content=prompt, source="user")]

    async def _history(self, thread: Thread) -> list[LLMMessage]:
        if self._initial is None:
            self._initial = thaw(await self._context.save_state())
        elif self._thread is not thread:
            await self._context.clear()
            await self._context.load_state(thaw(self._initial))
            self._seen = 0
        self._thread = None  # if this is cut off, start again
        for message in thread[self._seen :]:
            if isinstance(message, BaseChatMessage):
                passed = message.context if isinstance(message, HandoffMessage) else []
                for each in (*passed, message.to_model_message()):
                    await self._context.add_message(each)
        self._thread, self._seen = thread, len(thread)
        if type(self._context) is UnboundedChatCompletionContext:
            return self._context._messages  # it shows them all, and a copy would grow with the talk
        return list(await self._context.get_messages())


class _Transcript:
    """One list of messages after another as text. Nobody edits them, so it reads only those that are new."""

    def __init__(self) -> None:
        self._messages: list[LLMMessage] = []
        self._count, self._text = 0, ""

    def of(self, messages: list[LLMMessage]) -> str:
        # Lists of the same objects compare without reading them.
        if messages is not self._messages and messages[: self._count] != self._messages[: self._count]:
            self._count, self._text = 0, ""
        new = [
            f"{message.source}: {_text(message)}".rstrip() + "\n\n"
            for message in messages[self._count :]
            if isinstance(message, UserMessage | AssistantMessage)
        ]
        text, self._text = self._text, ""
        text += "\n".join(["", *new] if text else new)  # with no other reference to it, this need not copy
        self._messages, self._count, self._text = messages, len(messages), text
        return text


class SelectorGroupChat(BaseGroupChat):
    """`selector_func` picks the next speaker or, where it returns None, a model picks among the candidates.

    The candidates are `candidate_func`'s, or else everyone but the last speaker. `selector_prompt` may
    use `{roles}`, `{participants}` and `{history}`.

    With one candidate, the model is not asked. `allow_repeated_speaker` makes the last speaker a candidate
    too. After `max_selector_attempts` unusable answers, the last speaker goes again if that is allowed, or
    else the first other candidate. `model_context` limits the history in the prompt. It is not saved: a load
    fills it again from the thread.
    """

    def __init__(
        self,
        participants: Sequence[Participant],
        model_client: ChatCompletionClient,
        *,
        selector_prompt: str = _PROMPT,
        allow_repeated_speaker: bool = False,
        max_selector_attempts: int = 3,
        selector_func: SelectorFunc | None = None,
        candidate_func: CandidateFunc | None = None,
        model_client_streaming: bool = False,
        model_context: ChatCompletionContext | None = None,
        **options: Unpack[TeamOptions],
    ) -> None:
        if len(participants) < 2:
            raise ValueError("At least two participants are required for SelectorGroupChat.")
        context = UnboundedChatCompletionContext() if model_context is None else model_context
        judge = _Judge(
            participants,
            model_client,
            context,
            selector_prompt,
            max_selector_attempts,
            model_client_streaming,
            shown=options.get("emit_team_events", False),
        )
        self.__context = context  # where a check for shared parts finds it
        names = [each.name for each in participants]
        policy = _Selector(names, judge, allow_repeated_speaker, selector_func, candidate_func)
        super().__init__(participants, policy, **options)


async def _discard(event: AnyMessage) -> None:
    pass


async def _call(function: Callable[[Thread], Any], thread: Thread) -> Any:
    result = function(list(thread))
    return await result if inspect.isawaitable(result) else result


@lru_cache(maxsize=128)
def _choice_model(candidates: tuple[str, ...]) -> type[BaseModel]:
    one_of: Any = Literal[candidates]
    return create_model("NextSpeaker", speaker=one_of)


def _mentions(reply: str, name: str) -> bool:
    """Models write `web_surfer` as `web surfer` too, or escape it for Markdown."""
    pattern = r"(?:_| |\\_)".join(map(re.escape, name.split("_")))
    return re.search(rf"(?<!\w){pattern}(?!\w)", reply) is not None


def _text(message: UserMessage | AssistantMessage) -> str:
    if isinstance(message, AssistantMessage) or isinstance(message.content, str):
        return str(message.content)
    return "\n".join(part if isinstance(part, str) else "<image>" for part in message.content)
