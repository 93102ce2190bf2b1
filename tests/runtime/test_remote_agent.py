"""A `RemoteAgent` whose host is in the same process."""

import anyio

from greenroom.agents import BaseChatAgent, RemoteAgent, Response
from greenroom.agents.messages import TextMessage
from greenroom.runtime import LocalRuntime
from support.actors import start, until


async def test_remote_agents_take_turns_at_once_and_leave_no_actor_each():
    waiting = []

    class Echo(BaseChatAgent):
        produced_message_types = (TextMessage,)

        async def on_messages(self, messages, cancellation_token):
            waiting.append(self)
            await until(lambda: len(waiting) == 20)
            return Response(chat_message=TextMessage(source=self.name, content=messages[0].content))

        async def on_reset(self, cancellation_token):
            pass

    async with LocalRuntime() as runtime:
        await RemoteAgent.host(runtime, "echo", lambda: Echo("echo", "Repeats"))
        async with anyio.create_task_group() as group:
            runs = [start(group, RemoteAgent("echo", runtime).run(task=str(n))) for n in range(20)]
        assert [result.messages[-1].content for [result] in runs] == [str(n) for n in range(20)]
        assert runtime.stats().actors == 1
