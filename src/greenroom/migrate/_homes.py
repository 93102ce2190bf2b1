"""Where AutoGen's names live in greenroom, and which of them behave differently."""

import re
from importlib import import_module

# Names are looked up in the `__all__` of these modules only, and in this order. A search of all of
# greenroom would take, say, Anthropic's `CreateArgumentsConfigModel` for OpenAI's.
_HOMES = {
    "autogen_core": "runtime agents.models state",
    "autogen_core.code_executor": "agents.executors",
    "autogen_core.exceptions": "runtime",
    "autogen_core.logging": "agents",
    "autogen_core.memory": "agents.memory",
    "autogen_core.model_context": "agents.context",
    "autogen_core.models": "agents.models",
    "autogen_core.tool_agent": "agents.tools",
    "autogen_core.tools": "agents.tools",
    "autogen_core.utils": "agents agents.messages",
    "autogen_agentchat": "runtime",
    "autogen_agentchat.agents": "agents",
    "autogen_agentchat.base": "agents teams.conditions",
    "autogen_agentchat.conditions": "teams.conditions",
    "autogen_agentchat.messages": "agents.messages",
    "autogen_agentchat.state": "state",
    "autogen_agentchat.teams": "teams",
    "autogen_agentchat.tools": "agents.tools",
    "autogen_agentchat.ui": "ui",
    "autogen_agentchat.utils": "agents",
    "autogen_ext.agents.file_surfer": "agents.surfers",
    "autogen_ext.agents.magentic_one": "agents",
    "autogen_ext.agents.openai": "agents",
    "autogen_ext.agents.video_surfer": "agents.surfers",
    "autogen_ext.agents.video_surfer.tools": "agents.surfers",
    "autogen_ext.agents.web_surfer": "agents.surfers",
    "autogen_ext.code_executors.local": "agents.executors",
    "autogen_ext.memory.chromadb": "agents.memory",
    "autogen_ext.models.anthropic": "agents.models",
    "autogen_ext.models.cache": "agents.models",
    "autogen_ext.models.ollama": "agents.models",
    "autogen_ext.models.openai": "agents.models",
    "autogen_ext.models.replay": "agents.models",
    "autogen_ext.teams.magentic_one": "teams",
    "autogen_ext.tools.code_execution": "agents.executors",
    "autogen_ext.tools.http": "agents.tools",
    "autogen_ext.tools.langchain": "agents.tools",
    "autogen_ext.tools.mcp": "agents.tools.mcp",
}

ALL_HOMES = {f"greenroom.{home}" for each in _HOMES.values() for home in each.split()}

_COMPATIBLE = "use OpenAIChatCompletionClient with the server's base_url"
_INSTEAD = {
    "autogen": "this is the API of AutoGen 0.2 and AG2, which has to be ported by hand",
    "autogen_core.logging": "greenroom reports messages as OpenTelemetry spans",
    "autogen_ext.code_executors": "use SandboxedCodeExecutor",
    "autogen_ext.models.azure": _COMPATIBLE,
    "autogen_ext.models.llama_cpp": "use LocalChatCompletionClient",
    "autogen_ext.runtimes.grpc": "use the cluster runtime",
    "autogen_ext.ui": "use greenroom.ui.Console",
    "autogenstudio": "load a team's JSON with Team.load_component, or serve it with `greenroom serve`",
    "autogenstudio.gallery": "copy the tool or the team into your project, as a function or a config",
}

_LOGGER = "names one of greenroom's loggers, which log model and tool calls but not each message"
_CLIENT = "refuses a setting that it does not know, and raises ModelError instead of the SDK's errors"
_INNER = "is reset, saved and loaded with the agent that has it, so give each agent its own"
NAME_NOTES = {
    "AgentTool": _INNER,
    "AnthropicChatCompletionClient": _CLIENT,
    "AzureOpenAIChatCompletionClient": _CLIENT,
    "BaseGroupChat": "takes a SpeakerPolicy, not a manager class: port any subclass by hand",
    "ChromaDBVectorMemory": "makes a new collection with its distance_metric, and gives JSON back as a dict",
    "EVENT_LOGGER_NAME": _LOGGER,
    "ExternalTermination": "also ends a pause or a wait for a person",
    "GraphFlow": "honours a node's activation, and checks for termination on every parallel reply",
    "HttpTool": "escapes the arguments in its path, and raises for any status but 2xx",
    "LocalCommandLineCodeExecutor": "passes on few environment variables, and leaves no process running",
    "MagenticOne": "runs code in a sandbox unless you give it an executor",
    "MagenticOneCoderAgent": "has greenroom's own prompt, and honours the settings that it is given",
    "MagenticOneGroupChat": "counts rounds and stalls from 0 for each task",
    "MessageFilterAgent": "keeps messages in the order in which they were said",
    "MultimodalWebSurfer": "keeps to public addresses, and refuses playwright, context and use_ocr",
    "OllamaChatCompletionClient": "has a context of 8,192 tokens by default, and raises rather than trim",
    "OpenAIAssistantAgent": "uses the Responses API, and refuses the old ids of assistants and threads",
    "OpenAIChatCompletionClient": _CLIENT,
    "SelectorGroupChat": "keeps to its candidates, even when the model gives no usable answer",
    "SingleThreadedAgentRuntime": "cancels the handler of a cancelled request",
    "TRACE_LOGGER_NAME": _LOGGER,
    "TeamTool": _INNER,
    "TextMentionTermination": "ignores a model's thoughts",
    "TokenLimitedChatCompletionContext": "counts the system message and tools too, and keeps the task",
    "VideoSurfer": "keeps to the files under its base_path",
}
METHOD_NOTES = {
    "load_component": "runs no code and imports no module that a config names, unless trusted=True",
    "pause": "also holds a team at its next turn boundary",
}

AUTOGEN = re.compile(r"autogen(_core|_agentchat|_ext|studio)?(\.\w+)*")


def homes(module: str) -> list[str]:
    """The greenroom modules that take the place of an AutoGen module, or of a private part of it."""
    return [f"greenroom.{home}" for home in _HOMES.get(module.partition("._")[0], "").split()]


def exports(home: str) -> list[str]:
    return list(import_module(home).__all__)


def home_of(module: str, name: str) -> str | None:
    return next((home for home in homes(module) if name in exports(home)), None)


def is_module(path: str) -> bool:
    """Whether `path` is an AutoGen module that has a home, or a package above one."""
    return any(f"{module}.".startswith(f"{path}.") for module in _HOMES)


def no_counterpart(path: str) -> str:
    advice = [text for module, text in _INSTEAD.items() if f"{path}.".startswith(f"{module}.")]
    return ": ".join([f"{path} has no counterpart", *advice[-1:]])
