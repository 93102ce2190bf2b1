import random

import pytest

from greenroom.agents.context import (
    BufferedChatCompletionContext,
    HeadAndTailChatCompletionContext,
    TokenLimitedChatCompletionContext,
    UnboundedChatCompletionContext,
)
from greenroom.agents.models import (
    AssistantMessage,
    ContextOverflowError,
    FunctionCall,
    FunctionExecutionResultMessage,
    UserMessage,
)
from support.chat import Model, through_json
from support.model_calls import answered


class OneTokenEach(Model):
    def count_tokens(self, messages, *, tools=()):
        return len(messages)


def text(n):
    return UserMessage(content=str(n), source="user")


def history(rng):
    messages = []
    for n in range(rng.randrange(12)):
        messages += answered([FunctionCall(str(n), "{}", "f")], str(n)) if rng.random() < 0.5 else [text(n)]
    return messages


def is_call(message):
    return isinstance(message, AssistantMessage)


async def test_no_context_parts_a_call_from_its_result_or_changes_the_order():
    rng = random.Random(5)
    for _ in range(400):
        messages, size = history(rng), rng.randint(1, 9)
        for context in (
            UnboundedChatCompletionContext(),
            BufferedChatCompletionContext(size),
            HeadAndTailChatCompletionContext(size, rng.randint(1, 9)),
            TokenLimitedChatCompletionContext(OneTokenEach(), token_limit=size),
        ):
            await context.load_state(
                through_json(await UnboundedChatCompletionContext(messages).save_state())
            )
            try:
                shown = await context.get_messages()
            except ContextOverflowError:
                assert size < 3  # a task, a call and its result
                continue
            kept = [messages.index(message) for message in shown if message in messages]
            assert kept == sorted(set(kept))
            for at in kept:
                assert not is_call(messages[at]) or at + 1 in kept
                assert not isinstance(messages[at], FunctionExecutionResultMessage) or at - 1 in kept
            for gap in (message for message in shown if message not in messages):
                assert gap.content == f"Skipped {len(messages) - len(kept)} messages."
            if isinstance(context, TokenLimitedChatCompletionContext):
                assert len(shown) <= size
            assert not messages or shown[-1] == messages[-1]
            assert len((await context.save_state())["messages"]) == len(messages)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda m: BufferedChatCompletionContext(2, m), ["4", "5"]),
        (lambda m: HeadAndTailChatCompletionContext(1, 2, m), ["0", "Skipped 3 messages.", "4", "5"]),
        (
            lambda m: TokenLimitedChatCompletionContext(Model(), token_limit=3, initial_messages=m),
            ["0", "4", "5"],
        ),
        (lambda m: TokenLimitedChatCompletionContext(Model(), initial_messages=m), list("012345")),
    ],
)
async def test_each_window(build, expected):
    context = build([text(n) for n in range(6)])
    assert [message.content for message in await context.get_messages()] == expected


def test_a_size_must_be_positive():
    with pytest.raises(ValueError, match="buffer_size"):
        BufferedChatCompletionContext(0)
