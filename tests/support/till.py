"""Teams for the protocols' tests. Each payment is a line in the file `paid`."""

from contextlib import contextmanager
from pathlib import Path

from greenroom.agents import AssistantAgent, UserProxyAgent
from greenroom.agents.models import FunctionExecutionResultMessage
from greenroom.agents.tools import AgentTool, FunctionTool
from greenroom.service import Limits, create_app
from greenroom.teams import RoundRobinGroupChat
from support.desk import RuleModel
from support.served import Server, fragile, hosting, read, teller


def paid():
    return [int(line) for line in read("paid").split()]


def till():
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
        "clerk", RuleModel(rule), tools=[tool], max_tool_iterations=2, model_client_stream=True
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


@contextmanager
def serving(protocol, limits=None, store="runs.db", **options):
    """In this process. Gives a client of the service's own routes, and the address."""
    teams = {team.__name__: team for team in (till, parrot, interview, boss, teller, fragile)}
    limits = Limits(shutdown_seconds=0.1, **limits or {})
    with hosting(create_app(teams, store=store, protocols=[protocol], limits=limits, **options)) as client:
        yield client, str(client.base_url).rstrip("/")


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
