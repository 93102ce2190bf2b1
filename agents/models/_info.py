"""What a model can do."""

import re
from typing import TYPE_CHECKING, NotRequired, TypeAlias

from typing_extensions import TypedDict

if TYPE_CHECKING:
    from ._profiles import Profile


class ModelFamily:
    """Names for `ModelInfo["family"]`. Any other string is allowed too."""

    ANY: TypeAlias = str

    GPT_5 = "gpt-5"
    GPT_45 = "gpt-45"
    GPT_41 = "gpt-41"
    GPT_4O = "gpt-4o"
    GPT_4 = "gpt-4"
    GPT_35 = "gpt-35"
    O1 = "o1"
    O3 = "o3"
    O4 = "o4"
    R1 = "r1"
    GEMINI_1_5_FLASH = "gemini-1.5-flash"
    GEMINI_1_5_PRO = "gemini-1.5-pro"
    GEMINI_2_0_FLASH = "gemini-2.0-flash"
    GEMINI_2_5_FLASH = "gemini-2.5-flash"
    GEMINI_2_5_PRO = "gemini-2.5-pro"
    CLAUDE_3_HAIKU = "claude-3-haiku"
    CLAUDE_3_SONNET = "claude-3-sonnet"
    CLAUDE_3_OPUS = "claude-3-opus"
    CLAUDE_3_5_HAIKU = "claude-3-5-haiku"
    CLAUDE_3_5_SONNET = "claude-3-5-sonnet"
    CLAUDE_3_7_SONNET = "claude-3-7-sonnet"
    CLAUDE_4_OPUS = "claude-4-opus"
    CLAUDE_4_SONNET = "claude-4-sonnet"
    LLAMA_3_3_8B = "llama-3.3-8b"
    LLAMA_3_3_70B = "llama-3.3-70b"
    LLAMA_4_SCOUT = "llama-4-scout"
    LLAMA_4_MAVERICK = "llama-4-maverick"
    CODESRAL = "codestral"  # AutoGen's spelling, here and on the next line
    OPEN_CODESRAL_MAMBA = "open-codestral-mamba"
    MISTRAL = "mistral"
    MINISTRAL = "ministral"
    PIXTRAL = "pixtral"
    UNKNOWN = "unknown"

    @staticmethod
    def is_openai(family: str) -> bool:
        return family.startswith(("gpt-", "o1", "o3", "o4"))

    @staticmethod
    def is_claude(family: str) -> bool:
        return family.startswith("claude-")

    @staticmethod
    def is_gemini(family: str) -> bool:
        return family.startswith("gemini-")

    @staticmethod
    def is_llama(family: str) -> bool:
        return family.startswith("llama-")

    @staticmethod
    def is_mistral(family: str) -> bool:
        return family.startswith(("mistral", "ministral", "pixtral", "codestral", "open-codestral"))


class ModelCapabilities(TypedDict):
    """The older, shorter form of `ModelInfo`."""

    vision: bool
    function_calling: bool
    json_output: bool


class ModelInfo(ModelCapabilities):
    """What a model can do. Agents read it to decide what to send.

    By default, these models are known not to see: older GPT models, `o1-mini`, `o3-mini`, `gpt-oss`,
    Codestral, and DeepSeek's chat and reasoner models. Older GPT and Claude models, and DeepSeek's server,
    are known to take no schema. A client remembers what its server has refused. If a server refuses a history
    of tool calls with no tools defined, the request names those tools and forbids them.
    """

    family: str
    structured_output: bool
    multiple_system_messages: NotRequired[bool | None]


def validate_model_info(model_info: ModelInfo) -> None:
    """Raise ValueError if a required key is missing. Older programs omit `structured_output`, and may."""
    missing = ModelInfo.__required_keys__ - {"structured_output", *model_info}
    if missing:
        raise ValueError(f"model_info lacks the required keys: {', '.join(sorted(missing))}.")


def checked(model_info: ModelInfo) -> ModelInfo:
    """A validated copy that has every required key."""
    validate_model_info(model_info)
    return {**model_info, "structured_output": model_info.get("structured_output", False)}


def assumed_info(model: str, profile: "Profile") -> ModelInfo:
    """The info for a model known only by name: it can do whatever its profile does not rule out."""
    name = model.lower()
    # The leftmost family in the name wins, as R1 does in "deepseek-r1-distill-llama-3.3-70b".
    families = {
        value.replace(".", ""): value
        for key, value in vars(ModelFamily).items()
        if key.isupper() and key != "ANY"
    }
    found = re.search(rf"\b({'|'.join(families)})\b", name.replace(".", ""))
    is_own_family = ModelFamily.is_claude(name) or ModelFamily.is_gemini(name)
    return ModelInfo(
        vision="images" not in profile.refuses,
        function_calling=True,
        json_output="json_mode" not in profile.refuses,
        structured_output="schemas" not in profile.refuses,
        family=families[found[1]] if found else name if is_own_family else ModelFamily.UNKNOWN,
        multiple_system_messages=not profile.one_system_message,
    )
