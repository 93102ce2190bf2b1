"""Tools that write down what they do, for tests of the rules for effects."""

from contextlib import suppress

import anyio
import pytest

from greenroom.agents import BaseChatAgent, Response
from greenroom.agents.messages import TextMessage
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.state import idempotency_key
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat
from support.chat import calls, token_error

DOWN = ConnectionError("The model is down")


class Shop:
    """`tried` has the order of each try at a payment, and `keys` its key. An order in `stuck` hangs once."""

    def __init__(self, stuck=()):
        self.tried, self.keys, self.stuck = [], [], set(stuck)
        self.token = CancellationToken()

    async def pay(self, order: int) -> str:
        self.tried.append(order)
        self.keys.append(idempotency_key())
        if order in self.stuck:
            self.stuck.remove(order)
            self.token.cancel()
            await anyio.sleep_forever()
        return f"paid {order}"

    def tool(self, name="pay", **options):
        return FunctionTool(self.pay, "Pays.", name=name, **options)

    async def cancelled(self, runner, task="Go"):
        """Run until a stuck order is reached."""
        with pytest.raises(token_error()):
            await runner.run(task=task, cancellation_token=self.token)
        self.token = CancellationToken()


class Script(BaseChatAgent):
    """Says what `work()` gives. `heard` is all that it was given, and the state of `inner` is its own."""

    produced_message_types = (TextMessage,)

    def __init__(self, work, inner=None, name="script"):
        super().__init__(name, "Runs code.")
        self._work, self._inner, self.heard = work, inner, []

    async def on_messages(self, messages, cancellation_token):
        self.heard += [message.to_text() for message in messages]
        return Response(chat_message=TextMessage(content=str(await self._work()), source=self.name))

    async def on_reset(self, cancellation_token):
        """It keeps nothing."""

    async def save_state(self):
        return await self._inner.save_state() if self._inner else {}

    async def load_state(self, state):
        if self._inner:
            await self._inner.load_state(state)


def paying(*orders, tool="pay"):
    return calls(*[(tool, {"order": order}) for order in orders])


def solo(agent, **options):
    return RoundRobinGroupChat([agent], **{"max_turns": 1, **options})


async def leave_open(store, agent, answer=None):
    """Take a turn until it fails or waits, and give every ask this `answer`."""
    async with Conversation(solo(agent), store, "t") as chat:
        with suppress(AgentError):
            await chat.run(task="Go")
        assert chat.status in ("failed", "waiting")
        for ask in chat.waiting if answer is not None else ():
            await chat.answer(ask.id, answer)


async def resume(store, agent):
    """The last words of the turn, when it is carried on with this code."""
    async with Conversation(solo(agent), store, "t") as chat:
        result = await chat.resume()
        return result.messages[-1].to_text() if chat.status == "idle" else chat.status


def last_prompt(agent):
    return str(agent.model.prompts[-1])
