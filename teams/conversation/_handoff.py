"""A person's text as a task, for the command and the host, whose callers need not know who had the turn."""

from greenroom.agents.messages import BaseChatMessage, HandoffMessage, TextMessage
from greenroom.state import TeamParts

from .._team import BaseGroupChat, actors_of
from ..kinds._swarm import Swarm


async def as_reply(task: BaseChatMessage, team: BaseGroupChat) -> BaseChatMessage:
    """If a Swarm has handed off to someone outside it, their task goes back to whoever did so."""
    if not (isinstance(team, Swarm) and isinstance(task, TextMessage)):
        return task
    parts = TeamParts.split(await actors_of(team).snapshot())
    holder = parts.manager["current_speaker"]
    if holder in parts.participants:
        return task
    thread = reversed(parts.manager["message_thread"].items)
    giver = next(message.source for message in thread if getattr(message, "target", None) == holder)
    return HandoffMessage(source=holder, target=giver, content=task.content, metadata=task.metadata)
