"""A value comes back equal and of the same types, or is refused when it is sent."""

import os
import subprocess
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field, make_dataclass
from enum import Enum
from pathlib import Path

import msgpack
import pytest
from pydantic import BaseModel, ConfigDict, ImportString, SecretStr, field_serializer, field_validator

from greenroom.agents.messages import MultiModalMessage
from greenroom.agents.models import Image
from greenroom.runtime import (
    AgentId,
    BaseAgent,
    Codec,
    LocalRuntime,
    SerializationError,
    pack,
    try_get_known_serializers_for_type,
    unpack,
)
from greenroom.state import DivergenceError, open_store, step
from support.values import Deposit, Posting, Verdict, Withdrawal, anatomy, draw

SEEDS = 300
A = AgentId("a", "1")
TESTS = Path(__file__).parents[2]

# The first process sends each value, and fails after the step. The second is the retry, and the restart.
KEEPER = """
import asyncio, sys
from greenroom.runtime import AgentId, BaseAgent, LocalRuntime, SerializationError
from greenroom.state import open_store, step
from support.values import anatomy, draw

path, seeds, is_first = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "1"
ran = []

async def echo(value):
    ran.append(value)
    return value

class Keeper(BaseAgent):
    durable, kept = True, None

    async def on_message_impl(self, message, ctx):
        verb, value = message
        if verb == "keep":
            self.kept = value
        elif verb == "echo":
            result = await step("echo", echo, value)
            if is_first:
                raise ConnectionError(anatomy(result))
            return [value, result, self.kept]
        return value

    async def save_state(self):
        return {"kept": self.kept}

    async def load_state(self, state):
        self.kept = state["kept"]

async def check(runtime, seed):
    (value, is_spoilt), id = draw(seed), AgentId("keeper", str(seed))
    try:
        seen = [anatomy(await runtime.send_message(("keep", value), id, message_id="keep"))]
        seen += map(anatomy, await runtime.send_message(("echo", value), id, message_id="echo"))
    except ConnectionError as error:
        seen.append(str(error))
    except SerializationError:
        return "refused" if is_spoilt else f"{seed} was refused"
    return "whole" if set(seen) == {anatomy(value)} and not is_spoilt else f"{seed} came back changed"

async def main():
    async with open_store(path) as store, LocalRuntime(store=store) as runtime:
        await Keeper.register(runtime, "keeper", Keeper)
        print(*await asyncio.gather(*(check(runtime, seed) for seed in range(seeds))), len(ran), sep="\\n")

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_messages_replies_state_and_steps_come_back_whole_under_another_hash_seed(tmp_path):
    expected = ["refused" if draw(seed)[1] else "whole" for seed in range(SEEDS)]
    assert 10 < expected.count("refused") < SEEDS / 3
    for hash_seed, steps_run in ("1", expected.count("whole")), ("2", 0):
        command = [sys.executable, "-c", KEEPER, tmp_path / "values.db", str(SEEDS), hash_seed]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        said = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
        assert said.stdout.splitlines() == [*expected, str(steps_run)], said.stderr


def test_the_comparison_tells_equal_values_of_other_types_apart():
    lookalikes = [1, 1.0, True, (1,), [1], Deposit(1), Withdrawal(1), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    assert len(set(map(anatomy, lookalikes))) == len(lookalikes)


def test_a_refusal_names_the_path_and_the_type():
    with pytest.raises(SerializationError, match=r"dict\['ledger'\]\[1\].note: its type, object,"):
        pack({"ledger": [None, Posting(Deposit(1), object())]})
    with pytest.raises(SerializationError, match=r"Posting.note: a SecretStr is a secret.*inside a step"):
        pack(Posting(Deposit(1), SecretStr("hunter2")))


def test_a_numpy_scalar_becomes_its_number_and_an_array_is_refused():
    np = pytest.importorskip("numpy")  # the run on the newest Python has no extras
    assert anatomy(unpack(pack([np.float32(0.5), np.int64(3), np.True_]))) == anatomy([0.5, 3, True])
    with pytest.raises(SerializationError, match="ndarray"):
        pack(np.zeros(2))


def codec_of(cls):
    codec = Codec()
    codec.add(try_get_known_serializers_for_type(cls))
    return codec


def test_a_type_with_serializers_of_its_own_goes_by_them():
    class Money:
        def __init__(self, cents):
            self.cents = cents

        def __eq__(self, other):
            return self.cents == other.cents

    class Bill(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        total: Money
        _write = field_serializer("total")(lambda total: total.cents)
        _read = field_validator("total", mode="before")(lambda t: Money(t) if isinstance(t, int) else t)

    picture = MultiModalMessage(content=["Look", Image(b"GIF89a...")], source="ann")
    for message in Bill(total=Money(5)), picture:
        codec = codec_of(type(message))
        assert codec.decode(codec.encode(message)) == message
    assert unpack(pack({"sent": picture})) == {"sent": picture}


def test_a_class_is_found_by_its_annotation_after_it_is_renamed_but_never_guessed():
    def version(inner, *others):
        for other in others:
            inner |= other
        return make_dataclass("Post", [("entry", inner)])

    credit, refund = make_dataclass("Credit", [("cents", int)]), make_dataclass("Refund", [("cents", int)])
    old, new = version(Deposit), version(credit)
    assert codec_of(new).decode(codec_of(old).encode(old(Deposit(5)))) == new(credit(5))

    wider = version(Deposit, refund)
    data = codec_of(wider).encode(wider(refund(5))).replace(b"Refund", b"Rebate")
    with pytest.raises(SerializationError, match="Rebate is not loaded"):
        codec_of(old).decode(data)


def test_state_follows_a_class_that_has_gained_or_lost_a_field():
    def stored_as(*fields, **values):
        return pack(make_dataclass("Cart", fields)(**values))

    with_default = stored_as(("items", list), ("coupon", str, ""), items=["tea"])
    with_coupon = stored_as(("items", list), ("coupon", str, ""), items=[], coupon="TEN")
    without_items = stored_as()
    today = make_dataclass("Cart", [("items", list), ("tags", list, field(default_factory=list))])
    pack(today([]))
    assert unpack(with_default) == today(["tea"], [])
    with pytest.raises(SerializationError, match="no field 'coupon'"):
        unpack(with_coupon)
    with pytest.raises(SerializationError, match="lacks the field 'items'"):
        unpack(without_items)


class Plugin(BaseModel):
    target: ImportString


@pytest.mark.parametrize(
    "node",
    [
        {"$greenroom": "pydantic.types:ImportString", "value": '"tabnanny"'},
        {"$greenroom": f"{__name__}:Plugin", "value": '{"target": "tabnanny"}'},
        {"$greenroom": "tabnanny:NannyNag", "shape": "", "value": {}},
        {"$greenroom": "subprocess:Popen", "shape": "", "value": {}},
        {"$greenroom": "collections:defaultdict", "factory": "builtins:exit", "value": []},
    ],
)
def test_stored_data_imports_nothing_and_chooses_no_code(node):
    with pytest.raises(SerializationError):
        unpack(msgpack.packb(node))
    changed = {"$greenroom": f"{__name__}:Plugin", "shape": "other", "value": {"target": "tabnanny"}}
    assert unpack(msgpack.packb(changed)).target == "tabnanny"
    assert "tabnanny" not in sys.modules


class Runner(BaseAgent):
    durable = True
    work = None

    async def on_message_impl(self, message, ctx):
        return await type(self).work(message)


@pytest.fixture
async def ask():
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await Runner.register(runtime, "a", Runner)

        async def ask(work, message="go"):
            Runner.work = work
            return await runtime.send_message(message, A, message_id="m")

        ask.store = store
        yield ask


async def test_the_first_run_gets_copies_and_none_of_its_senders_context(ask):
    user, sent, made, seen = ContextVar("user", default=None), [[1]], [[2]], []

    async def work(message):
        seen.extend([message, await step("make", lambda: made), user.get()])
        return made

    user.set("ann")
    reply = await ask(work, sent)
    assert (seen, reply) == ([sent, made, None], made)
    assert seen[0][0] is not sent[0] and made[0] is not seen[1][0] and made[0] is not reply[0]


async def test_an_argument_that_cannot_be_encoded_is_refused_before_the_step_starts(ask):
    ran = []
    with pytest.raises(SerializationError, match=r"the step 'pay'.*its type, object.*close over a client"):
        await ask(lambda _: step("pay", ran.append, object()))
    assert ran == []


async def test_a_secret_argument_reaches_its_step_and_not_the_record(ask):
    assert (
        await ask(lambda _: step("log in", lambda key: len(key.get_secret_value()), SecretStr("hunter2")))
        == 7
    )
    [recorded] = (await ask.store.actors.read(A)).messages[0].steps
    assert recorded.input == ["**********"]


async def test_a_step_is_not_read_back_for_an_argument_that_only_looks_the_same(ask):
    posted = []

    def posting(entry):
        async def work(_):
            await step("post", posted.append, entry)
            raise ConnectionError

        return work

    with pytest.raises(ConnectionError):
        await ask(posting(Deposit(5)))
    with pytest.raises(DivergenceError, match=r"^a/1, handling the str with the id 'm': .* of other types"):
        await ask(posting(Withdrawal(5)))
    assert posted == [Deposit(5)]


async def test_a_state_can_be_read_where_its_classes_are_not_loaded(tmp_path):
    class Hidden(Enum):
        ONE = 1

    @dataclass
    class Note:
        text: str

    class Keeper(BaseAgent):
        durable = True

        async def on_message_impl(self, message, ctx): ...

        async def save_state(self):
            return {"kept": [Hidden.ONE, Note("hello"), Verdict.BLOCK]}

        async def load_state(self, state): ...

    async with open_store(tmp_path / "a.db") as store, LocalRuntime(store=store) as runtime:
        await Keeper.register(runtime, "a", Keeper)
        await runtime.send_message("go", A)
    command = [sys.executable, "-m", "greenroom", "actors", "a/1", "--json", "--store", tmp_path / "a.db"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert '[{"value":1},{"text":"hello"},{"value":"block"}]' in "".join(said.split())
