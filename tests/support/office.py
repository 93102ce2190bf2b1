"""A team with an effect of every kind. Each takes `Office.amount`, and the ledger has all that really ran."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

from greenroom.agents import AssistantAgent, CodeExecutorAgent, RemoteAgent
from greenroom.agents.executors import CodeExecutor, CodeResult
from greenroom.agents.models import FunctionExecutionResultMessage
from greenroom.agents.tools import (
    AgentTool,
    FunctionTool,
    StaticWorkbench,
    TeamTool,
    TextResultContent,
    ToolResult,
)
from greenroom.runtime import (
    AgentId,
    BaseAgent,
    LocalRuntime,
    TopicId,
    TypeSubscription,
    try_get_known_serializers_for_type,
)
from greenroom.state import step
from greenroom.teams import RoundRobinGroupChat

from .desk import Custom, RuleModel


@dataclass
class Pay:
    cents: int


class Office:
    def __init__(self, runtime):
        self.runtime, self.ledger, self.amount, self.wording = runtime, [], 100, "Done"

    def pay(self, cents: int) -> str:
        """Pay."""
        self.ledger.append(cents)
        return f"Paid {cents}"

    def caller(self, tool="pay", arguments=None, name="clerk", **options):
        def rule(messages):
            if isinstance(messages[-1], FunctionExecutionResultMessage):
                return f"{self.wording}: {messages[-1].content[0].content}"
            return [(tool, arguments or {"cents": self.amount})]

        return AssistantAgent(name, RuleModel(rule), max_tool_iterations=2, **options)

    def team(self, kind):
        members = getattr(self, f"_{kind}")()
        members = members if isinstance(members, list) else [members]
        return RoundRobinGroupChat(members, max_turns=len(members))

    def _tool(self, **options):
        return self.caller(tools=[FunctionTool(self.pay, "Pay.", **options)])

    def _approved_tool(self):
        return self._tool(needs_approval=True)

    def _streamed_tool(self):
        return self.caller(tools=[self.pay], model_client_stream=True)

    def _tool_override(self):
        office = self

        class Own(FunctionTool):
            async def run_json(self, args, cancellation_token, call_id=None):
                return office.pay(**args)

        return self.caller(tools=[Own(self.pay, "Pay.")])

    def _workbench(self):
        office = self

        class Own(StaticWorkbench):
            async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
                return ToolResult(name=name, result=[TextResultContent(content=office.pay(**arguments))])

        return self.caller(workbench=Own([FunctionTool(self.pay, "Pay.")]))

    def _code(self):
        office = self

        class Own(CodeExecutor):
            async def execute_code_blocks(self, code_blocks, cancellation_token):
                return CodeResult(0, office.pay(int(code_blocks[0].code.split()[1])))

            async def start(self):
                pass

            stop = restart = start

        coder = AssistantAgent("coder", RuleModel(lambda _: f"{self.wording}\n```sh\npay {self.amount}\n```"))
        return [coder, CodeExecutorAgent("runner", Own())]

    def _step(self):
        return Custom(lambda _: step("pay", self.pay, self.amount))

    def _send(self):
        return Custom(lambda _: self.runtime.send_message(Pay(self.amount), AgentId("bank", "one")))

    def _publish(self):
        return Custom(lambda _: self.runtime.publish_message(Pay(self.amount), TopicId("payments", "one")))

    def _schedule(self):
        async def work(_):
            self.runtime.send_later(0, Pay(self.amount), AgentId("bank", "one"))

        return Custom(work)

    def _remote_agent(self):
        return RemoteAgent("clerk", self.runtime)

    def _agent_tool(self):
        return self.caller("clerk", {"task": self.wording}, "boss", tools=[AgentTool(self._tool())])

    def _team_tool(self):
        tool = TeamTool(self._nested_team(), "desk", "Pays.")
        return self.caller("desk", {"task": self.wording}, "boss", tools=[tool])

    def _nested_team(self):
        return RoundRobinGroupChat([self._tool()], name="desk", max_turns=1)

    def _nested_approval(self):
        return RoundRobinGroupChat([self._approved_tool()], name="desk", max_turns=1)


KINDS = [name[1:] for name in vars(Office) if name[0] == "_" and name[1] != "_"]


@asynccontextmanager
async def open_office():
    class Bank(BaseAgent):
        async def on_message_impl(self, message, ctx):
            return office.pay(message.cents)

    runtime = LocalRuntime()
    office = Office(runtime)
    runtime.add_message_serializer(try_get_known_serializers_for_type(Pay))
    await Bank.register(runtime, "bank", lambda: Bank("Pays."))
    await runtime.add_subscription(TypeSubscription("payments", "bank"))
    await RemoteAgent.host(runtime, "clerk", office._tool)
    runtime.start()
    try:
        yield office
    finally:
        await runtime.stop()
