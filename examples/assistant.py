"""A long-lived assistant as one actor: it keeps notes, wakes itself up, and asks before it spends.

Run it again and it carries on. An empty line ends it. The model is MODEL, on the server that
OPENAI_API_KEY and OPENAI_BASE_URL name.
"""

import asyncio
import os
from dataclasses import dataclass, field

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, open_store
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.models import ChatCompletionClient, OpenAIChatCompletionClient
from greenroom.agents.tools import FunctionTool


@dataclass
class Memory:
    notes: dict[str, str] = field(default_factory=dict)


class Assistant(Actor[Memory]):
    def __init__(self, model: ChatCompletionClient) -> None:
        buy = FunctionTool(self.buy, "Buy something.", needs_approval=True)
        recent = BufferedChatCompletionContext(20)  # all is kept, and the model sees this much
        self.agent = AssistantAgent(
            "assistant",
            model,
            tools=[self.note, self.recall, self.wake_me, buy],
            model_context=recent,
            max_tool_iterations=5,
        )

    @handler
    async def chat(self, text: str) -> str:
        return (await self.agent.run(task=text)).messages[-1].to_text()

    @handler
    async def wake(self, reason: str) -> None:
        print(await self.chat(f"You asked to be woken: {reason}"))  # notify your user here

    async def note(self, topic: str, fact: str) -> None:
        """Keep a fact for good."""
        self.state.notes[topic] = fact

    async def recall(self) -> dict[str, str]:
        """Read your notes."""
        return self.state.notes

    async def wake_me(self, seconds: float, reason: str) -> None:
        """Be woken later."""
        await self.wake.options(after=seconds).send(reason)

    async def buy(self, item: str) -> str:
        return f"Bought {item}."  # call a shop here


async def main() -> None:
    model = OpenAIChatCompletionClient(model=os.environ["MODEL"])
    async with open_store("assistant.db") as store, LocalRuntime(store=store) as runtime:
        await Assistant.register(runtime, "assistant", lambda: Assistant(model))
        assistant = Assistant.ref(runtime, "mine")
        while text := await asyncio.to_thread(input, "> "):
            reply = asyncio.ensure_future(assistant.chat(text))
            while not (await asyncio.wait([reply], timeout=0.1))[0]:
                for asked in await store.actors.asks():
                    answer = await asyncio.to_thread(input, f"{asked.ask.prompt} [y/n] ")
                    await runtime.answer(asked.actor, asked.id, answer == "y")
            print(reply.result())
    await model.close()


if __name__ == "__main__":
    asyncio.run(main())
