"""Turns whose cost could grow with the talk before them."""

from meters import Cpu, expect, random_texts
from on_teams import NAMES, Idler, Script

from greenroom.agents import AssistantAgent, RemoteAgent
from greenroom.agents.messages import TextMessage
from greenroom.runtime import LocalRuntime
from greenroom.teams import RoundRobinGroupChat, SelectorGroupChat


async def selector(history, turns=100):
    names = [NAMES[turn % 3] for turn in range(2 * turns)]
    team = SelectorGroupChat([Idler(name, "Says ok") for name in NAMES], Script(names), max_turns=turns)
    await team.run(task=[TextMessage(content=text, source="user") for text in random_texts(history)])
    with Cpu() as cpu:
        result = await team.run()
    expect([message.source for message in result.messages], names[turns:])
    return {"cpu": cpu.microseconds_each(turns)}


async def remote(turns, runs):
    texts = random_texts(turns)
    async with LocalRuntime() as runtime:
        model = Script(texts[1::2] * runs)
        await RemoteAgent.host(runtime, "bob", lambda: AssistantAgent("bob", model))
        pairs = [
            [AssistantAgent("ann", Script(texts[::2])), RemoteAgent("bob", runtime)] for _ in range(runs)
        ]
        with Cpu() as cpu:
            results = [await RoundRobinGroupChat(pair, max_turns=turns).run(task="go") for pair in pairs]
    for result in results:
        expect([message.content for message in result.messages[1:]], texts)
    return {"cpu": cpu.microseconds_each(turns * runs)}
