"""What Open WebUI sends to a model besides the words of its users."""

from collections.abc import Mapping, Sequence

TASK_HEADER = "X-OpenWebUI-Task"
"""An administrator sets this to `{{TASK}}`, which Open WebUI leaves empty for a person's message."""


def is_housekeeping(headers: Mapping[str, str], texts: Sequence[str]) -> bool:
    """Whether a request asks for a chat's title, tags, follow-ups or search queries, and is no one's task.

    Without the header, it is known by what the default prompts for those have in common. The default prompt
    for an attached file opens in the same way, but has a `<context>` where they have the history.
    """
    if headers.get(TASK_HEADER):
        return True
    prompt = texts[0].partition("\n<context>\n")[0] if len(texts) == 1 else ""
    return prompt.startswith("### Task:\n") and "\n<chat_history>\n" in prompt


def as_typed(text: str) -> str:
    """A message without what is put before it when a chat has files: their list, and passages from them.

    The passages go before the newest message only, even if that is a yes, and are not kept in the history.
    """
    for tag in "</context>", "</attached_files>":
        if tag in text:
            text = text.rpartition(tag)[2].lstrip()
    return text
