"""Saved state, and the journal that keeps a conversation."""

from ._errors import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    DamagedJournalError,
    DivergenceError,
    OpenTurnError,
    ReplayError,
    StateError,
    StoreError,
    UnknownConversationError,
)
from ._keys import TeamParts
from ._scope import Scope
from ._shapes import (
    AssistantAgentState,
    BaseGroupChatManagerState,
    BaseState,
    ChatAgentContainerState,
    MagenticOneOrchestratorState,
    RoundRobinManagerState,
    SelectorManagerState,
    SocietyOfMindAgentState,
    SwarmManagerState,
    TeamState,
)
from ._snapshot import History, Snapshot, Snapshotted, snapshot_of, thaw
from ._steps import Ask, Recorder, Step, Suspended, idempotency_key, step
from ._upgrades import upgrade_messages

__all__ = [
    "AlreadyAnsweredError",
    "Ask",
    "AssistantAgentState",
    "BaseGroupChatManagerState",
    "BaseState",
    "ChatAgentContainerState",
    "ConversationBusyError",
    "ConversationError",
    "DamagedJournalError",
    "DivergenceError",
    "History",
    "MagenticOneOrchestratorState",
    "OpenTurnError",
    "Recorder",
    "ReplayError",
    "RoundRobinManagerState",
    "Scope",
    "SelectorManagerState",
    "Snapshot",
    "Snapshotted",
    "SocietyOfMindAgentState",
    "StateError",
    "Step",
    "StoreError",
    "Suspended",
    "SwarmManagerState",
    "TeamParts",
    "TeamState",
    "UnknownConversationError",
    "idempotency_key",
    "snapshot_of",
    "step",
    "thaw",
    "upgrade_messages",
]
