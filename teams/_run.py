"""One run of a team, as its manager sees it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

from greenroom.agents import Relay, TaskResult
from greenroom.agents.messages import AnyMessage, BaseChatMessage, ModelClientStreamingChunkEvent, StopMessage
from greenroom.runtime import CancellationToken
from greenroom.state import Scope, Step

from ._policy import Floor, SpeakerPolicy
from ._stop import Stop

Boundary = Literal["task", "turn", "stop"]


class Choice(NamedTuple):
    earlier: Sequence[str] | None
    settle: Callable[[Sequence[str]], Sequence[str]]
    """Takes whom the policy has chosen, and gives who is to speak."""


_FREE_CHOICE = Choice(None, list)
NO_SCOPE = nullcontext()


class Run:
    """Carries messages to the caller. Subclasses also write them to a journal, or check them against one."""

    resumes = False
    """Whether a turn that fails is taken again from its record. If not, its agents keep their calls."""

    def __init__(
        self,
        task: list[BaseChatMessage],
        token: CancellationToken | None,
        *,
        streaming: bool,
        echo_task: bool,
    ) -> None:
        self.task = task
        self.relay: Relay[AnyMessage | TaskResult] = Relay(token)
        self.token = self.relay.token
        self.external_stop = CancellationToken()
        """Cancelled by an `ExternalTermination`."""
        self.streaming, self._echo_task = streaming, echo_task
        self.on_message: Callable[[AnyMessage], None] | None = self.relay.put if streaming else None
        """Given each message that is passed on. A host listens here, with no task between them."""
        self._shown: list[AnyMessage] = []

    async def play(self, turns: Callable[[], Awaitable[str | None]]) -> TaskResult:
        # Where nothing is recorded, one scope marks all of the run's code as part of a turn.
        with NO_SCOPE if Scope.current() else Scope.child():
            return self.result(await turns())

    def result(self, stop_reason: str | None) -> TaskResult:
        return TaskResult.model_construct(messages=self._shown, stop_reason=stop_reason)

    async def proceed(self) -> bool:
        """Wait for the reader before a turn. False leaves the run where it stands, unfinished."""
        if self.streaming:
            await self.relay.drained()
        return True

    def scope(self) -> AbstractContextManager[None]:
        """Where the steps up to the next boundary go. A team within a conversation's turn has steps too."""
        return Scope.child(of="turn") if Scope.current() else NO_SCOPE

    def chosen(self) -> Choice:
        """The choice of this turn's speakers, which stands once it is recorded."""
        step = Step.begin("choice", "speakers", list)
        if step is None:
            return _FREE_CHOICE
        step.pass_by()
        earlier = (
            step.entry
            and step.entry.outcome
            and step.recorder.policy.follows_choices
            and step.entry.outcome["value"]
        )
        return Choice(earlier or None, lambda speakers: step.recorder.choose(step, list(speakers)))

    def select(self, policy: SpeakerPolicy[Any], floor: Floor) -> Awaitable[Sequence[str] | StopMessage]:
        return policy.select(floor)

    def stand_in(self, name: str) -> list[Any] | None:
        """The messages that take the place of a participant's turn, or None if it is to speak."""
        return None

    @property
    def gives_up_waiting(self) -> bool:
        """Whether a turn that has to wait for a person is given up instead.

        An ask that is on record belongs to the turn around this team, so that team's turn waits for it.
        """
        return self.external_stop.is_cancelled() and not Scope.has_inner_ask()

    def verdict(self, boundary: Boundary, stop: Stop | None) -> Stop | None:
        """The last word on whether the run ends at this boundary."""
        return stop

    async def show(self, message: AnyMessage) -> None:
        """Pass on a message from within a turn."""
        self.deliver(message)

    async def commit(self, boundary: Boundary, messages: Sequence[AnyMessage], stop: Stop | None) -> None:
        """The team has reached a boundary. Pass on the messages that led to it."""
        if stop and stop.kind in ("timeout", "external") and (scope := Scope.current()) and scope.recorder:
            await scope.recorder.policy.flush()  # or a crash could undo a stop that has been reported
        if boundary != "task" or self._echo_task:
            for message in messages:
                self.deliver(message)

    async def until_stored(self) -> None:
        """Wait until no crash can undo the turns so far."""

    def deliver(self, message: AnyMessage) -> None:
        if not isinstance(message, ModelClientStreamingChunkEvent):
            self._shown.append(message)
        if self.on_message:
            self.on_message(message)
