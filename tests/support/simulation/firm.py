"""The code that every worker runs: durable accounts, and a hosted desk. The seed draws what each job does."""

import asyncio
import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from greenroom.agents import AssistantAgent
from greenroom.agents.models import ModelUnavailableError
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import AgentId, RoutedAgent, TopicId, TypeSubscription, message_handler
from greenroom.state import step, wait_for
from greenroom.teams import STATUS_TOPIC, RoundRobinGroupChat, StatusChanged, TeamHost
from support.chat import Model, calls, reply
from support.waiting import workflow

ACCOUNTS = 4
TICKS = 3
DELAY = 0.3  # seconds, of a schedule
TASK = re.compile(r"Task (\S+)")


class Flaky(Exception):
    """A step's first try fails with this, and its message is retried."""


class Doomed(Exception):
    """A handler always ends with this, so nothing that it sent may leave."""


# Plans. A job's id names its place in a tree of jobs, so that the audit knows what each has to lead to.


@dataclass(frozen=True)
class Job:
    id: str
    account: int
    depth: int
    is_doomed: bool = False


class Action(NamedTuple):
    verb: str
    job: Job
    """The job that it sends, or just the id of its effect."""


def plan_of(world, job, caller=None):
    """Requests go to a later account, or back to the one that asked, so that none can deadlock."""
    rng, actions = world.rng("plan", job.id), []
    if job.depth < 0:
        return [Action("step", Job(f"{job.id}.0", job.account, 0))]
    verbs = ["step", "step", "gather"]
    if not job.is_doomed:
        verbs += ["flaky step"]
    if job.depth:
        verbs += ["publish", "publish", "publish in step", "schedule", "unschedule", "repeat"]
        verbs += ["request"] * 3 * (job.account < ACCOUNTS - 1 and not job.is_doomed)
    verbs += ["call back"] * 2 * (caller is not None)
    for number, verb in enumerate(rng.choices(verbs, k=rng.randint(1, 3))):
        account, depth = rng.choice([each for each in range(ACCOUNTS) if each != job.account]), job.depth - 1
        if verb == "request":
            account = rng.randrange(job.account + 1, ACCOUNTS)
        elif verb == "call back":
            account, depth = caller, -1
        actions.append(Action(verb, Job(f"{job.id}.{number}", account, depth)))
    return actions


@dataclass
class Request:
    job: Job
    caller: int | None = None


@dataclass
class Tick:
    id: str


def account_id(number):
    return AgentId("account", str(number))


def topic_of(job):
    return TopicId("jobs", str(job.account))


class Account(RoutedAgent):
    durable = True

    def __init__(self, world):
        super().__init__("Lists what it has done")
        # Large enough to be stored as patches.
        self._world, self._done, self._padding = world, [], "." * 1100

    @message_handler
    async def on_job(self, message: Job, ctx) -> list:
        return await self._do(message, None)

    @message_handler
    async def on_request(self, message: Request, ctx) -> list:
        return await self._do(message.job, message.caller)

    @message_handler
    async def on_tick(self, message: Tick, ctx) -> None:
        self._done.append([message.id, None, self._world.now])
        if sum(id == message.id for id, _, _ in self._done) == TICKS:
            await self.unschedule(message.id)

    async def _do(self, job, caller):
        """Its reply is its entry in the state, with the place of that entry."""
        self._done.append(entry := [job.id, [], self._world.now])
        place = len(self._done) - 1
        for action in plan_of(self._world, job, caller):
            entry[1].append(await self._act(job, *action))
        if job.is_doomed:
            raise Doomed(job.id)
        return [job.id, place, entry[1]]

    async def _act(self, job, verb, next_job):
        world, id = self._world, next_job.id

        async def run(order, function=world.effect):
            return world.got(await step("work", function, order))

        async def publish(order):
            await self.publish_message(next_job, topic_of(next_job))
            return await world.effect(order)

        match verb:
            case "step":
                return await run(id)
            case "flaky step":
                return await run(id, world.flaky_effect)
            case "gather":
                return await asyncio.gather(*(run(f"{id}{part}") for part in "abc"))
            case "request" | "call back":
                request = Request(next_job, job.account if verb == "request" else None)
                return await self.send_message(request, account_id(next_job.account))
            case "publish":
                await self.publish_message(next_job, topic_of(next_job))
            case "publish in step":
                return await run(f"{id}p", publish)
            case "schedule" | "unschedule":
                await self.schedule(id, next_job, account_id(next_job.account), after=DELAY)
                if verb == "unschedule":
                    await self.unschedule(id, account_id(next_job.account))
            case "repeat":
                await self.schedule(id, Tick(id), every=DELAY)
        return None

    async def save_state(self):
        return {"done": self._done, "padding": self._padding}

    async def load_state(self, state):
        self._done, self._padding = state["done"], state["padding"]


