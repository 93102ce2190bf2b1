"""Draws values of nested ordinary types from a seed, the same in any process, and compares them strictly."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, is_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PrivateAttr, RootModel, SecretStr, field_validator

from greenroom.runtime import AgentId

T = TypeVar("T")


class Verdict(Enum):
    ALLOW, BLOCK = "allow", "block"


class Level(IntEnum):
    LOW, HIGH = 1, 2


class Tier(StrEnum):
    GOLD = "gold"


class Right(Flag):
    READ, WRITE = 1, 2


@dataclass(frozen=True, slots=True)
class Deposit:
    cents: int


@dataclass(frozen=True, slots=True)
class Withdrawal:
    cents: int


@dataclass
class Posting:
    entry: Deposit | Withdrawal
    note: Any = None
    number: int = field(init=False, default=0)


@dataclass
class Doubled:
    """Its constructor would change it again."""

    cents: int

    def __post_init__(self):
        self.cents *= 2


@dataclass
class Box(Generic[T]):
    content: T


class Pair(NamedTuple):
    left: Any
    right: Any = None


class Payment(BaseModel):
    cents: int = Field(alias="amount")
    note: Any = None
    audit: str = Field(default="", exclude=True)
    _seen: int = PrivateAttr(default=0)

    @field_validator("cents")
    @classmethod
    def add_fee(cls, cents):
        return cents + 1


class Transfer(Payment):
    model_config = ConfigDict(extra="allow")
    account: str


class Settlement(BaseModel):
    payments: list[Payment]


class Names(RootModel[list[str]]):
    pass


class Text(str):
    pass


def draw(seed):
    """A value, and whether it has a part that must be refused."""
    drawer = _Drawer(random.Random(seed))
    return drawer.value(4), drawer.is_spoilt


class _Drawer:
    def __init__(self, rng):
        self.rng, self.is_spoilt = rng, False

    def key(self, depth=2):
        rng = self.rng
        if depth and rng.random() < 0.2:
            return rng.choice([tuple, frozenset])(self.key(depth - 1) for _ in range(rng.randrange(3)))
        lisbon = ZoneInfo("Europe/Lisbon")
        return rng.choice(
            [
                *(None, True, 2, -(2**70), 1.5, float("inf"), "", "é\0", "$greenroom", b"\xff"),
                *(f"word {rng.randrange(50)}" for _ in range(6)),
                *(Decimal("1.10"), UUID(int=7), Fraction(1, 3), 1 + 2j, timedelta(-1, 1, 1), date.max),
                *(time(1, 2), time(1, 2, tzinfo=UTC), datetime(2031, 1, 2, 3, 4, 5, 6)),
                datetime(2031, 3, 25, 17, tzinfo=lisbon),
                datetime(2031, 10, 26, 1, 30, fold=1, tzinfo=lisbon),
                datetime(2031, 1, 1, tzinfo=timezone(timedelta(hours=-3))),
                *(Verdict.BLOCK, Level.HIGH, Tier.GOLD, Right.READ | Right.WRITE),
                *(Deposit(5), Withdrawal(5), AgentId("a", "1"), Pair(1, "b")),
                *(
                    Path("a/b"),
                    PurePosixPath("/c"),
                    IPv4Address("10.0.0.1"),
                    HttpUrl("https://example.com/a"),
                ),
            ]
        )

    def value(self, depth):
        rng = self.rng
        if rng.random() < 0.02:
            self.is_spoilt = True
            return rng.choice([object(), SecretStr("x"), Text("x"), defaultdict(lambda: 0), len, iter([])])
        if not depth or rng.random() < 0.15:
            return self.key()

        def values():
            return [self.value(depth - 1) for _ in range(rng.randrange(4))]

        def pairs():
            keys = dict.fromkeys(self.key() for _ in range(rng.randrange(4)))
            return {key: self.value(depth - 1) for key in keys}

        def posting():
            made = Posting(rng.choice([Deposit, Withdrawal])(3), self.value(depth - 1))
            made.number = rng.randrange(3)
            return made

        def payment():
            fields = {"amount": 1, "note": self.value(depth - 1), "audit": "checked"}
            made = Transfer(**fields, account="XX", bank="Y") if rng.random() < 0.5 else Payment(**fields)
            made._seen = rng.randrange(3)
            return made

        return rng.choice(
            [
                values,
                pairs,
                posting,
                payment,
                lambda: tuple(values()),
                lambda: deque(values(), rng.choice([None, 9])),
                lambda: {self.key() for _ in range(rng.randrange(5))},
                lambda: OrderedDict(pairs()),
                lambda: defaultdict(list, pairs()),
                lambda: Counter(self.key() for _ in range(4)),
                lambda: bytearray(b"ab"),
                lambda: Doubled(2),
                lambda: Box[int](self.value(depth - 1)),
                lambda: Pair(self.value(depth - 1)),
                lambda: Names(["ann"]),
                lambda: Settlement(payments=[payment() for _ in range(2)]),
            ]
        )()


def anatomy(value):
    """Text that is equal for two values only if they are equal, and of the same types at every depth."""
    kind = type(value)
    if isinstance(value, BaseModel):
        parts = [vars(value), value.__pydantic_extra__, value.__pydantic_private__, value.model_fields_set]
    elif is_dataclass(value):
        parts = [getattr(value, name) for name in value.__dataclass_fields__]
    elif isinstance(value, dict):
        parts = [*value.items(), getattr(value, "default_factory", None)]
    elif isinstance(value, set | frozenset):
        return f"{kind}{sorted(map(anatomy, value))}"
    elif isinstance(value, list | tuple | deque):
        parts = [*value, getattr(value, "maxlen", None)]
    else:
        return f"{kind}{value!r}"
    return f"{kind}({', '.join(map(anatomy, parts))})"
