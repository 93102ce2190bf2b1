"""Turns the configs of AutoGen 0.4 to 0.7 into ours, one component at a time."""

from collections.abc import Callable
from typing import Any

from ._model import ComponentModel, ConfigError
from ._names import built_in

Config = dict[str, Any]

_PACKAGES = ("autogen_core.", "autogen_agentchat.", "autogen_ext.")
_SHORT_NAMES = {
    "OpenAIChatCompletionClient": "OpenAIChatCompletionClient",
    "openai_chat_completion_client": "OpenAIChatCompletionClient",
    "AzureOpenAIChatCompletionClient": "AzureOpenAIChatCompletionClient",
    "azure_openai_chat_completion_client": "AzureOpenAIChatCompletionClient",
}
_SAME_CONFIG = {"MagenticOneCoderAgent": "AssistantAgent"}
_NEWEST = {"AssistantAgent": 2}

# AutoGen leaves None out of a config, even where the constructor's default is something else.
_NONE_IF_ABSENT = {
    "AssistantAgent": ["system_message"],
    "CodeExecutorAgent": ["system_message"],
    "MagenticOneGroupChat": ["max_turns"],
}


def translate(model: ComponentModel) -> ComponentModel:
    """A config that is not AutoGen's is returned as it is."""
    if model.provider not in _SHORT_NAMES and not model.provider.startswith(_PACKAGES):
        return model
    name = _SHORT_NAMES.get(model.provider) or model.provider.rpartition(".")[2]
    if not (provider := built_in(name)):
        raise ConfigError(f"greenroom has no counterpart of {model.provider!r}", "provider")
    name = _SAME_CONFIG.get(name, name)
    version, newest = max(model.version or 0, model.component_version or 0), _NEWEST.get(name, 1)
    if version > newest:
        raise ConfigError(f"{version} is newer than version {newest} of AutoGen's {name}", "version")
    given = {key: value for key, value in model.config.items() if value is not None}
    config = dict.fromkeys(_NONE_IF_ABSENT.get(name, ())) | given
    if edit := _EDITS.get(name):
        with ConfigError.at("config"):
            edit(config)
    return ComponentModel(provider=provider, config=config)


def _assistant(config: Config) -> None:
    if factory := config.pop("structured_message_factory", None):
        output = factory["config"]
        config["output_content_type"] = {"json_schema": output["json_schema"]}
        config["output_content_type_format"] = output.get("format_string")


def _function_tool(config: Config) -> None:
    config.pop("has_cancellation_support", None)  # the signature says so
    imports = "".join(f"{_import(each)}\n" for each in config.get("global_imports", ()))
    config["func"] = {"source_code": imports + config.pop("source_code")}


def _import(spec: Any) -> str:
    if not (isinstance(spec, dict) and "module" in spec):
        return f"import {_alias(spec)}"
    lines = []
    for each in spec["imports"]:
        ours = f"{spec['module']}.".startswith(_PACKAGES) and built_in(_alias(each).partition(" ")[0])
        lines.append(f"from {ours.rpartition('.')[0] if ours else spec['module']} import {_alias(each)}")
    return "\n".join(lines)


def _alias(spec: Any) -> str:
    return spec if isinstance(spec, str) else f"{spec['name']} as {spec['alias']}"


def _anthropic(config: Config) -> None:
    if config.get("temperature") == 1:  # AutoGen writes this default out, and newer models refuse the field
        del config["temperature"]


def _code_tool(config: Config) -> None:
    config.pop("description", None)  # a constant, which its constructor does not take


def _hosted_agent(config: Config) -> None:
    import openai

    try:
        config["client"] = openai.AsyncOpenAI()  # AutoGen's config says nothing of it
    except openai.OpenAIError as error:
        raise ConfigError(f"this agent's client is made from the environment: {error}") from error


_EDITS: dict[str, Callable[[Config], None]] = {
    "AnthropicChatCompletionClient": _anthropic,
    "AssistantAgent": _assistant,
    "FunctionTool": _function_tool,
    "OpenAIAgent": _hosted_agent,
    "PythonCodeExecutionTool": _code_tool,
}
