"""A worker of release 0.2.0 that outlives the upgrade of its store can change nothing."""

import pytest

from greenroom.state import open_store
from support.stores import would_work

# The first write of each of that release's transactions: a claim, a commit or a delete, a post, and a save.
WRITES = [
    "UPDATE greenroom_durable_actors SET last_commits = commits",
    "UPDATE greenroom_durable_actors SET commits = commits",
    """INSERT INTO greenroom_durable_mail
       (actor, name, letter, due, started, type, written, store_version, data)
       VALUES ('a.1', 'b', 'b', 0, false, 'a', 0, 2, 'x')""",
    "INSERT INTO greenroom_actors VALUES ('a/1', 'x', 2)",
]
UNSCHEDULE = "DELETE FROM greenroom_durable_mail WHERE actor = 'schedules.bob' AND name = 'schedule:pay'"
FENCE = "WITH fenced AS (UPDATE greenroom_durable_actors SET commits = 1 WHERE false)"


@pytest.mark.parametrize("sample", ["sqlite", "postgres"], indirect=True)
async def test_its_writes_fail(sample):
    writes = [*WRITES, f"{FENCE} {UNSCHEDULE}" if sample.location.startswith("postgres") else UNSCHEDULE]
    assert await would_work(sample.location, writes) == writes
    async with open_store(sample.location, grace_period=0) as store:
        await store.save_actor("new", b"state")
    assert await would_work(sample.location, writes) == []
