"""A person's text as a task, for the command and the service, which take nothing but text."""

from greenroom.agents.messages import BaseChatMessage, HandoffMessage, TextMessage
from greenroom.state import Recording, TeamParts


def as_reply(task: TextMessage, recording: Recording) -> BaseChatMessage:
    """If a Swarm has handed off to someone outside it, their task goes back to whoever did so."""
    team = TeamParts.split(recording.peek())
    holder: str = team.manager.get("current_speaker", "")
    if team.manager["type"] != "SwarmManagerState" or holder in team.participants:
        return task
    thread = reversed(team.manager["message_thread"])
    giver = next(message["source"] for message in thread if message.get("target") == holder)
    return HandoffMessage(source=holder, target=giver, content=task.content, metadata=task.metadata)
