"""The round robin as a LangGraph graph."""

import asyncio
import operator
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from meters import Cpu, expect, longest_stall, megabytes_in, random_texts

NAMES = ["ann", "bob", "cat"]


class State(TypedDict):
    messages: Annotated[list, operator.add]


class DeltaState(TypedDict):
    messages: Annotated[
        list, DeltaChannel(lambda old, writes: old + [each for new in writes for each in new])
    ]


def round_robin(schema, texts, pause=None):
    def add(name, following):
        async def speak(state):
            if pause:
                await asyncio.sleep(pause())
            return {"messages": [AIMessage(texts[len(state["messages"]) - 1], name=name)]}

        async def route(state):
            return END if len(state["messages"]) > len(texts) else following

        graph.add_node(name, speak).add_conditional_edges(name, route)

    graph = StateGraph(schema).add_edge(START, NAMES[0])
    for number, name in enumerate(NAMES):
        add(name, NAMES[(number + 1) % 3])
    return graph


def expect_turns(state, texts):
    said = [(message.name, message.content) for message in state["messages"][1:]]
    expect(said, [(NAMES[turn % 3], text) for turn, text in enumerate(texts)])


async def time_turns(schema, texts, checkpointer=None):
    graph = round_robin(schema, texts).compile(checkpointer)
    config = {"recursion_limit": len(texts) + 10, "configurable": {"thread_id": "one"}}
    with Cpu() as cpu:
        state = await graph.ainvoke({"messages": [HumanMessage("go")]}, config)
    expect_turns(state, texts)
    return cpu.microseconds_each(len(texts))


async def idle_turns(turns):
    return {"cpu": await time_turns(State, ["ok"] * turns)}


async def saved_turns(turns):
    texts = random_texts(turns)
    with TemporaryDirectory() as folder:
        async with AsyncSqliteSaver.from_conn_string(f"{folder}/runs.db") as saver:
            saved = await time_turns(DeltaState, texts, saver)
        return {"cpu": saved, "megabytes": megabytes_in(Path(folder))}


async def crowd(count, turns=3):
    texts, source = random_texts(turns), random.Random(1)
    with TemporaryDirectory() as folder:
        async with AsyncSqliteSaver.from_conn_string(f"{folder}/runs.db") as saver:
            graph = round_robin(DeltaState, texts, lambda: source.uniform(1, 3)).compile(saver)
            configs = [{"configurable": {"thread_id": str(number)}} for number in range(count)]
            runs = (graph.ainvoke({"messages": [HumanMessage("go")]}, config) for config in configs)
            states, stall = await longest_stall(runs)
    for state in states:
        expect_turns(state, texts)
    return {"stall": stall}
