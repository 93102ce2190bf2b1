"""Who a request is from, and what it may do to a conversation."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from secrets import token_hex
from typing import Any, Literal, get_args

from fastapi import HTTPException, Request

from greenroom.state import Store, UnknownConversationError
from greenroom.teams._internal import NOBODY

Action = Literal[
    "read",
    "send",
    "answer",
    "approve",
    "signal",
    "cancel",
    "fork",
    "replay",
    "rerun",
    "inspect",
    "label",
    "delete",
]
ActorAction = Literal[
    "read_actor",
    "inspect_actor",
    "retry_actor",
    "give_up_actor",
    "cancel_actor",
    "signal_actor",
    "answer_actor",
    "delete_actor",
]
Authorize = Callable[..., bool | Awaitable[bool]]


class _Anyone(Enum):
    ANY_OWNER = "any owner"


ANY_OWNER = _Anyone.ANY_OWNER
"""What `owner=` gives for an operator, who may use every owner's conversations and actors."""

Owner = str | _Anyone | None


@dataclass(frozen=True, slots=True)
class Policy:
    """The functions that `create_app` was given. Each takes the request, and may be async."""

    authorize: Authorize | None = None
    owner: Callable[[Request], Owner | Awaitable[Owner]] | None = None
    context: Callable[[Request], Mapping[str, Any] | Awaitable[Mapping[str, Any]]] | None = None
    user: Callable[[Request], str | Awaitable[str | None] | None] | None = None
    new_id: Callable[[Request], str | Awaitable[str]] | None = None

    @property
    def takes_action(self) -> bool:
        """A third parameter with a default may be the function's own business, unless it is named so."""
        third = [*inspect.signature(self.authorize).parameters.values()][2:3] if self.authorize else []
        return any(each.name == "action" or _is_required(each) for each in third)


class Access:
    """One request's."""

    def __init__(
        self, request: Request, policy: Policy, takes_action: bool, store: Store, owner: Owner
    ) -> None:
        self.owner = owner
        self._request, self._policy, self._takes_action, self._store = request, policy, takes_action, store

    @classmethod
    async def of(cls, request: Request, policy: Policy, takes_action: bool, store: Store) -> "Access":
        owner = ANY_OWNER if policy.owner is None else await _called(policy.owner, request)
        return cls(request, policy, takes_action, store, owner)

    @property
    def named_owner(self) -> str | None:
        return self.owner if isinstance(self.owner, str) else None

    async def context(self) -> Mapping[str, Any] | None:
        return await _called(self._policy.context, self._request) if self._policy.context else None

    async def user(self, claimed: str | None) -> str | None:
        """Who answers. What the request says of that counts only if the app has no way to know."""
        return await _called(self._policy.user, self._request) if self._policy.user else claimed

    @property
    def knows_user(self) -> bool:
        return self._policy.user is not None

    async def new_id(self) -> str:
        return await _called(self._policy.new_id, self._request) if self._policy.new_id else token_hex(4)

    @property
    def reaches_actors(self) -> bool:
        """An `authorize` with no action could not tell an actor from a conversation.

        An actor with no owner is the app's own, so a request with no owner does not reach it.
        """
        return self.owner is not None and (self._policy.authorize is None or self._takes_action)

    @property
    def sees_limits(self) -> bool:
        """A limit names the work of every owner."""
        return self.owner is ANY_OWNER and self.reaches_actors

    @property
    def asks_about_each(self) -> bool:
        """Whether the store may hold what this request's owner has, and yet it may not see."""
        return self._policy.authorize is not None

    async def may_use_actor(self, id: str, action: ActorAction) -> bool:
        return self.reaches_actors and await self.is_authorized(id, action)

    @property
    def sender(self) -> Any:
        """The owner for `TeamHost.send`, which checks it against the conversation that it then finds."""
        return NOBODY if self.owner is None else self.named_owner

    async def require(self, id: str, action: Action, *, may_be_new: bool = False) -> None:
        """Whoever passes `may_be_new` must check the owner of any conversation that it goes on to find."""
        is_authorized = await self.is_authorized(id, action)
        may_read = is_authorized or (
            action != "read" and self._takes_action and await self.is_authorized(id, "read")
        )
        # The owner last, since the id may change hands while `authorize` is awaited.
        if not (may_read and await self._is_owners(id, may_be_new)):
            raise UnknownConversationError(f"There is no conversation {id!r}")  # as if it did not exist
        if not is_authorized:
            raise HTTPException(403, f"You may read this conversation, but not {action} in it")
        if action == "inspect" and self._policy.authorize and not self._takes_action:
            # Its users may be customers, and a system message is the app's own.
            raise HTTPException(403, "Prompts are shown only if `authorize` takes the action")

    async def allowed(self, id: str) -> list[Action]:
        """What it may do in a conversation that it may read."""
        actions = [each for each in get_args(Action) if await self.is_authorized(id, each)]
        is_blind = self._policy.authorize and not self._takes_action
        return [each for each in actions if not (each == "inspect" and is_blind)]

    async def may_create(self, id: str) -> bool:
        """An id that it may not even read says nothing, since another id might do."""
        return await self.is_authorized(id, "send") or not await self.is_authorized(id, "read")

    async def may_list(self, id: str, owner: str | None) -> bool:
        return self.owner in (ANY_OWNER, owner) and await self.is_authorized(id, "read")

    async def is_authorized(self, id: str, action: Action | ActorAction | Literal["read_limit"]) -> bool:
        if (authorize := self._policy.authorize) is None:
            return True
        return bool(await _called(authorize, self._request, id, *[action] * self._takes_action))

    async def _is_owners(self, id: str, may_be_new: bool) -> bool:
        try:
            return self.owner is ANY_OWNER or (await self._store.overview(id)).owner == self.owner
        except UnknownConversationError:
            return may_be_new


async def _called(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def _is_required(parameter: inspect.Parameter) -> bool:
    positional = (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return parameter.kind in positional and parameter.default is parameter.empty
