"""What the tests of the page share, and the teams that they drive."""

from pathlib import Path
from typing import Annotated

from anyio.from_thread import start_blocking_portal
from pydantic import AfterValidator

from greenroom.agents import AssistantAgent
from greenroom.agents.models import FunctionExecutionResultMessage, ModelAuthenticationError
from greenroom.agents.tools import FunctionTool
from greenroom.service import Limits, create_app
from greenroom.state import open_store
from greenroom.teams import Conversation, DiGraphBuilder, GraphFlow, RoundRobinGroupChat
from support import served
from support.desk import RuleModel
from support.served import SECRET, hosting, read

LONG_ORDER = 2**60 + 1  # JavaScript would round it


def serving(teams=None, **options):
    return hosting(
        create_app(
            TEAMS if teams is None else teams, store="runs.db", limits=Limits(shutdown_seconds=0.1), **options
        )
    )


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def boxes(page, selector):
    """Measured in one go, since a redraw replaces the elements."""
    script = "css => Array.from(document.querySelectorAll(css), e => e.getBoundingClientRect().toJSON())"
    return page.evaluate(script, selector)


def visit(page, client, fragment=""):
    page.goto(f"{str(client.base_url).rstrip('/')}/#{fragment}")
    return page


def in_thread(function):
    """Playwright has this thread's event loop."""
    with start_blocking_portal() as portal:
        return portal.call(function)


def record(id, team, *tasks):
    """A task of None is a reset."""

    async def run():
        async with open_store("runs.db") as store, Conversation(team, store, id) as chat:
            for task in tasks:
                await (team.reset() if task is None else chat.run(task=task))

    in_thread(run)


def speaker(name, text="Done."):
    return AssistantAgent(name, RuleModel(lambda _: text))


def paid():
    return read("ledger").splitlines()


def payer():
    """Asks for two refunds at once. One of under 100 cents needs no approval."""

    def even(cents):
        if cents % 2:
            raise ValueError("no odd cents")
        return cents

    def refund(order: int, cents: Annotated[int, AfterValidator(even)]) -> str:
        with Path("ledger").open("a") as ledger:
            print(order, cents, file=ledger)
        return f"refunded {cents}"

    def rule(messages):
        if isinstance(messages[-1], FunctionExecutionResultMessage):
            return "Finished."
        first = 50 if "small" in messages[-1].content else 1000
        return [("refund", {"order": 1, "cents": first}), ("refund", {"order": LONG_ORDER, "cents": 2000})]

    tool = FunctionTool(refund, "Pay back.", needs_approval=lambda cents: cents >= 100)
    brief = read("system") or "Pay what is owed."
    clerk = AssistantAgent(
        "clerk", RuleModel(rule), tools=[tool], system_message=brief, max_tool_iterations=2
    )
    return RoundRobinGroupChat([clerk], max_turns=1)


def locked_out():
    def reply(messages):
        if not Path("mended").exists():
            raise ModelAuthenticationError(f"{SECRET} is wrong (in fact)")
        return "Mended."

    return RoundRobinGroupChat([AssistantAgent("oracle", RuleModel(reply))], max_turns=1)


def graph():
    inner = RoundRobinGroupChat([speaker("critic"), speaker("judge")], name="review", max_turns=2)
    plan, merge, branches = speaker("plan"), speaker("merge"), [speaker("left"), speaker("right"), inner]
    builder = DiGraphBuilder()
    for node in plan, *branches, merge:
        builder.add_node(node)
    for branch in branches:
        builder.add_edge(plan, branch).add_edge(branch, merge)
    return GraphFlow([plan, *branches, merge], builder.build())


TEAMS = served.TEAMS | {team.__name__: team for team in (payer, locked_out, graph)}
