"""A person's text as a task, for the command and the service, which take nothing but text."""

from greenroom.agents.messages import BaseChatMessage, HandoffMessage, TextMessage
from greenroom.state import TeamParts
from greenroom.teams import BaseGroupChat, Swarm


async def as_reply(task: TextMessage, team: BaseGroupChat) -> BaseChatMessage:
    """If a Swarm has handed off to someone outside it, their task goes back to whoever did so."""
    if not isinstance(team, Swarm):
        return task
    parts = TeamParts.split(await team.save_state())
    holder = parts.manager["current_speaker"]
    if holder in parts.participants:
        return task
    thread = reversed(parts.manager["message_thread"])
    giver = next(message["source"] for message in thread if message.get("target") == holder)
    return HandoffMessage(source=holder, target=giver, content=task.content, metadata=task.metadata)
