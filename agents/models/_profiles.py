"""What each provider needs, in one table."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

Feature = Literal["images", "schemas", "json_mode", "forced_tools", "prefill", "bare_tool_history"]


@dataclass(frozen=True)
class Profile:
    """How a model and its server differ from OpenAI's."""

    refuses: frozenset[Feature] = frozenset()
    """What the model does not take. Prefill is ending on an assistant's message."""
    context_window: int = 128_000
    """For a model whose window is not in the price table."""
    one_system_message: bool = False
    """The server takes one, at the start."""
    name_field: Literal["read", "ignored", "refused"] = "read"
    blank_text: Literal["keep", "drop", "pad"] = "keep"
    call_id: str | None = None
    """The pattern of a tool call's id, for a server that also wants no two alike."""
    reasoning: Literal["as_sent", "always", "never"] = "as_sent"
    """When the model's reasoning goes back with its earlier replies."""
    signs_calls: bool = False
    """The server refuses a tool call in the history that does not have its thought signature."""
    plain_argument_names: bool = False
    """The server refuses a tool that has an argument with a name such as `$filter`."""
    drops_pictures: bool = False
    """The server answers without them if its model can't see. It has Ollama's way to ask whether it can."""
    takes_sampling: bool = True
    """Whether `temperature`, `top_p` and `top_k` can be set at all."""
    maker: tuple[str, str] | None = None
    """The variable for the key, and the address, of the maker's own Chat Completions server."""


# Each pattern is searched for in "model=... family=... server=... api=...". Every row that matches applies,
# in order, and `refuses` adds up.
_ROWS: dict[str, dict[str, Any]] = {
    # OpenAI
    r"model=gpt-3\.?5": {"refuses": {"images", "schemas"}, "context_window": 16_385},
    r"model=gpt-4(-0314|-0613)? ": {"refuses": {"images", "schemas", "json_mode"}, "context_window": 8_192},
    r"model=gpt-4-(turbo|\d{4})-preview": {"refuses": {"images"}},
    r"model=(gpt-4-(turbo|\d{4})|gpt-4o-2024-05-13|chatgpt-4o)": {"refuses": {"schemas"}},
    r"model=o1-(mini|preview)": {"refuses": {"images", "schemas", "json_mode"}},
    r"model=\S*(o3-mini|gpt-oss)": {"refuses": {"images"}},
    # Anthropic
    r"(model|family)=\S*claude|api=anthropic": {
        "refuses": {"prefill", "json_mode"},
        "context_window": 200_000,
        "one_system_message": True,
        "name_field": "ignored",
        "blank_text": "drop",
        "call_id": r"[A-Za-z0-9_-]+",
        "plain_argument_names": True,
    },
    r"model=\S*claude-(opus-4-[7-9]|[a-z]+-[5-9])": {"takes_sampling": False},
    r"model=claude-": {"maker": ("ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/")},
    r"model=\S*claude-(3|(opus|sonnet)-4(-0|-2025|\s))": {"refuses": {"schemas"}},
    r"model=\S*claude-((opus|sonnet)-5-[5-9]|fable-5-[1-9])": {"refuses": {"forced_tools"}},
    r"server=https://api\.anthropic\.com\S* api=openai": {"refuses": {"schemas"}},
    # Google
    r"(model|family)=\S*gemini-": {"one_system_message": True, "blank_text": "pad"},
    r"(model|family)=\S*gemini-(?![12]\b)": {"signs_calls": True},
    r"model=\S*gemini-(2\.5|[3-9][\d.]*)-pro": {"context_window": 1_000_000},
    r"model=gemini-": {
        "maker": ("GEMINI_API_KEY", "https://generativelanguage.googleapis.com/v1beta/openai/")
    },
    # Mistral
    r"(model|family)=\S*(mi[sx]|minis|magis|pix|codes|devs)tral|server=https://api\.mistral\.ai": {
        "refuses": {"prefill"},
        "one_system_message": True,
        "name_field": "refused",
        "blank_text": "drop",
        "call_id": r"[A-Za-z0-9]{9}",
        "reasoning": "never",
    },
    r"model=\S*codestral": {"refuses": {"images"}},
    # DeepSeek
    r"model=deepseek-(v\d|chat|reasoner)|server=https://api\.deepseek\.com": {"reasoning": "always"},
    r"model=deepseek-(chat|reasoner) ": {"refuses": {"images"}},
    r"server=https://api\.deepseek\.com": {"refuses": {"schemas"}},
    # Servers that fill in a chat template. Ollama is also known by its port, and by a tag as in "qwen3:8b".
    r"api=(ollama|local)|server=\S*(:11434|//ollama\.com)|model=[\w.-]+:[\w.-]+ ": {
        "refuses": {"prefill"},
        "name_field": "ignored",
    },
    r"api=ollama|server=\S*(:11434|//ollama\.com)": {"refuses": {"forced_tools"}, "drops_pictures": True},
}


def profile_for(model: str, family: str = "", server: str | None = None, api: str = "openai") -> Profile:
    subject = f"model={model} family={family} server={server} api={api}".lower()
    profile = Profile()
    for pattern, row in _ROWS.items():
        if re.search(pattern, subject):
            refuses = profile.refuses.union(row.get("refuses", ()))
            profile = replace(replace(profile, **row), refuses=refuses)
    return profile
