"""Listing conversations from indexes, and deleting them with all their text."""

from pathlib import Path

import pytest

from greenroom.state import UnknownConversationError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.chat import assistant, reply


async def talk(store, id, task="go", **options):
    team = RoundRobinGroupChat([assistant("a", reply("Hi."))], max_turns=1)
    async with Conversation(team, store, id, **options) as chat:
        await chat.run(task=task)


async def ids(store, **filters):
    return [each.id for each in await store.conversations(**filters)]


async def test_a_listing_filters_and_pages_by_latest_activity(store):
    for id, owner, label in ("b", "acme", "desk:support"), ("a", "acme", "sales"), ("c", "globex", "support"):
        await talk(store, id, owner=owner, label=label)
    await talk(store, "nobody's")
    await store.fork("a", to="d")
    await talk(store, "b")
    assert await ids(store, owner="acme") == ["a", "b", "d"]
    assert await ids(store, owner="") == []
    assert await ids(store, team="support", status="idle") == ["b", "c"]
    first = await store.conversations(owner="acme", newest=True, limit=2)
    assert [(each.id, each.owner, each.parent) for each in first] == [("b", "acme", None), ("d", "acme", "a")]
    assert await ids(store, owner="acme", newest=True, after=first[-1].cursor) == ["a"]


async def test_an_overview_agrees_with_the_journal(store):
    await talk(store, "a", owner="acme")
    await store.fork("a", to="b")
    for id in "ab":
        overview, whole = await store.overview(id), await store.read(id)
        for name in "label", "owner", "status", "reason", "ending", "turns", "waiting", "usage", "parent":
            assert getattr(overview, name) == getattr(whole, name)
        assert (overview.messages, overview.usage.prompt_tokens) == (len(whole.transcript), 3)
    with pytest.raises(UnknownConversationError):
        await store.overview("c")


async def test_a_delete_takes_the_forks_or_all_of_an_owners_on_request(store):
    for id, owner in ("a", "acme"), ("b", "acme"), ("c", "globex"):
        await talk(store, id, owner=owner)
    for parent, fork in ("a", "a1"), ("a1", "a2"), ("b", "b1"):
        await store.fork(parent, to=fork)
    assert await store.delete("a", forks=True) == ["a", "a1", "a2"]
    assert await store.delete_owned("acme") == ["b", "b1"]
    assert await ids(store) == ["c"]


async def test_deleted_text_is_in_no_file_of_a_sqlite_store(tmp_path):
    def on_disk():
        return b"".join(
            Path(path).read_bytes() for path in tmp_path.glob("s.db*") if "locks" not in path.name
        )

    async with open_store(tmp_path / "s.db") as store:
        await talk(store, "kept", "ordinary words")
        await talk(store, "gone", "card 4242 " * 2000, context={"name": "Secret Person"})
        assert b"card 4242" in on_disk()
        await store.delete("gone")
        left = on_disk()
    assert [text in left for text in (b"ordinary words", b"card 4242", b"Secret Person")] == [
        True,
        False,
        False,
    ]
