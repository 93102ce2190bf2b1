"""A long talk on a small window. Run as a program, it carries the talk on: `long_talk URL STORE`."""

import json
import re
import sys

import anyio

from greenroom.agents import AssistantAgent
from greenroom.agents.context import SummarizingChatCompletionContext, TokenLimitedChatCompletionContext
from greenroom.agents.models import OpenAIChatCompletionClient
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat

from .model_server import Raw, error

WINDOW, TURNS = 4000, 500
TASK = "Audit the ledger of the Oslo branch."


def tokens_in(body):
    """Unlike the client's estimate: three letters to a token, and one for any other mark."""
    text = json.dumps([body["messages"], body.get("tools")], ensure_ascii=False)
    return len(re.findall(r"[A-Za-z]{1,3}|[^A-Za-z \"]", text))


def counting(answer, window=WINDOW):
    """A reply for `ModelServer` that reports the prompt's tokens, and refuses more than `window`."""

    def reply(body):
        if (count := tokens_in(body)) > window:
            return error(400, f"{count} tokens exceed the context length")
        message = answer(body)
        message = {"content": message} if isinstance(message, str) else message
        choice = {"message": message, "finish_reason": "stop"}
        return Raw({"choices": [choice], "usage": {"prompt_tokens": count, "completion_tokens": 9}})

    return reply


def is_summary(body):
    return "notes of a long conversation" in body["messages"][0]["content"]


def ledger(rows: int) -> str:
    """Gives the ledger."""
    return "\n".join(f"{n},{n * 7919 % 10007}.{n % 100:02},NOK" for n in range(rows))


def make_team(url):
    model = OpenAIChatCompletionClient("m", base_url=url, api_key="", context_window=WINDOW, max_retries=0)
    agents = [
        AssistantAgent(name, model, tools=[ledger], model_context=context(model), max_tool_iterations=2)
        for name, context in [
            ("ann", SummarizingChatCompletionContext),
            ("bob", TokenLimitedChatCompletionContext),
        ]
    ]
    return RoundRobinGroupChat(agents, max_turns=TURNS)


async def main(url, location, task=None):
    async with open_store(location) as store, Conversation(make_team(url), store, "audit") as talk:
        await talk.run(task=task)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
