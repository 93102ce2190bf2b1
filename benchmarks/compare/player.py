"""An AutoGen program: plays the scenarios of the seeds in its arguments, and prints a trace of each.

greenroom runs what `greenroom migrate` makes of this file.
"""

import asyncio
import json
import logging
import sys
import warnings
from functools import reduce
from operator import and_, or_
from typing import Annotated

import httpx2
from autogen_agentchat import agents, conditions, teams
from autogen_agentchat.base import Response, TaskResult
from autogen_agentchat.messages import (
    HandoffMessage,
    MultiModalMessage,
    StopMessage,
    StructuredMessage,
    TextMessage,
)
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import CancellationToken, Image, model_context
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel
from scenarios import scenario
from server import Server

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNgYGAAAAAEAAH2FzhVAAAAAElFTkSuQmCC"
SECONDS_A_STEP = 30


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def lookup(key: Annotated[str, "What to find"], limit: int = 2) -> dict[str, list[str]]:
    """Look a key up."""
    return {"found": [key] * limit}


def fail() -> str:
    """Always fails."""
    raise LookupError("out of stock")


TOOLS = {"add": add, "lookup": lookup, "fail": fail}


class Review(BaseModel):
    verdict: str


class Counter(agents.BaseChatAgent):
    """A user's own agent, with its own state. It says whom it has heard, and now and then asks to stop."""

    produced_message_types = (TextMessage, StopMessage)
    heard = ()

    async def on_messages(self, messages, cancellation_token):
        self.heard = [*self.heard, *(message.source for message in messages)]
        kind = StopMessage if len(self.heard) % 3 == 0 else TextMessage
        return Response(chat_message=kind(content=" ".join(["Heard", *self.heard]), source=self.name))

    async def on_reset(self, cancellation_token):
        self.heard = ()

    async def save_state(self):
        return {"heard": list(self.heard)}

    async def load_state(self, state):
        self.heard = state["heard"]


class InOrder(agents.BaseChatAgent):
    """Makes a graph's parallel speakers finish in the order in which they start, so that runs repeat."""

    def __init__(self, agent, lock):
        super().__init__(agent.name, agent.description)
        self.agent, self.lock = agent, lock

    @property
    def produced_message_types(self):
        return self.agent.produced_message_types

    async def on_messages_stream(self, messages, cancellation_token):
        async with self.lock:
            async for item in self.agent.on_messages_stream(messages, cancellation_token):
                yield item

    async def on_messages(self, messages, cancellation_token):
        return await self.agent.on_messages(messages, cancellation_token)

    async def on_reset(self, cancellation_token):
        await self.agent.on_reset(cancellation_token)

    async def save_state(self):
        return await self.agent.save_state()

    async def load_state(self, state):
        await self.agent.load_state(state)


class Builder:
    def __init__(self, server, http):
        self.server, self.http = server, http

    def client(self, name):
        settings = {"api_key": "none", "max_retries": 0, "http_client": self.http}
        return OpenAIChatCompletionClient(
            model="gpt-4o-2024-08-06", base_url=self.server.url(name), **settings
        )

    def build(self, spec):
        name, about = spec["name"], f"About {spec['name']}."
        match spec["kind"]:
            case "AssistantAgent":
                return self.assistant(spec, about)
            case "Counter":
                return Counter(name, about)
            case "UserProxyAgent":
                return agents.UserProxyAgent(name, description=about, input_func=lambda prompt: "YES, go on")
            case "SocietyOfMindAgent":
                prompts = {"description": about, "instruction": "They said:", "response_prompt": "Sum up."}
                return agents.SocietyOfMindAgent(name, self.build(spec["team"]), self.client(name), **prompts)
            case "MessageFilterAgent":
                keep = [agents.PerSourceFilter(source="user"), agents.PerSourceFilter(**spec["keep"])]
                config = agents.MessageFilterConfig(per_source=keep)
                return agents.MessageFilterAgent(name, self.build(spec["agent"]), config)
        return self.team(spec, about)

    def assistant(self, spec, about):
        options = dict(spec["options"], handoffs=spec.get("handoffs"), model_context=context(spec))
        tools = [TOOLS[name] for name in spec["tools"]]
        if "structured" in spec:  # the SDK then takes only strict tools
            options["output_content_type"] = Review
            tools = [FunctionTool(tool, tool.__doc__, strict=True) for tool in tools if tool is not lookup]
        elif "members" in spec.get("delegate", {}):
            tools.append(TeamTool(self.build(spec["delegate"]), "delegate", "Hands out a task."))
        elif "delegate" in spec:
            tools.append(AgentTool(self.build(spec["delegate"])))
        if "memory" in spec:
            options["memory"] = [
                ListMemory("notes", [MemoryContent(content="<fact>", mime_type="text/plain")])
            ]
        name = spec["name"]
        return agents.AssistantAgent(name, self.client(name), tools=tools, description=about, **options)

    def team(self, spec, about):
        members = [self.build(member) for member in spec["members"]]
        options = dict(spec["options"], name=spec["name"], description=about)
        options["termination_condition"] = condition(*spec["stop"])
        options["custom_message_types"] = [StructuredMessage[Review]]
        match spec["kind"]:
            case "RoundRobinGroupChat":
                return teams.RoundRobinGroupChat(members, **options)
            case "Swarm":
                return teams.Swarm(members, **options)
            case "GraphFlow":
                return graph_flow(spec, members, options)
        self.server.managers[spec["name"]] = spec
        if spec["kind"] == "MagenticOneGroupChat":
            return teams.MagenticOneGroupChat(members, self.client(spec["name"]), **options)
        names = [member.name for member in members]
        if "selector_func" in spec:
            options["selector_func"] = lambda thread: None if len(thread) % 2 else names[0]
        if "candidate_func" in spec:
            options["candidate_func"] = lambda thread: names if len(thread) % 3 else names[-1:]
        return teams.SelectorGroupChat(
            members, self.client(spec["name"]), model_context=context(spec), **options
        )


