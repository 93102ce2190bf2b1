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
from ._steps import Ask, Recorder, Step, Suspended, call_function, idempotency_key, step
from ._upgrades import upgrade_messages
from ._values import dump_value, load_value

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
    "call_function",
    "dump_value",
    "idempotency_key",
    "load_value",
    "snapshot_of",
    "step",
    "thaw",
    "upgrade_messages",
]
