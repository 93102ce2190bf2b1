"""Saved state, component configs, and the journal that keeps a conversation."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._context import current_context
from ._errors import (
    AlreadyAnsweredError,
    Cancelled,
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    DamagedJournalError,
    DivergenceError,
    NotWaitingError,
    OpenTurnError,
    ReplayError,
    RerunError,
    StateError,
    StoreError,
    UnknownConversationError,
    UnknownOutcomeError,
)
from ._snapshot import History, Snapshot, Snapshotted, snapshot_of, thaw
from ._upgrades import upgrade_messages
from .steps import _outbox  # noqa: F401 - it gives scopes their outbox
from .steps._ask import Answered, Approval, Ask, Suspended
from .steps._functions import idempotency_key, step
from .steps._limit import Limit
from .steps._recorder import Recorder
from .steps._scope import Scope
from .steps._signals import now, patched, sleep, wait_for, wait_for_approval
from .steps._step import Step
from .steps._values import dump_value, load_value
from .steps._workflow import workflow

if TYPE_CHECKING:
    from ._compare import difference
    from ._files import read_file
    from ._shapes import (
        AssistantAgentState,
        BaseGroupChatManagerState,
        BaseState,
        ChatAgentContainerState,
        GraphManagerState,
        MagenticOneOrchestratorState,
        RoundRobinManagerState,
        SelectorManagerState,
        SocietyOfMindAgentState,
        SwarmManagerState,
        TeamState,
    )
    from ._team_parts import TeamParts
    from .actors._actor import Actor
    from .actors._calls import Call, handler, query
    from .actors._check import ActorCheck, check_actors
    from .components._base import (
        Component,
        ComponentBase,
        ComponentFromConfig,
        ComponentLoader,
        ComponentSchemaType,
        ComponentToConfig,
        is_component_class,
        is_component_instance,
    )
    from .components._model import ComponentModel, ComponentType, ConfigError
    from .journal._head import Status
    from .journal._overview import Overview
    from .journal._playback import Playback
    from .journal._recording import Recording, Shown
    from .journal._writer import Journal
    from .stores._actor_views import (
        ActorCount,
        ActorStatus,
        ActorSummary,
        RecordedMessage,
        RecordedStep,
        RecordedWait,
        StoredActor,
        StoredAsk,
        StoredDeadLetter,
        StoredSchedule,
        StoredValue,
        WaitingMessage,
    )
    from .stores._errors import UnstorableError
    from .stores._limits import LimitUse, Share
    from .stores._listing import ConversationSummary
    from .stores._store import Store, open_store
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        ".components._base",
        ".components._model",
        "._shapes",
        "._team_parts",
        "._compare",
        ".journal._playback",
        ".journal._recording",
        ".journal._writer",
        ".stores._errors",
        ".stores._actor_views",
        ".stores._limits",
        ".actors._check",
        # Actors need no journal, and the steps have a `Call` of their own.
        Actor=".actors._actor",
        Call=".actors._calls",
        handler=".actors._calls",
        query=".actors._calls",
        # What reads a store has no need of pydantic, which the first modules above load.
        ConversationSummary=".stores._listing",
        Recording=".journal._recording",
        Status=".journal._head",
        Store=".stores._store",
        open_store=".stores._store",
        read_file="._files",
    )

__all__ = [
    "Actor",
    "ActorCheck",
    "ActorCount",
    "ActorStatus",
    "ActorSummary",
    "AlreadyAnsweredError",
    "Answered",
    "Approval",
    "Ask",
    "AssistantAgentState",
    "BaseGroupChatManagerState",
    "BaseState",
    "Call",
    "Cancelled",
    "ChatAgentContainerState",
    "Component",
    "ComponentBase",
    "ComponentFromConfig",
    "ComponentLoader",
    "ComponentModel",
    "ComponentSchemaType",
    "ComponentToConfig",
    "ComponentType",
    "ConfigError",
    "ConversationBusyError",
    "ConversationError",
    "ConversationExistsError",
    "ConversationSummary",
    "DamagedJournalError",
    "DivergenceError",
    "GraphManagerState",
    "History",
    "Journal",
    "Limit",
    "LimitUse",
    "MagenticOneOrchestratorState",
    "NotWaitingError",
    "OpenTurnError",
    "Overview",
    "Playback",
    "RecordedMessage",
    "RecordedStep",
    "RecordedWait",
    "Recorder",
    "Recording",
    "ReplayError",
    "RerunError",
    "RoundRobinManagerState",
    "Scope",
    "SelectorManagerState",
    "Share",
    "Shown",
    "Snapshot",
    "Snapshotted",
    "SocietyOfMindAgentState",
    "StateError",
    "Status",
    "Step",
    "Store",
    "StoreError",
    "StoredActor",
    "StoredAsk",
    "StoredDeadLetter",
    "StoredSchedule",
    "StoredValue",
    "Suspended",
    "SwarmManagerState",
    "TeamParts",
    "TeamState",
    "UnknownConversationError",
    "UnknownOutcomeError",
    "UnstorableError",
    "WaitingMessage",
    "check_actors",
    "current_context",
    "difference",
    "dump_value",
    "handler",
    "idempotency_key",
    "is_component_class",
    "is_component_instance",
    "load_value",
    "now",
    "open_store",
    "patched",
    "query",
    "read_file",
    "sleep",
    "snapshot_of",
    "step",
    "thaw",
    "upgrade_messages",
    "wait_for",
    "wait_for_approval",
    "workflow",
]