def graph_flow(spec, members, options):
    lock, graph = asyncio.Lock(), teams.DiGraphBuilder()
    members = [InOrder(each, lock) for each in members]
    for member in members:
        graph.add_node(member)
    for source, target, word, group in spec["edges"]:
        test = (lambda message: "YES" not in message.to_model_text()) if word == "!YES" else word
        graph.add_edge(members[source], members[target], test, group, "any" if spec["any"] else None)
    graph.set_entry_point(members[0])
    return teams.GraphFlow(members, graph.build(), **options)


def context(spec):
    kind, *sizes = spec.get("context", [None])
    return kind and getattr(model_context, kind)(*sizes)


def condition(kind, *args):
    if kind in "|&":
        return reduce(or_ if kind == "|" else and_, [condition(*each) for each in args])
    if kind == "FunctionalTermination":
        return conditions.FunctionalTermination(lambda messages: len(messages) > 2)
    return getattr(conditions, kind)(*args)


def task(step):
    text = step["text"]
    return {
        "none": None,
        "text": text,
        "list": [TextMessage(content=text, source="user"), TextMessage(content="Please.", source="boss")],
        "image": MultiModalMessage(content=[text, Image.from_base64(PIXEL)], source="user"),
        "handoff": HandoffMessage(content=text, source="user", target=step["target"]),
    }[step["form"]]


def plain(message):
    """The message without what is new on every run."""
    fresh = {"id", "created_at", "full_message_id", "request_id"}
    return {key: value for key, value in message.dump().items() if key not in fresh}


async def play(spec, builder):
    """What each step gave, up to the first that fails."""
    runner = builder.build(spec["root"])
    for step in spec["steps"]:
        seen = {"stream": [], "result": None, "stop_reason": None, "error": None}
        try:
            async with asyncio.timeout(SECONDS_A_STEP):
                if step["do"] == "run":
                    await run(runner, step, seen)
                elif step["do"] == "reset":
                    await (
                        runner.reset() if "members" in spec["root"] else runner.on_reset(CancellationToken())
                    )
                else:
                    state = json.dumps(await runner.save_state())
                    runner = builder.build(spec["root"])
                    await runner.load_state(json.loads(state))
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            seen["error"] = {
                "kinds": kinds[: kinds.index("Exception")],
                "text": str(error).partition("\n")[0],
            }
        yield seen | {"requests": builder.server.take_requests()}
        if seen["error"]:
            return


async def run(runner, step, seen):
    async for item in runner.run_stream(task=task(step), output_task_messages=step["output_task_messages"]):
        if isinstance(item, TaskResult):
            seen["result"], seen["stop_reason"] = [plain(each) for each in item.messages], item.stop_reason
        else:
            seen["stream"].append(plain(item))


async def main(seeds):
    server = Server()
    async with httpx2.AsyncClient(trust_env=False) as http:
        for seed in seeds:
            server.begin(seed)
            print(json.dumps([step async for step in play(scenario(seed), Builder(server, http))]))


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    asyncio.run(main(map(int, sys.argv[1:])))
