from collections.abc import Iterable
from typing import Any

from greenroom.agents.messages import AnyMessage, BaseChatMessage, MessageFactory
from greenroom.state import History, StateError, thaw, upgrade_messages


class MessageTypes(MessageFactory):
    """The message types of one team. A message of another type is refused, since it could not be loaded."""

    def __init__(self, kinds: Iterable[type[AnyMessage]]) -> None:
        super().__init__()
        self.custom = [kind for kind in dict.fromkeys(kinds) if not self.is_registered(kind)]
        for kind in self.custom:
            if not self.is_registered(kind):
                self.register(kind)

    def check(self, messages: Iterable[AnyMessage]) -> None:
        for message in messages:
            if not self.is_registered(type(message)):
                name = type(message).__name__
                raise ValueError(f"Message type {name} is not registered. Add it to custom_message_types.")

    def load(self, dumps: Iterable[Any], *, chat_only: bool = False) -> list[Any]:
        if type(dumps) is History:
            if all(self._types.get(kind.__name__) is kind for kind in set(map(type, dumps))):
                return list(dumps)
            dumps = thaw(dumps)
        messages: list[AnyMessage] = []
        try:
            for dump in upgrade_messages(dumps):
                message = self.create(dump)
                if chat_only and not isinstance(message, BaseChatMessage):
                    raise ValueError(f"expected a chat message, found {type(message).__name__}")
                messages.append(message)
        except Exception:
            with StateError.at(len(messages)):
                raise
        return messages