# The desk


def calls_of(world, task):
    """The model's replies for a task, each a list of `(tool, order)`. Then it answers in text."""
    rng, tools = world.rng("calls", task), ["pay", "refund", "refund", "track", "book"]
    return [
        [(rng.choice(tools), f"{task}.{turn}{part}") for part in "ab"[: rng.randint(1, 2)]]
        for turn in range(rng.randint(1, 2))
    ]


def booking(world, order):
    return Job(order, world.rng("booking", order).randrange(ACCOUNTS), -1)


class Clerk(Model):
    def __init__(self, world):
        super().__init__()
        self._world = world

    async def create(self, messages, **options):
        world, tasks = self._world, []
        for message in messages:
            if message.type == "UserMessage":
                tasks.append(message.content)
                replies = 0
            elif message.type == "FunctionExecutionResultMessage":
                replies += 1
                for result in message.content:
                    world.got(result.content)
        world.note("prompt", tasks)
        if await world.pause("model"):
            raise ModelUnavailableError("The model is down")
        planned = calls_of(world, TASK.match(tasks[-1])[1])[replies:]
        return calls(*((tool, {"order": order}) for tool, order in planned[0])) if planned else reply("Done")


def tools_of(world, runtime):
    async def pay(order: str) -> str:
        return await world.effect(order)

    async def refund(order: str, cents: int = 100) -> str:
        world.note("refunding", order, cents)
        return await world.effect(order)

    async def book(order: str) -> str:
        job = booking(world, order)
        return json.dumps(await runtime.send_message(Request(job), account_id(job.account)))

    @workflow
    async def track(order: str) -> str:
        world.got(await step("label", world.effect, order))
        world.note("signalled", order, news := await wait_for("carrier"))
        return news

    gated = FunctionTool(refund, "Acts.", needs_approval=True)
    return [gated, *(FunctionTool(each, "Acts.") for each in (pay, book, track))]


class Listener(RoutedAgent):
    durable = True

    def __init__(self):
        super().__init__("Hears of conversations")
        self._heard = []

    @message_handler
    async def on_status(self, message: StatusChanged, ctx) -> None:
        self._heard.append([message.status, message.turns])

    async def save_state(self):
        return {"heard": self._heard}

    async def load_state(self, state):
        self._heard = state["heard"]


async def register(world, runtime):
    await Account.register(runtime, "account", lambda: Account(world))
    await Listener.register(runtime, "listener", Listener)
    await runtime.add_subscription(TypeSubscription("jobs", "account"))
    await runtime.add_subscription(TypeSubscription(STATUS_TOPIC, "listener"))
    tools = tools_of(world, runtime)

    def team():
        clerk = AssistantAgent("clerk", Clerk(world), tools=tools, max_tool_iterations=4)
        return RoundRobinGroupChat([clerk], max_turns=1)

    return await TeamHost.register(runtime, {"desk": team}, shutdown_timeout=0)
