"""Agents and teams, on greenroom or AutoGen."""

import subprocess
import sys
from itertools import repeat
from pathlib import Path

from library import IMPORTS, OpenAIClient, ReplayClient, Response, agents, context, messages, models, teams
from meters import Cpu, expect, random_texts, resident_bytes

NAMES = ["ann", "bob", "cat"]
TEXT_ONLY = dict.fromkeys(["vision", "function_calling", "json_output", "structured_output"], False) | {
    "family": "unknown"
}


class Idler(agents.BaseChatAgent):
    produced_message_types = (messages.TextMessage,)

    async def on_messages(self, new_messages, cancellation_token):
        return Response(chat_message=messages.TextMessage(content="ok", source=self.name))

    async def on_reset(self, cancellation_token):
        pass


class Script(ReplayClient):
    """A model that does nothing but hand out `texts`: it neither counts nor keeps its prompts."""

    def __init__(self, texts):
        super().__init__([], TEXT_ONLY.copy())
        self._texts = iter(texts)

    async def create(self, prompt, **_):
        usage = models.RequestUsage(prompt_tokens=1, completion_tokens=1)
        return models.CreateResult(finish_reason="stop", content=next(self._texts), usage=usage, cached=False)


def idlers(turns):
    return teams.RoundRobinGroupChat([Idler(name, "Says ok") for name in NAMES], max_turns=turns)


def assistants(model, turns, window=None):
    members = [
        agents.AssistantAgent(
            name, model, model_context=context.BufferedChatCompletionContext(window) if window else None
        )
        for name in NAMES
    ]
    return teams.RoundRobinGroupChat(members, max_turns=turns)


def expect_turns(result, texts):
    said = [(message.source, message.content) for message in result.messages[1:]]
    expect(said, [(NAMES[turn % 3], text) for turn, text in enumerate(texts)])


async def time_turns(squads, texts):
    with Cpu() as cpu:
        results = [await team.run(task="go") for team in squads]
    for result in results:
        expect_turns(result, texts)
    return {"cpu": cpu.microseconds_each(len(squads) * len(texts))}


async def idle_turns(turns, runs=1):
    return await time_turns([idlers(turns) for _ in range(runs)], ["ok"] * turns)


async def assistant_turns(turns, runs=1):
    texts = random_texts(turns)
    return await time_turns([assistants(Script(texts), turns, window=10) for _ in range(runs)], texts)


async def live_assistants(count):
    async def played():
        team = assistants(model, 6)
        expect_turns(await team.run(task="go"), ["ok"] * 6)
        return team

    model = Script(repeat("ok"))
    alive = [await played()]
    before = resident_bytes()
    alive += [await played() for _ in range(count)]
    return {"megabytes": (resident_bytes() - before) / 1e6}


async def long_history(turns):
    history = [
        (models.AssistantMessage if number % 2 else models.UserMessage)(content=text, source="ann")
        for number, text in enumerate(random_texts(1000))
    ]
    command = [sys.executable, Path(__file__).with_name("model_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            model = OpenAIClient(model="counter", base_url=url, api_key="none", model_info=TEXT_ONLY)
            memory = context.UnboundedChatCompletionContext(history)
            agent = agents.AssistantAgent("ann", model, model_context=memory, system_message=None)
            await agent.run(task="Connect")
            with Cpu() as cpu:
                results = [await agent.run(task="Count") for _ in range(turns)]
            await model.close()
        finally:
            server.kill()
    expect([int(result.messages[-1].content) for result in results], [*range(1003, 1003 + 2 * turns, 2)])
    return {"cpu": cpu.seconds / turns * 1e3}


async def imports():
    program = (
        f"import sys, time; start = time.process_time(); from {'; from '.join(IMPORTS)};"
        "print(time.process_time() - start, 'openai' in sys.modules)"
    )
    seconds, has_openai = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    expect(has_openai, "False")
    return {"cpu": float(seconds) * 1e3}
