"""Teams for the protocols' tests. Each payment is a line in the file `paid`."""

from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2

from greenroom.agents import AssistantAgent, UserProxyAgent
from greenroom.agents.models import CreateResult, FunctionExecutionResultMessage, RequestUsage
from greenroom.agents.tools import AgentTool, FunctionTool
from greenroom.service import Limits, create_app
from greenroom.teams import RoundRobinGroupChat
from support.desk import RuleModel
from support.served import PATIENCE, Server, fragile, gate, hosting, read, teller


def paid():
    return [int(line) for line in read("paid").split()]


def till(model=RuleModel):
    """Asks to refund each order whose number is in the task, all in one turn."""

    async def refund(order: int) -> str:
        with Path("paid").open("a") as file:
            file.write(f"{order}\n")
        return f"refunded {order}"

    def rule(messages):
        if isinstance(last := messages[-1], FunctionExecutionResultMessage):
            return "Done: " + "; ".join(result.content for result in last.content)
        return [("refund", {"order": int(word)}) for word in last.content.split() if word.isdigit()]

    tool = FunctionTool(refund, "Pay back.", needs_approval=True)
    clerk = AssistantAgent(
        "clerk", model(rule), tools=[tool], max_tool_iterations=2, model_client_stream=True
    )
    return RoundRobinGroupChat([clerk], max_turns=1)


def parrot():
    """Repeats all that it has been told."""

    def rule(messages):
        heard = [each.content for each in messages if getattr(each, "source", "parrot") != "parrot"]
        return "|".join(each if isinstance(each, str) else "picture" for each in heard)

    return RoundRobinGroupChat([AssistantAgent("parrot", RuleModel(rule))], max_turns=1)


def interview():
    host = AssistantAgent("host", RuleModel(lambda _: "Your name?"), model_client_stream=True)
    greeter = AssistantAgent("greeter", RuleModel(lambda messages: f"Hello, {messages[-1].content}"))
    closer = AssistantAgent("closer", RuleModel(lambda _: "Bye"))
    return RoundRobinGroupChat([host, UserProxyAgent("guest"), greeter, closer], max_turns=4)


def boss():
    helper = AssistantAgent("helper", RuleModel(lambda _: "Found it"))
    model = RuleModel(lambda _: [("helper", {"task": "Look for it"})])
    return RoundRobinGroupChat([AssistantAgent("boss", model, tools=[AgentTool(helper)])], max_turns=1)


# The ways in which models stream the reasoning "It is Paris, easy." and the answer "It is Paris".
# Each has its tokens, and then the reply and the thought that its client makes of them.
REASONING, ANSWER = "It is Paris, easy.", "It is Paris"
_TAGGED = ["<thi", "nk>It is ", "Paris, easy.</thi", "nk>\n\nIt is ", "Paris"]
THOUGHTS = {
    "apart": (["<think>", "It is ", "Paris, easy.", "</think>", "It is ", "Paris"], ANSWER, REASONING),
    "tagged": (_TAGGED, "".join(_TAGGED), None),
    "stripped": (_TAGGED, ANSWER, REASONING),
    "mixed": (
        ["<think>", "It is ", "</think>It is ", "<think>Paris, easy.", "</think>Paris"],
        ANSWER,
        REASONING,
    ),
}


class _Thinking(RuleModel):
    async def create_stream(self, messages, **options):
        """After two tokens it waits for a file with the task's name."""
        way = messages[-1].content
        tokens, content, thought = THOUGHTS[way]
        for number, token in enumerate(tokens):
            if number == 2:
                await gate(way)
            yield token
        yield CreateResult(
            finish_reason="stop", content=content, thought=thought, usage=RequestUsage(7, 3), cached=False
        )


def thinker():
    return RoundRobinGroupChat(
        [AssistantAgent("thinker", _Thinking(None), model_client_stream=True)], max_turns=1
    )


class _Announcing(RuleModel):
    async def create_stream(self, messages, **options):
        result = await self.create(messages)
        if not isinstance(result.content, str):
            yield (text := "Let me see.")
            await gate("announced")
            result.thought = text
        yield result


def slow_till():
    """The till, whose model says something and waits for the file `announced` before it asks to refund."""
    return till(_Announcing)


@contextmanager
def serving(protocol, limits=None, store="runs.db", teams=(), **options):
    """In this process. Gives a client of the service's own routes, and the address."""
    built_in = till, slow_till, parrot, interview, boss, teller, fragile, thinker
    teams = {team.__name__: team for team in (*built_in, *teams)}
    protocols = [protocol] if isinstance(protocol, str) else protocol
    limits = Limits(shutdown_seconds=0.1, **limits or {})
    with hosting(create_app(teams, store=store, protocols=protocols, limits=limits, **options)) as client:
        yield client, str(client.base_url).rstrip("/")


@asynccontextmanager
async def mcp_client(url, token=None, **options):
    import mcp  # here, since it is slow to load and a server's process imports this module
    from mcp.client.streamable_http import streamable_http_client

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False, verify=False) as http,
        mcp.Client(streamable_http_client(f"{url}/mcp", http_client=http), **options) as client,
    ):
        yield client


def till_process(protocol):
    return Server("support.till:till", "--protocol", protocol)


def _name(request):
    return request.headers.get("authorization", "").removeprefix("Bearer ")


# A bearer token is TENANT-ROLE, and only a manager may approve.
TENANTS = {
    "owner": lambda request: _name(request).partition("-")[0],
    "user": _name,
    "authorize": lambda request, id, action: action != "approve" or _name(request).endswith("-manager"),
}
