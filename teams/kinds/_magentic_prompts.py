"""What Magentic-One's orchestrator asks its model, and how it reads the answer."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, create_model

FACTS = """You lead a team, which has this task:

{task}

Before any work starts, write a short fact sheet under four headings, and nothing else:
1. Given in the task
2. To look up, and where
3. To work out
4. Guesses"""

PLAN = """Your team:

{team}

Write a short plan for the task, as a list of steps. Leave out any member who is not needed."""

NEW_FACTS = """The work on this task has stalled:

{task}

Rewrite the fact sheet with what the team has learned. Correct what proved wrong, and add a new guess.

{facts}"""

NEW_PLAN = """Say in a sentence what went wrong. Then write a short new plan that avoids it, for this team:

{team}"""

BRIEF = """Our task:
{task}

Our team:
{team}

What we know:
{facts}

Our plan:
{plan}"""

PROGRESS = """Judge the work so far on this task:

{task}

The team:

{team}

Reply with one JSON object, and nothing else. Give each reason before its answer.
{{
  "is_request_satisfied": {{"reason": text, "answer": true only if the whole task is done}},
  "is_in_loop": {{"reason": text, "answer": true if the same requests or replies keep coming}},
  "is_progress_being_made": {{"reason": text, "answer": true if work has just begun or is getting on}},
  "next_speaker": {{"reason": text, "answer": one of {names}}},
  "instruction_or_question": {{"reason": text, "answer": what to tell that member, with all they need}}
}}"""

FINAL_ANSWER = """The work on this task is over:

{task}

From the conversation above, write the final answer to the person who asked. Say so if it is incomplete."""


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Verdict(_Part):
    reason: str
    answer: bool


class Choice(_Part):
    reason: str
    answer: str | None


class Ledger(_Part):
    is_request_satisfied: Verdict
    is_in_loop: Verdict
    is_progress_being_made: Verdict
    next_speaker: Choice
    instruction_or_question: Choice


@lru_cache(maxsize=128)
def ledger_schema(names: tuple[str, ...]) -> type[Ledger]:
    """A ledger that can name only these speakers, for a model with structured output."""
    one_of: Any = Literal[names]
    speaker = create_model("Speaker", __base__=Choice, answer=one_of)
    instruction = create_model("Instruction", __base__=Choice, answer=str)
    return create_model("Ledger", __base__=Ledger, next_speaker=speaker, instruction_or_question=instruction)


def read_ledger(reply: str, names: Sequence[str]) -> Ledger:
    """The ledger in `reply`, whatever text is around it. Raises `ValueError` if there is none to act on."""
    keys = "|".join(Ledger.model_fields)
    opening = re.search(rf'{{\s*"(?:{keys})"', reply)
    data, _ = json.JSONDecoder().raw_decode(reply, opening.start() if opening else max(reply.find("{"), 0))
    ledger = Ledger.model_validate(data)
    if len(names) == 1:
        ledger.next_speaker.answer = names[0]
    if not ledger.is_request_satisfied.answer and ledger.next_speaker.answer not in names:
        raise ValueError(f"next_speaker must be one of {list(names)}")
    return ledger
