"""Scripted agents and model replies, for tests of agents and teams."""

import json

import anyio

from greenroom.agents import AssistantAgent, BaseChatAgent, Response
from greenroom.agents.messages import BaseChatMessage, TextMessage
from greenroom.agents.models import (
    CreateResult,
    FunctionCall,
    ModelInfo,
    ReplayChatCompletionClient,
    RequestUsage,
)
from greenroom.runtime import OperationCancelled

CAPABLE = ModelInfo(
    vision=True, function_calling=True, json_output=True, family="unknown", structured_output=True
)


def reply(content, thought=None):
    reason = "stop" if isinstance(content, str) else "function_calls"
    usage = RequestUsage(prompt_tokens=3, completion_tokens=2)
    return CreateResult(finish_reason=reason, content=content, usage=usage, cached=False, thought=thought)


def calls(*requests, thought=None):
    """A reply that calls each `(name, arguments)`. Arguments that are text go as they are."""
    made = [
        FunctionCall(f"call{n}", arguments if isinstance(arguments, str) else json.dumps(arguments), name)
        for n, (name, arguments) in enumerate(requests)
    ]
    return reply(made, thought)


class Model(ReplayChatCompletionClient):
    """Gives its replies in order, and raises those that are exceptions. `prompts` is what it was sent."""

    def __init__(self, *replies, **info):
        super().__init__([each for each in replies if not isinstance(each, Exception)], CAPABLE | info)
        self.prompts, self._script = [], iter(replies)

    async def create(self, messages, **options):
        self.prompts.append([message.content for message in messages])
        if isinstance(upcoming := next(self._script, None), Exception):
            raise upcoming
        return await super().create(messages, **options)


def assistant(name, *replies, **options):
    """An assistant with no system message, whose `Model` is its `model`."""
    model = Model(*replies)
    agent = AssistantAgent(name, model, system_message=None, **options)
    agent.model = model
    return agent


class Talker(BaseChatAgent):
    """Says its name and how many messages it has heard. It awaits `during()` halfway through a turn.

    Like many a custom agent, it shares one list with the states that it saves and loads.
    """

    produced_message_types = (TextMessage,)

    def __init__(self, name, during=None):
        super().__init__(name, f"The talker {name}.")
        self.heard, self.during, self.notices = [], during, []

    async def on_messages(self, messages, cancellation_token):
        self.heard += [message.to_text() for message in messages]
        if self.during:
            await self.during()
        return Response(chat_message=TextMessage(content=f"{self.name}{len(self.heard)}", source=self.name))

    async def on_reset(self, cancellation_token):
        self.heard.clear()

    async def on_pause(self, cancellation_token):
        self.notices.append("pause")

    async def on_resume(self, cancellation_token):
        self.notices.append("resume")

    async def close(self):
        self.notices.append("close")

    async def save_state(self):
        return {"heard": self.heard}

    async def load_state(self, state):
        self.heard = state["heard"]


class Gate:
    """Awaiting a call of it waits until it is opened."""

    def __init__(self):
        self.reached, self._open, self.unwound = anyio.Event(), anyio.Event(), False

    def open(self):
        self._open.set()

    async def __call__(self, *_):
        self.reached.set()
        try:
            await self._open.wait()
        finally:
            self.unwound = True


def failing(*turns):
    """A `during` that raises on these of its calls, counted from 1."""
    count = 0

    async def during():
        nonlocal count
        count += 1
        if count in turns:
            raise OSError("boom")

    return during


def token_error():
    """What a cancelled token raises on this backend."""
    cancelled = anyio.get_cancelled_exc_class()
    return cancelled if cancelled.__name__ == "CancelledError" else OperationCancelled


def said(result):
    return [message.to_text() for message in result.messages if isinstance(message, BaseChatMessage)]


def kinds(messages):
    return [type(message).__name__ for message in messages]


def part(state, name):
    return state["agent_states"][f"{name}/{state['team_id']}"]


def thread(state):
    return [message["content"] for message in part(state, "group_chat_manager")["message_thread"]]


def through_json(state):
    return json.loads(json.dumps(state))
