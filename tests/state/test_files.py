"""Reading files that people have edited."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from greenroom.state import DamagedJournalError, StateError, read_file

STATE = {
    "type": "TeamState",
    "agent_states": {"作者": {"notes": ['你好 😀 "a"\n', -1.5e-30, True, False, None], "turns": 12}},
}
TEXT = json.dumps(STATE, indent=2, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "state.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(tmp_path / "state.json")

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        f"\n\n{TEXT}\n\n",
        json.dumps(STATE, indent="\t", sort_keys=True),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "tabs, order and escapes"],
)
def test_another_way_of_saving_reads_the_same(read, content):
    assert read(content) == STATE


@pytest.mark.parametrize("text", [TEXT, json.dumps(STATE)], ids=["as is", "escaped"])
def test_a_file_cut_at_any_byte_is_refused(read, text):
    data = text.encode()
    for length in range(1, len(data)):
        with pytest.raises(StateError, match=r"state\.json: (line \d+, column \d+|this is not UTF-8)"):
            read(data[:length])


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (" \n", "line 2, column 1: not valid JSON: Expecting value"),
        (TEXT.replace('State",', 'State"'), "line 3, column 3: not valid JSON: Expecting ','"),
        (repr(STATE), "line 1, column 2: not valid JSON"),
        (TEXT + TEXT, "not valid JSON: Extra data"),
        (TEXT.replace("12", '12, "turns": 13'), "agent_states.作者.turns: this key appears twice"),
        ('{"type": 1, "type": 2}', "type: this key appears twice"),
        (TEXT.encode("gb18030"), "this is not UTF-8"),
        ("[]", "expected a JSON object at the top level, found a list"),
        (json.dumps(TEXT), "found a string"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_fault_is_named_with_its_place(read, content, told):
    with pytest.raises(StateError, match=rf"state\.json: .*{re.escape(told)}"):
        read(content)


def test_what_is_not_a_state_file_is_named(tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.execute("CREATE TABLE t (a)")
    for name, told in [("runs.db", "SQLite database"), ("gone", "No such file"), (".", "Is a directory")]:
        with pytest.raises(StateError, match=told):
            read_file(tmp_path / name)


def test_a_damaged_export_is_named(read):
    whole = (Path(__file__).parent / "saved" / "format-1.journal").read_bytes()
    assert read(whole).turns > 0
    with pytest.raises(DamagedJournalError, match=r"state\.json: .*cut short"):
        read(whole[:-1])


def test_nesting_is_limited(read):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    assert read(nested(200))
    for content in (nested(201), nested(100_000), "[" * 1_000_000):
        with pytest.raises(StateError, match="deeper than the limit of 200"):
            read(content)


def test_size_is_limited(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(2**40)  # sparse, and far too large to be read first
    with pytest.raises(StateError, match="larger than the limit of 256 MiB"):
        read_file(tmp_path / "big.json")
