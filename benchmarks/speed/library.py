"""The names that the shared workloads use, from greenroom or, in the peers' interpreter, from AutoGen."""

from importlib.util import find_spec

if find_spec("greenroom"):
    from greenroom import agents, runtime, teams
    from greenroom.agents import context, messages, models

    Runtime, Response = runtime.LocalRuntime, agents.Response
    OpenAIClient, ReplayClient = models.OpenAIChatCompletionClient, models.ReplayChatCompletionClient
    IMPORTS = [
        "greenroom.runtime import LocalRuntime",
        "greenroom.agents import AssistantAgent",
        "greenroom.teams import RoundRobinGroupChat",
    ]
else:
    import autogen_core as runtime
    from autogen_agentchat import agents, messages, teams
    from autogen_agentchat.base import Response
    from autogen_core import SingleThreadedAgentRuntime as Runtime
    from autogen_core import model_context as context
    from autogen_core import models
    from autogen_ext.models.openai import OpenAIChatCompletionClient as OpenAIClient
    from autogen_ext.models.replay import ReplayChatCompletionClient as ReplayClient

    IMPORTS = [
        "autogen_core import SingleThreadedAgentRuntime",
        "autogen_agentchat.agents import AssistantAgent",
        "autogen_agentchat.teams import RoundRobinGroupChat",
    ]

__all__ = [
    "IMPORTS",
    "OpenAIClient",
    "ReplayClient",
    "Response",
    "Runtime",
    "agents",
    "context",
    "messages",
    "models",
    "runtime",
    "teams",
]
